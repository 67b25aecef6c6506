// Runs decode, prefill and the small kernels, and compares the results with the reference.
#include "reference.h"
#include "setup.h"
#include "step.h"

enum { BATCH = 2, PAGES = 7, PAGE_SIZE = 16, TABLE_WIDTH = 3, MAX_LEN = KEYS / BATCH };

// Decode: sequence b has query b, and its keys are those from b * MAX_LEN on.

static const int32_t page_table[BATCH][TABLE_WIDTH] = {{5, 0, 3}, {6, 1, 4}};
static const float scale[1] = {0.2f}, sinks[HEADS] = {-INFINITY, 0, 2, 5};
static float slopes[HEADS], bias[BATCH][MAX_LEN];
static uint8_t visible[BATCH][MAX_LEN];

static void expect_step(const fmha_tensors *tensors, const int32_t lens[BATCH]) {
  bf16 out[BATCH * HEADS][DIM];
  float lse[BATCH * HEADS], row_max[BATCH * HEADS], row_sum[BATCH * HEADS];
  to_host(out, tensors->out, sizeof out);
  to_host(lse, tensors->lse, sizeof lse);
  to_host(row_max, tensors->row_max, sizeof row_max);
  to_host(row_sum, tensors->row_sum, sizeof row_sum);

  Row rows[BATCH * HEADS];
  for (int i = 0; i < BATCH * HEADS; i++) {
    int b = i / HEADS, head = i % HEADS;
    double added[KEYS];
    for (int key = 0; key < KEYS; key++) {
      int j = key % MAX_LEN, kept = key / MAX_LEN == b && j < lens[b] && visible[b][j];
      added[key] = kept ? bias[b][j] - slopes[head] * (lens[b] - 1 - j) : -INFINITY;
    }
    rows[i] = attend(b, head, scale[0], added, sinks[head]);
    EXPECT(near_lse(row_max[i], rows[i].max) && near_lse(log(row_sum[i]), log(rows[i].sum)));
  }
  expect_rows(rows, BATCH * HEADS, out, lse);
}

static Step prepare_step(fmha_device *device, const int32_t *slots, const int32_t *kv_lens) {
  const fmha_problem problem = {
      .size = sizeof problem, .dtype = FMHA_DTYPE_BF16,
      .batch = BATCH, .q_len = 1, .heads = HEADS, .kv_heads = KV_HEADS, .head_dim = DIM,
      .cache = FMHA_CACHE_PAGED, .pages = PAGES, .page_size = PAGE_SIZE, .table_width = TABLE_WIDTH,
      .device_scale = 1,
      .sinks = FMHA_HEAD_VALUES_PER_HEAD, .alibi_slopes = FMHA_HEAD_VALUES_PER_HEAD,
      .bias = FMHA_BIAS_F32, .bias_strides = FMHA_GIVEN(MAX_LEN, 0, 0),
      .mask_strides = FMHA_GIVEN((MAX_LEN + 31) / 32, 0, 0),
  };
  fmha_sizes sizes = {.size = sizeof sizes};
  OK(fmha_problem_sizes(&problem, &sizes));

  Step step = {.mask = {
      .bools = UPLOAD(visible), .words = device_zeros(sizes.mask * sizeof(uint32_t)),
      .rows = BATCH, .keys = MAX_LEN,
  }};
  step.append = (fmha_append){
      .size = sizeof(fmha_append), .tokens = KEYS,
      .new_k = UPLOAD(k), .new_v = UPLOAD(v), .slots = slots,
      .k = device_zeros(sizes.k * sizeof(bf16)), .v = device_zeros(sizes.v * sizeof(bf16)),
      .new_v_strides = FMHA_GIVEN(0, KV_HEADS * DIM, DIM),
  };
  step.tensors = (fmha_tensors){
      .size = sizeof(fmha_tensors),
      .q = UPLOAD(q), .k = step.append.k, .v = step.append.v,
      .out = device_zeros(sizes.out * sizeof(bf16)),
      .lse = device_zeros(sizes.lse * sizeof(float)),
      .row_max = device_zeros(sizes.lse * sizeof(float)),
      .row_sum = device_zeros(sizes.lse * sizeof(float)),
      .kv_lens = kv_lens, .page_table = UPLOAD(page_table),
      .bias = UPLOAD(bias), .mask = step.mask.words, .scale = UPLOAD(scale),
      .sinks = UPLOAD(sinks), .alibi_slopes = UPLOAD(slopes),
  };
  step.plan = plan_with_workspace(device, &problem, &step.tensors);
  OK(fmha_appender_create(device, &problem, &step.appender));
  OK(fmha_mask_packer_create(device, &step.packer));
  return step;
}

