// Bad arguments are errors that name them, and structs of other versions work.
#include "expect.h"

#define INVALID(call, start) FAILS(call, FMHA_ERROR_INVALID_ARGUMENT, start)
#define IS_NULL(call, name) INVALID(call, name " is null")

static const fmha_problem problem = {
    .size = sizeof problem, .dtype = FMHA_DTYPE_F16,
    .batch = 2, .q_len = 1, .heads = 4, .head_dim = 64, .max_len = 512,
};

static void devices(fmha_device *device) {
  fmha_device_info info = {.size = sizeof info};
  OK(fmha_device_describe(device, &info));
  EXPECT(info.capability_major == 9 && info.capability_minor == 0 && info.supported == 1);
  EXPECT(info.sm_count == 4 && info.cuda_major == 0 && strlen(info.name) > 0);

  fmha_device *other = device;
  INVALID(fmha_device_open_emulator(99, &other), "chip is 99");
  EXPECT(other == NULL);
  fmha_status status = fmha_device_open(1000, &other);
  EXPECT(status == FMHA_ERROR_NO_DRIVER || status == FMHA_ERROR_NO_DEVICE);

  IS_NULL(fmha_device_count(NULL), "count");
  IS_NULL(fmha_device_open(0, NULL), "device");
  IS_NULL(fmha_device_open_emulator(FMHA_CHIP_SM90, NULL), "device");
  IS_NULL(fmha_device_from_context(NULL, &other), "context");
  IS_NULL(fmha_device_describe(NULL, &info), "device");
  IS_NULL(fmha_device_describe(device, NULL), "info");
  IS_NULL(fmha_device_supports(NULL, &problem), "device");
  IS_NULL(fmha_device_supports(device, NULL), "problem");
  IS_NULL(fmha_problem_sizes(&problem, NULL), "sizes");

  fmha_problem bad = problem;
  bad.kv_heads = 3;
  INVALID(fmha_device_supports(device, &bad), "kv_heads is 3, but must be a divisor of heads (4)");
}

static void plans(fmha_device *device) {
  fmha_plan *plan;
  size_t bytes;
  fmha_tensors tensors = {.size = sizeof tensors};
  IS_NULL(fmha_plan_create(NULL, &problem, &plan), "device");
  IS_NULL(fmha_plan_create(device, NULL, &plan), "problem");
  IS_NULL(fmha_plan_create(device, &problem, NULL), "plan");
  IS_NULL(fmha_plan_workspace_bytes(NULL, &bytes), "plan");
  IS_NULL(fmha_plan_run(NULL, NULL, &tensors), "plan");
  IS_NULL(fmha_plan_check(NULL, &tensors), "plan");

  OK(fmha_plan_create(device, &problem, &plan));
  IS_NULL(fmha_plan_workspace_bytes(plan, NULL), "bytes");
  IS_NULL(fmha_plan_run(plan, NULL, NULL), "tensors");
  IS_NULL(fmha_plan_check(plan, NULL), "tensors");
  INVALID(fmha_plan_run(plan, NULL, &tensors), "q is ");

  // No run gets as far as these addresses.
  tensors.q = tensors.k = tensors.v = tensors.out = tensors.workspace = (void *)256;
  OK(fmha_plan_workspace_bytes(plan, &bytes));
  EXPECT(bytes > fmha_workspace_header_bytes());
  tensors.workspace_bytes = bytes - 1;
  FAILS(fmha_plan_run(plan, NULL, &tensors), FMHA_ERROR_TOO_SMALL, "workspace holds");
  tensors.k = (void *)8;
  INVALID(fmha_plan_run(plan, NULL, &tensors), "k is ");
  fmha_plan_destroy(plan);
}

static void small_kernels(fmha_device *device) {
  fmha_merger *merger;
  const fmha_part part = {NULL, NULL};
  IS_NULL(fmha_merger_create(NULL, FMHA_DTYPE_F16, 64, &merger), "device");
  IS_NULL(fmha_merger_create(device, FMHA_DTYPE_F16, 64, NULL), "merger");
  INVALID(fmha_merger_create(device, 99, 64, &merger), "dtype is 99");
  INVALID(fmha_merger_create(device, FMHA_DTYPE_E4M3, 64, &merger), "dtype is e4m3");
  IS_NULL(fmha_merger_run(NULL, NULL, 1, &part, 1, NULL, NULL), "merger");
  OK(fmha_merger_create(device, FMHA_DTYPE_F16, 64, &merger));
  IS_NULL(fmha_merger_run(merger, NULL, 1, NULL, 1, NULL, NULL), "parts");
  INVALID(fmha_merger_run(merger, NULL, 1, &part, 0, NULL, NULL), "part_count is 0");
  INVALID(fmha_merger_run(merger, NULL, 1, &part, 17, NULL, NULL), "part_count is 17");
  INVALID(fmha_merger_run(merger, NULL, 1, &part, 1, NULL, NULL), "a part's out is ");
  fmha_merger_destroy(merger);

  fmha_mask_packer *packer;
  IS_NULL(fmha_mask_packer_create(NULL, &packer), "device");
  IS_NULL(fmha_mask_packer_create(device, NULL), "packer");
  IS_NULL(fmha_mask_packer_run(NULL, NULL, NULL, NULL, 1, 1), "packer");
  OK(fmha_mask_packer_create(device, &packer));
  INVALID(fmha_mask_packer_run(packer, NULL, NULL, NULL, 1, 1), "bools is ");
  fmha_mask_packer_destroy(packer);

  fmha_appender *appender;
  fmha_append append = {.size = sizeof append, .tokens = 1};
  IS_NULL(fmha_appender_create(NULL, &problem, &appender), "device");
  IS_NULL(fmha_appender_create(device, NULL, &appender), "problem");
  IS_NULL(fmha_appender_create(device, &problem, NULL), "appender");
  IS_NULL(fmha_appender_run(NULL, NULL, &append), "appender");
  OK(fmha_appender_create(device, &problem, &appender));
  IS_NULL(fmha_appender_run(appender, NULL, NULL), "append");
  INVALID(fmha_appender_run(appender, NULL, &append), "slots is ");
  const int32_t slot = 0;  // No run gets far enough to read it.
  append.slots = &slot;
  INVALID(fmha_appender_run(appender, NULL, &append), "new_k is ");
  append.new_v_strides = (fmha_strides)FMHA_GIVEN(0, 3, 64);
  INVALID(fmha_appender_run(appender, NULL, &append), "new_v");
  append.new_k_strides = (fmha_strides)FMHA_GIVEN(0, 3, 64);
  INVALID(fmha_appender_run(appender, NULL, &append), "new_k");
  fmha_appender_destroy(appender);

  float slope;
  OK(fmha_alibi_slopes(0, NULL));
  IS_NULL(fmha_alibi_slopes(1, NULL), "slopes");
  INVALID(fmha_alibi_slopes(SIZE_MAX, &slope), "heads is ");
}

