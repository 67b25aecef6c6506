// A decode step with wide heads, values in keys, lists of keys and a compressed pool.
#include "numbers.h"
#include "setup.h"
#include "step.h"

enum { BATCH = 2, HEADS = 4, DIM = 576, VALUE_DIM = 512, MAX_LEN = 40, LISTED = 5 };
enum { RATIO = 4, PAGES = 5, PAGE_SIZE = 8, TABLE_WIDTH = 2, LISTED_ENTRIES = 3 };

static bf16 q[BATCH][HEADS][DIM], k[BATCH][MAX_LEN][DIM], pool[PAGES][PAGE_SIZE][DIM];

static const int32_t kv_lens[BATCH] = {39, 18};
static const int32_t pool_table[BATCH][TABLE_WIDTH] = {{4, 1}, {2, 0}};
// Among them are a duplicate, -1, a key past the length and entries that are not complete.
static const int32_t indices[BATCH][LISTED] = {{38, 3, 3, -1, 20}, {17, 18, 0, 5, 1000}};
static const int32_t entries[BATCH][LISTED_ENTRIES] = {{8, 9, 2}, {4, -1, 3}};

static Step prepare_step(fmha_device *device) {
  const fmha_problem problem = {
      .size = sizeof problem, .dtype = FMHA_DTYPE_BF16,
      .batch = BATCH, .q_len = 1, .heads = HEADS, .kv_heads = 1, .max_len = MAX_LEN,
      .head_dim = DIM, .value_dim = VALUE_DIM, .values_in_keys = 1, .indices = FMHA_GIVEN(LISTED),
      .compress_ratio = RATIO, .compressed_cache = FMHA_CACHE_PAGED, .compressed_pages = PAGES,
      .compressed_page_size = PAGE_SIZE, .compressed_table_width = TABLE_WIDTH,
      .compressed_indices = FMHA_GIVEN(LISTED_ENTRIES),
  };
  fmha_sizes sizes = {.size = sizeof sizes};
  OK(fmha_problem_sizes(&problem, &sizes));
  EXPECT(sizes.v == 0 && sizes.indices == BATCH * LISTED);
  EXPECT(sizes.compressed_k == PAGES * PAGE_SIZE * DIM);
  EXPECT(sizes.compressed_page_table == BATCH * TABLE_WIDTH);
  EXPECT(sizes.compressed_indices == BATCH * LISTED_ENTRIES);

  int32_t slots[BATCH * MAX_LEN];
  for (int i = 0; i < BATCH * MAX_LEN; i++) slots[i] = i;
  Step step = {.append = {
      .size = sizeof(fmha_append), .tokens = BATCH * MAX_LEN,
      .new_k = UPLOAD(k), .slots = UPLOAD(slots), .k = device_zeros(sizes.k * sizeof(bf16)),
  }};
  step.tensors = (fmha_tensors){
      .size = sizeof(fmha_tensors),
      .q = UPLOAD(q), .k = step.append.k, .kv_lens = UPLOAD(kv_lens), .indices = UPLOAD(indices),
      .compressed_k = UPLOAD(pool), .compressed_page_table = UPLOAD(pool_table),
      .compressed_indices = UPLOAD(entries),
      .out = device_zeros(sizes.out * sizeof(bf16)), .lse = device_zeros(sizes.lse * sizeof(float)),
  };
  step.plan = plan_with_workspace(device, &problem, &step.tensors);
  OK(fmha_appender_create(device, &problem, &step.appender));
  return step;
}

// Finds the rows of both caches that sequence b reads, and counts them.
static int visible_rows(int b, const bf16 *rows[LISTED + LISTED_ENTRIES]) {
  int count = 0;
  for (int i = 0; i < LISTED; i++) {
    int j = indices[b][i];
    if (0 <= j && j < kv_lens[b]) rows[count++] = k[b][j];
  }
  for (int i = 0; i < LISTED_ENTRIES; i++) {
    int c = entries[b][i], is_complete = 0 <= c && c < kv_lens[b] / RATIO;
    if (is_complete) rows[count++] = pool[pool_table[b][c / PAGE_SIZE]][c % PAGE_SIZE];
  }
  return count;
}

// The documented bounds: the LSE's, and 1% of the largest output.
static void expect_row(int b, int head, const bf16 out[VALUE_DIM], float lse) {
  const bf16 *rows[LISTED + LISTED_ENTRIES];
  double sum = 0, weighted[VALUE_DIM] = {0}, largest = 0;
  for (int i = 0, count = visible_rows(b, rows); i < count; i++) {
    double dot = 0;
    for (int d = 0; d < DIM; d++) dot += widen(q[b][head][d]) * widen(rows[i][d]);
    double weight = exp(dot / sqrt(DIM));
    sum += weight;
    for (int d = 0; d < VALUE_DIM; d++) weighted[d] += weight * widen(rows[i][d]);
  }
  EXPECT(near_lse(lse, log(sum)));
  for (int d = 0; d < VALUE_DIM; d++) largest = fmax(largest, fabs(weighted[d] / sum));
  for (int d = 0; d < VALUE_DIM; d++) {
    EXPECT(fabs(widen(out[d]) - weighted[d] / sum) <= 0.01 * largest);
  }
}

static void expect_refusals(const Step *step) {
  fmha_tensors bad = step->tensors;
  bad.v = bad.k;
  FAILS(fmha_plan_run(step->plan, NULL, &bad), FMHA_ERROR_INVALID_ARGUMENT, "v is ");

  // A program built with an older header has no such field.
  bad = step->tensors;
  bad.size = offsetof(fmha_tensors, compressed_indices);
  FAILS(fmha_plan_run(step->plan, NULL, &bad), FMHA_ERROR_INVALID_ARGUMENT, "compressed_indices");

  const int32_t outside[BATCH][TABLE_WIDTH] = {{4, PAGES}, {2, 0}};
  bad = step->tensors;
  bad.compressed_page_table = UPLOAD(outside);
  FAILS(fmha_plan_check(step->plan, &bad), FMHA_ERROR_BAD_INDEX, "compressed_page_table[0][1] is 5");
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  fmha_device *device = backend_open(argv[1]);
  fill(q, sizeof q);
  fill(k, sizeof k);
  fill(pool, sizeof pool);

  Step step = prepare_step(device);
  OK(fmha_plan_check(step.plan, &step.tensors));
  expect_refusals(&step);
  record(launch_step, &step);
  replay();

  static bf16 out[BATCH * HEADS][VALUE_DIM];
  float lse[BATCH * HEADS];
  to_host(out, step.tensors.out, sizeof out);
  to_host(lse, step.tensors.lse, sizeof lse);
  for (int i = 0; i < BATCH * HEADS; i++) expect_row(i / HEADS, i % HEADS, out[i], lse[i]);

  destroy_step(&step);
  backend_close();
  printf("lists and a compressed pool are right (%s)\n", argv[1]);
  return 0;
}
