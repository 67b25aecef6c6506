// A quantising append and an e4m3 cache, Skip-Softmax, and SageAttention on int8 input.
#include "reference.h"
#include "setup.h"
#include "step.h"

enum { K_BLOCK = 32, K_BLOCKS = KEYS / K_BLOCK, ELEMENTS = KEYS * KV_HEADS * DIM };

// One query in every head, over all the keys.
static const fmha_problem PLAIN = {
    .size = sizeof(fmha_problem), .dtype = FMHA_DTYPE_BF16, .batch = 1, .q_len = 1,
    .heads = HEADS, .kv_heads = KV_HEADS, .head_dim = DIM, .max_len = KEYS,
};

static bf16 out[HEADS][DIM];
static float lse[HEADS];

// Scales here are powers of two, so what 8 bits stand for is exact in bf16.
static bf16 narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bf16)(bits >> 16);
}

static float from_e4m3(uint8_t bits) {
  int exponent = bits >> 3 & 15, mantissa = bits & 7;
  float magnitude = exponent == 0 ? ldexpf(mantissa, -9) : ldexpf(8 + mantissa, exponent - 10);
  return bits & 0x80 ? -magnitude : magnitude;
}

// Plans and runs a step, and reads its results into `out` and `lse`.
static void run_step(fmha_device *device, const fmha_problem *problem, Step *step) {
  step->tensors.size = sizeof(fmha_tensors);
  step->tensors.out = device_zeros(sizeof out);
  step->tensors.lse = device_zeros(sizeof lse);
  step->plan = plan_with_workspace(device, problem, &step->tensors);
  OK(fmha_plan_check(step->plan, &step->tensors));
  record(launch_step, step);
  replay();
  to_host(out, step->tensors.out, sizeof out);
  to_host(lse, step->tensors.lse, sizeof lse);
}

static void attend_in_every_head(const double added[KEYS], Row rows[HEADS]) {
  for (int head = 0; head < HEADS; head++) {
    rows[head] = attend(0, head, 1 / sqrt(DIM), added, -INFINITY);
  }
}

// Checks a cache against the rows that were appended, and replaces those by what it holds.
static void expect_rounded(const void *cache, bf16 *rows, const float scales[KV_HEADS]) {
  static uint8_t bytes[ELEMENTS];
  to_host(bytes, cache, sizeof bytes);
  for (int i = 0; i < ELEMENTS; i++) {
    float scale = scales[i / DIM % KV_HEADS], held = from_e4m3(bytes[i]) * scale;
    EXPECT(fabs(held - widen(rows[i])) <= fmax(fabs(widen(rows[i])) / 16, scale / 1024));
    rows[i] = narrow(held);
  }
}

static void e4m3_cache(fmha_device *device) {
  fmha_problem problem = PLAIN;
  problem.cache_dtype = FMHA_DTYPE_E4M3;
  problem.k_scale = FMHA_SCALE_PER_HEAD;
  problem.v_scale = FMHA_SCALE_PER_TENSOR;
  const float k_scale[KV_HEADS] = {0.25f, 0.0078125f}, v_scale[KV_HEADS] = {0.0625f, 0.0625f};
  int32_t slots[KEYS];
  for (int j = 0; j < KEYS; j++) slots[j] = j;

  Step step = {.append = {
      .size = sizeof(fmha_append), .tokens = KEYS, .slots = UPLOAD(slots),
      .new_k = UPLOAD(k), .k = device_zeros(ELEMENTS), .k_scale = UPLOAD(k_scale),
      .new_v = UPLOAD(v), .v = device_zeros(ELEMENTS), .v_scale = upload(v_scale, sizeof(float)),
  }};
  step.tensors = (fmha_tensors){
      .q = UPLOAD(q), .k = step.append.k, .v = step.append.v,
      .k_scale = step.append.k_scale, .v_scale = step.append.v_scale,
  };
  OK(fmha_appender_create(device, &problem, &step.appender));
  run_step(device, &problem, &step);

  expect_rounded(step.append.k, (bf16 *)k, k_scale);
  expect_rounded(step.append.v, (bf16 *)v, v_scale);
  Row rows[HEADS];
  attend_in_every_head((double[KEYS]){0}, rows);
  expect_rows(rows, HEADS, out, lse);

  step.append.k_scale = NULL;
  FAILS(fmha_appender_run(step.appender, NULL, &step.append), FMHA_ERROR_INVALID_ARGUMENT,
        "k_scale is absent");
  step.tensors.v_scale = device_zeros(sizeof(float));
  FAILS(fmha_plan_check(step.plan, &step.tensors), FMHA_ERROR_INVALID_ARGUMENT, "v_scale is 0");
  destroy_step(&step);
}