static void buffers(fmha_device *device) {
  fmha_buffer *buffer;
  void *address;
  char text[4];
  IS_NULL(fmha_buffer_create(NULL, 4, &buffer), "device");
  IS_NULL(fmha_buffer_create(device, 4, NULL), "buffer");
  FAILS(fmha_buffer_create(device, SIZE_MAX, &buffer), FMHA_ERROR_OUT_OF_MEMORY, "out of memory");
  IS_NULL(fmha_buffer_address(NULL, &address), "buffer");
  IS_NULL(fmha_buffer_write(NULL, 0, text, 0), "buffer");
  IS_NULL(fmha_buffer_read(NULL, 0, text, 0), "buffer");

  OK(fmha_buffer_create(device, 5, &buffer));
  OK(fmha_buffer_write(buffer, 1, "abc", 3));
  OK(fmha_buffer_read(buffer, 2, text, 3));
  EXPECT(strcmp(text, "bc") == 0);
  IS_NULL(fmha_buffer_address(buffer, NULL), "address");
  IS_NULL(fmha_buffer_write(buffer, 0, NULL, 1), "data");
  IS_NULL(fmha_buffer_read(buffer, 0, NULL, 1), "data");
  INVALID(fmha_buffer_write(buffer, 3, "abc", 3), "range is 3..6");
  INVALID(fmha_buffer_read(buffer, SIZE_MAX, text, 1), "range is ");
  fmha_buffer_destroy(buffer);
}

// Nothing past an older caller's `size` is read or written.
static void smaller_structs(void) {
  fmha_problem old = problem;
  old.size = offsetof(fmha_problem, pages);
  memset((char *)&old + old.size, 0xff, sizeof old - old.size);
  fmha_sizes sizes = {.size = offsetof(fmha_sizes, v), .v = 7};
  OK(fmha_problem_sizes(&old, &sizes));
  EXPECT(sizes.size == offsetof(fmha_sizes, v) && sizes.k == 2 * 512 * 4 * 64 && sizes.v == 7);
}

static void larger_structs(fmha_device *device) {
  struct {
    fmha_problem known;
    uint64_t later;
  } newer = {problem, 0};
  struct {
    fmha_sizes known;
    uint64_t later;
  } sizes = {{.size = sizeof sizes}, 7};
  newer.known.size = sizeof newer;
  OK(fmha_problem_sizes(&newer.known, &sizes.known));
  EXPECT(sizes.known.size == sizeof sizes && sizes.known.q == 2 * 4 * 64 && sizes.later == 0);

  newer.later = (uint64_t)1 << 63;
  FAILS(fmha_device_supports(device, &newer.known), FMHA_ERROR_UNSUPPORTED, "problem sets a field");
}

static void bad_sizes(fmha_device *device) {
  const size_t sizes[] = {0, 4, sizeof problem - 1, SIZE_MAX - 7};
  for (size_t i = 0; i < sizeof sizes / sizeof sizes[0]; i++) {
    fmha_problem bad = problem;
    fmha_device_info info = {.size = bad.size = sizes[i]};
    INVALID(fmha_device_supports(device, &bad), "problem.size is ");
    INVALID(fmha_device_describe(device, &info), "info.size is ");
  }
}

int main(int argc, char **argv) {
  EXPECT(argc == 2 && strcmp(fmha_version(), argv[1]) == 0);
  EXPECT(strcmp(fmha_last_error(), "") == 0);

  fmha_device *device;
  OK(fmha_device_open_emulator(FMHA_CHIP_SM90, &device));
  devices(device);
  plans(device);
  small_kernels(device);
  buffers(device);
  smaller_structs();
  larger_structs(device);
  bad_sizes(device);
  fmha_device_destroy(device);

  fmha_device_destroy(NULL);
  fmha_plan_destroy(NULL);
  fmha_merger_destroy(NULL);
  fmha_mask_packer_destroy(NULL);
  fmha_appender_destroy(NULL);
  fmha_buffer_destroy(NULL);
  puts("bad arguments are refused, and structs of other sizes work");
  return 0;
}
