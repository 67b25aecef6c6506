// A tree of three drafts under a CSR page table: RoPE and append in one launch, attention, and a copy.
#include "setup.h"
#include "step.h"

typedef uint16_t bf16;
enum { DIM = 16, PAGES = 3, PAGE_SIZE = 2, DRAFTS = 3, ONE = 0x3f80, TWO = 0x4000, FOUR = 0x4080 };

// One cached key, of zeros. The second and third drafts both follow the first.
static const int32_t page_offsets[] = {0, 2}, page_table[] = {2, 0}, last_page_lens[] = {2};
static const int32_t positions[DRAFTS] = {0, 1, 1}, no_ranges[] = {0, 0};
static const uint32_t tail_mask[DRAFTS] = {0x1, 0x3, 0x5};

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  fmha_device *device = backend_open(argv[1]);
  const fmha_problem problem = {
      .size = sizeof problem, .dtype = FMHA_DTYPE_BF16, .batch = 1, .q_len = DRAFTS,
      .heads = 1, .head_dim = DIM, .causal = 1, .tail_mask = DRAFTS, .ranges = 1,
      .cache = FMHA_CACHE_CSR, .pages = PAGES, .page_size = PAGE_SIZE, .table_width = 2,
  };
  fmha_sizes sizes = {.size = sizeof sizes};
  OK(fmha_problem_sizes(&problem, &sizes));
  EXPECT(sizes.page_offsets == 2 && sizes.last_page_lens == 1);
  EXPECT(sizes.tail_mask == DRAFTS && sizes.ranges == 2);

  // Position 1 is a quarter turn. Q is zero, so each output is the mean of the values that it sees.
  const fmha_rope rope = {
      .size = sizeof rope, .dim = DIM, .positions = 2, .interleaved = 1, .f32_tables = 1};
  const float cosines[2][DIM / 2] = {{1}, {0}}, sines[2][DIM / 2] = {{0}, {1}};
  const bf16 rows[DRAFTS][DIM] = {{TWO}, {ONE}, {FOUR}};
  bf16 cache[PAGES * PAGE_SIZE][DIM], out[DRAFTS][DIM];
  Step step = {.append = {
      .size = sizeof(fmha_append), .tokens = DRAFTS, .q = device_zeros(sizeof rows),
      .new_k = UPLOAD(rows), .new_v = UPLOAD(rows),
      .k = device_zeros(sizeof cache), .v = device_zeros(sizeof cache),
      .cos = UPLOAD(cosines), .sin = UPLOAD(sines), .positions = UPLOAD(positions),
      .page_offsets = UPLOAD(page_offsets), .page_table = UPLOAD(page_table),
      .last_page_lens = UPLOAD(last_page_lens),
  }};
  const fmha_append *append = &step.append;
  step.tensors = (fmha_tensors){
      .size = sizeof(fmha_tensors), .q = append->q, .k = append->k, .v = append->v,
      .page_offsets = append->page_offsets, .page_table = append->page_table,
      .last_page_lens = append->last_page_lens, .tail_mask = UPLOAD(tail_mask),
      .ranges = UPLOAD(no_ranges), .out = device_zeros(sizeof out),
  };
  step.plan = plan_with_workspace(device, &problem, &step.tensors);
  OK(fmha_appender_create_with_rope(device, &problem, &rope, &step.appender));
  record(launch_step, &step);
  replay();
  to_host(out, step.tensors.out, sizeof out);
  EXPECT(out[0][0] == ONE && out[1][0] == ONE && out[2][0] == TWO);

  // The third draft is accepted, and takes the place of the second. Then its old slot is written again.
  const int64_t pair[] = {1, 0}, slots[DRAFTS] = {1, -1, (int64_t)1 << 32};
  const fmha_copies copies = {.size = sizeof copies, .count = 1, .pairs = UPLOAD(pair),
                              .pairs_are_64 = 1, .k = append->k, .v = append->v};
  fmha_copier *copier;
  OK(fmha_copier_create(device, &problem, &copier));
  OK(fmha_copier_run(copier, backend_stream(), &copies));
  step.append.slots_64 = UPLOAD(slots);
  OK(fmha_appender_run(step.appender, backend_stream(), append));
  to_host(cache, append->k, sizeof cache);
  EXPECT(cache[5][0] == TWO && cache[0][0] == 0 && cache[0][1] == FOUR && cache[1][0] == TWO);
  step.append.slots = append->positions;
  FAILS(fmha_appender_run(step.appender, NULL, append), FMHA_ERROR_INVALID_ARGUMENT, "slots_64 is");

  fmha_copier_destroy(copier);
  destroy_step(&step);
  backend_close();
  printf("a tree of drafts under a CSR table is right (%s)\n", argv[1]);
  return 0;
}