// One recording serves while the sequences grow.
static void decode_steps(fmha_device *device) {
  OK(fmha_alibi_slopes(HEADS, slopes));
  EXPECT(slopes[0] == 1.0f / 4 && slopes[3] == 1.0f / 256);
  for (int key = 0; key < KEYS; key++) {
    bias[key / MAX_LEN][key % MAX_LEN] = draw();
    visible[key / MAX_LEN][key % MAX_LEN] = key % 5;
  }

  int32_t slots[KEYS];
  const int32_t lens[][BATCH] = {{0, 0}, {35, 17}, {36, 33}, {48, 34}};
  int32_t *device_slots = device_zeros(sizeof slots), *kv_lens = UPLOAD(lens[0]);
  Step step = prepare_step(device, device_slots, kv_lens);
  record(launch_step, &step);

  for (size_t i = 1; i < sizeof lens / sizeof lens[0]; i++) {
    for (int key = 0; key < KEYS; key++) {
      int b = key / MAX_LEN, j = key % MAX_LEN, is_new = lens[i - 1][b] <= j && j < lens[i][b];
      slots[key] = is_new ? page_table[b][j / PAGE_SIZE] * PAGE_SIZE + j % PAGE_SIZE : -1;
    }
    to_device(device_slots, slots, sizeof slots);
    to_device(kv_lens, lens[i], sizeof lens[i]);
    OK(fmha_plan_check(step.plan, &step.tensors));
    replay();
    expect_step(&step.tensors, lens[i]);
  }

  const int32_t too_long[BATCH] = {1, MAX_LEN + 1};
  to_device(kv_lens, too_long, sizeof too_long);
  FAILS(fmha_plan_check(step.plan, &step.tensors), FMHA_ERROR_BAD_INDEX, "kv_lens[1] is 49");

  destroy_step(&step);
}

// Prefill: packed queries attend to two parts of the packed keys, and the results are merged.

enum { PARTS = 2, ROWS = QUERIES * HEADS };

static const int32_t cu_seqlens_q[BATCH + 1] = {0, 3, QUERIES};
static const int32_t cu_seqlens_k[PARTS][BATCH + 1] = {{0, 20, 48}, {48, 81, KEYS}};

typedef struct {
  fmha_plan *plan;
  fmha_tensors tensors[PARTS];
  fmha_merger *merger;
  void *out;
  float *lse;
} Merge;

static void launch_merge(void *stream, const void *arguments) {
  const Merge *merge = arguments;
  fmha_part parts[PARTS];
  for (int i = 0; i < PARTS; i++) {
    OK(fmha_plan_run(merge->plan, stream, &merge->tensors[i]));
    parts[i] = (fmha_part){merge->tensors[i].out, merge->tensors[i].lse};
  }
  OK(fmha_merger_run(merge->merger, stream, ROWS, parts, PARTS, merge->out, merge->lse));
}

static Row attend_to_both_parts(int query, int head) {
  int b = query >= cu_seqlens_q[1];
  double added[KEYS];
  for (int j = 0; j < KEYS; j++) {
    const int32_t *offsets = cu_seqlens_k[j >= cu_seqlens_k[1][0]];
    added[j] = offsets[b] <= j && j < offsets[b + 1] ? 0 : -INFINITY;
  }
  return attend(query, head, 1 / sqrt(DIM), added, -INFINITY);
}

static void prefill_and_merge(fmha_device *device) {
  static bf16 out[ROWS][DIM];
  static float lse[ROWS];
  static Row rows[ROWS];
  const fmha_problem problem = {
      .size = sizeof problem, .dtype = FMHA_DTYPE_BF16,
      .batch = BATCH, .heads = HEADS, .kv_heads = KV_HEADS, .head_dim = DIM,
      .packed_queries = FMHA_GIVEN(QUERIES), .cache = FMHA_CACHE_PACKED, .packed_keys = KEYS,
  };
  fmha_tensors shared = {
      .size = sizeof shared,
      .q = UPLOAD(q), .k = UPLOAD(k), .v = UPLOAD(v), .cu_seqlens_q = UPLOAD(cu_seqlens_q),
  };
  Merge merge = {.out = device_zeros(sizeof out), .lse = device_zeros(sizeof lse)};
  merge.plan = plan_with_workspace(device, &problem, &shared);
  OK(fmha_merger_create(device, FMHA_DTYPE_BF16, DIM, &merge.merger));
  for (int i = 0; i < PARTS; i++) {
    merge.tensors[i] = shared;
    merge.tensors[i].cu_seqlens_k = UPLOAD(cu_seqlens_k[i]);
    merge.tensors[i].out = device_zeros(sizeof out);
    merge.tensors[i].lse = device_zeros(sizeof lse);
  }
  record(launch_merge, &merge);
  replay();

  to_host(out, merge.out, sizeof out);
  to_host(lse, merge.lse, sizeof lse);
  for (int i = 0; i < ROWS; i++) rows[i] = attend_to_both_parts(i / HEADS, i % HEADS);
  expect_rows(rows, ROWS, out, lse);

  fmha_merger_destroy(merge.merger);
  fmha_plan_destroy(merge.plan);
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  fmha_device *device = backend_open(argv[1]);
  fmha_device_info info = {.size = sizeof info};
  OK(fmha_device_describe(device, &info));

  fill(q, sizeof q);
  fill(k, sizeof k);
  fill(v, sizeof v);
  decode_steps(device);
  prefill_and_merge(device);

  backend_close();
  printf("attention is right on %s (%s)\n", info.name, argv[1]);
  return 0;
}