// With the query at the first key, ALiBi leaves the later keys next to no weight.
static void skip_softmax(fmha_device *device) {
  fmha_problem problem = PLAIN;
  problem.align = FMHA_ALIGN_TOP_LEFT;
  problem.alibi_slopes = FMHA_HEAD_VALUES_PER_HEAD;
  problem.splits = 1;
  problem.skip_softmax = (fmha_optional_float)FMHA_GIVEN(1e-3f);
  const float slopes[HEADS] = {1, 1, 1, 1};
  uint32_t counts[2] = {0};
  Step step = {.tensors = {
      .q = UPLOAD(q), .k = UPLOAD(k), .v = UPLOAD(v),
      .alibi_slopes = UPLOAD(slopes), .skip_counts = UPLOAD(counts),
  }};
  run_step(device, &problem, &step);

  double added[KEYS];
  for (int j = 0; j < KEYS; j++) added[j] = -j;
  Row rows[HEADS];
  attend_in_every_head(added, rows);
  expect_rows(rows, HEADS, out, lse);
  to_host(counts, step.tensors.skip_counts, sizeof counts);
  EXPECT(0 < counts[0] && counts[0] < counts[1]);
  destroy_step(&step);
}

static void sage(fmha_device *device) {
  fmha_problem problem = PLAIN;
  problem.dtype = FMHA_DTYPE_INT8;
  problem.sage = 1;
  problem.sage_k_block = K_BLOCK;
  fmha_device_info info = {.size = sizeof info};
  OK(fmha_device_describe(device, &info));
  if (info.capability_major != 9) {
    FAILS(fmha_device_supports(device, &problem), FMHA_ERROR_UNSUPPORTED, "sage");
    return;
  }

  const float q_scale[HEADS] = {1. / 64, 1. / 128, 1. / 256, 1. / 64}, v_scale[KV_HEADS] = {1, 2};
  const float k_scale[KV_HEADS][K_BLOCKS] = {{1. / 64, 1. / 128, 1. / 32}, {1. / 256, 1. / 64, 1. / 64}};
  const float offsets[HEADS] = {8, 8, 8, 8};
  static int8_t q8[HEADS][DIM], k8[KEYS][KV_HEADS][DIM];
  static uint8_t v8[KEYS][KV_HEADS][DIM];
  for (int d = 0; d < DIM; d++) {
    for (int head = 0; head < HEADS; head++) {
      q8[head][d] = (int8_t)(rand() % 255 - 127);
      q[0][head][d] = narrow(q8[head][d] * q_scale[head]);
    }
    for (int i = 0; i < KEYS * KV_HEADS; i++) {
      int j = i / KV_HEADS, head = i % KV_HEADS;
      k8[j][head][d] = (int8_t)(rand() % 255 - 127);
      k[j][head][d] = narrow(k8[j][head][d] * k_scale[head][j / K_BLOCK]);
      v8[j][head][d] = (uint8_t)(rand() % 0x40);
      v[j][head][d] = narrow(from_e4m3(v8[j][head][d]) * v_scale[head]);
    }
  }
  Step step = {.tensors = {
      .q = UPLOAD(q8), .k = UPLOAD(k8), .v = UPLOAD(v8), .score_offsets = UPLOAD(offsets),
      .q_scale = UPLOAD(q_scale), .k_scale = UPLOAD(k_scale), .v_scale = UPLOAD(v_scale),
  }};
  run_step(device, &problem, &step);

  // The documented bounds for 8-bit queries. No value is negative, so no output cancels.
  Row rows[HEADS];
  attend_in_every_head((double[KEYS]){0}, rows);
  for (int head = 0; head < HEADS; head++) {
    double largest = 0;
    for (int d = 0; d < DIM; d++) largest = fmax(largest, rows[head].out[d]);
    for (int d = 0; d < DIM; d++) {
      EXPECT(fabs(widen(out[head][d]) - rows[head].out[d]) <= 0.08 * largest);
    }
    EXPECT(fabs(lse[head] - rows[head].lse - offsets[head] / sqrt(DIM)) <= 8 * 2e-3);
  }
  destroy_step(&step);
}

int main(int argc, char **argv) {
  EXPECT(argc == 2);
  fmha_device *device = backend_open(argv[1]);
  fill(q, sizeof q);
  fill(k, sizeof k);
  fill(v, sizeof v);
  e4m3_cache(device);
  skip_softmax(device);
  sage(device);
  backend_close();
  printf("an e4m3 cache, Skip-Softmax and Sage are right (%s)\n", argv[1]);
  return 0;
}
