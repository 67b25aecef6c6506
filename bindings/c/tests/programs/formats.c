// Each cache format: three tokens are appended, one is copied, and lists of slots read them.
#include "setup.h"
#include "step.h"

typedef uint16_t bf16;
enum { TOKENS = 3, LATENT = 512, PE = 64, ONE = 0x3f80, TWO = 0x4000, FOUR = 0x4080 };

static const int32_t slots[TOKENS] = {5, 0, 2}, pair[] = {2, 7};
// Only the first four count: the values 1, 1, 2 and, by its copy, 4. Q is zero, so the output is their mean.
static const int32_t list[] = {5, 0, 5, 7, 2}, list_len[] = {4};

static void *zeros_if_any(size_t elements) { return elements ? device_zeros(4 * elements) : NULL; }

static void check(fmha_device *device, fmha_problem problem) {
  problem.size = sizeof problem, problem.dtype = FMHA_DTYPE_BF16;
  problem.batch = problem.q_len = problem.heads = problem.values_in_keys = 1;
  problem.value_dim = LATENT, problem.cache = FMHA_CACHE_SLOTS;
  problem.pages = 2, problem.page_size = 4;
  problem.indices.value = 5, problem.indices.given = 1;
  problem.index_lens = FMHA_LIST_LENS_PER_SEQUENCE;
  fmha_sizes sizes = {.size = sizeof sizes};
  OK(fmha_problem_sizes(&problem, &sizes));
  EXPECT(sizes.index_lens == 1 && sizes.kv_lens == 0);

  static bf16 rows[TOKENS][LATENT], out[LATENT];
  for (int column = 0; column < LATENT; column++)
    rows[0][column] = ONE, rows[1][column] = TWO, rows[2][column] = FOUR;
  Step step = {.append = {
      .size = sizeof(fmha_append), .tokens = TOKENS, .slots = UPLOAD(slots), .new_k = UPLOAD(rows),
      .new_k_pe = problem.head_dim > LATENT ? zeros_if_any(TOKENS * PE) : NULL,
      .k = zeros_if_any(sizes.k), .k_pe = zeros_if_any(sizes.k_pe),
      .k_token_scales = zeros_if_any(sizes.k_scale),
  }};
  const fmha_append *append = &step.append;
  step.tensors = (fmha_tensors){
      .size = sizeof(fmha_tensors), .q = zeros_if_any(sizes.q), .q_pe = zeros_if_any(sizes.q_pe),
      .k = append->k, .k_pe = append->k_pe, .k_scale = append->k_token_scales,
      .indices = UPLOAD(list), .index_lens = UPLOAD(list_len), .out = device_zeros(sizeof out),
  };
  step.plan = plan_with_workspace(device, &problem, &step.tensors);
  OK(fmha_appender_create(device, &problem, &step.appender));
  OK(fmha_appender_run(step.appender, backend_stream(), append));

  const fmha_copies copies = {.size = sizeof copies, .count = 1, .pairs = UPLOAD(pair), .k = append->k,
                              .k_pe = append->k_pe, .k_token_scales = append->k_token_scales};
  fmha_copier *copier;
  OK(fmha_copier_create(device, &problem, &copier));
  OK(fmha_copier_run(copier, backend_stream(), &copies));
  record(launch_step, &step);
  replay();
  to_host(out, step.tensors.out, sizeof out);
  for (int column = 0; column < LATENT; column++) EXPECT(out[column] == TWO);
  fmha_copier_destroy(copier);
  destroy_step(&step);
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  fmha_device *device = backend_open(argv[1]);
  check(device, (fmha_problem){.head_dim = LATENT + PE, .row_format = FMHA_ROWS_DEEPSEEK_V32});
  check(device, (fmha_problem){.head_dim = LATENT, .row_format = FMHA_ROWS_DEEPSEEK_V4});
  check(device, (fmha_problem){.head_dim = LATENT, .cache_dtype = FMHA_DTYPE_E4M3,
                               .k_scale = FMHA_SCALE_PER_TOKEN_AND_HEAD});
  check(device, (fmha_problem){.head_dim = LATENT + PE, .q_pe_strides = FMHA_GIVEN(PE, PE, PE),
                               .k_pe_strides = FMHA_GIVEN(4 * PE, PE, PE)});
  backend_close();
  printf("every cache format is right (%s)\n", argv[1]);
  return 0;
}
