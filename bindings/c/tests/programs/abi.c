// The released ABI, which this file compiles against only while it holds. Add to it; change nothing,
// but for the size of a struct that grows.
#include <fmha.h>

#define VALUE(constant, value) _Static_assert(constant == value, #constant)
#define SIZE(type, bytes) _Static_assert(sizeof(type) == bytes, #type)
#define FIELD(owner, offset, type, field)                                   \
  _Static_assert(offsetof(owner, field) == offset &&                        \
                     _Generic(((owner *)0)->field, type: 1, default: 0),    \
                 #owner "." #field)

SIZE(fmha_status, 4);
VALUE(FMHA_OK, 0);
VALUE(FMHA_ERROR_INVALID_ARGUMENT, 1);
VALUE(FMHA_ERROR_UNSUPPORTED, 2);
VALUE(FMHA_ERROR_TOO_SMALL, 3);
VALUE(FMHA_ERROR_BAD_INDEX, 4);
VALUE(FMHA_ERROR_NO_DRIVER, 5);
VALUE(FMHA_ERROR_OLD_DRIVER, 6);
VALUE(FMHA_ERROR_NO_DEVICE, 7);
VALUE(FMHA_ERROR_UNSUPPORTED_GPU, 8);
VALUE(FMHA_ERROR_OUT_OF_MEMORY, 9);
VALUE(FMHA_ERROR_DRIVER, 10);
VALUE(FMHA_ERROR_KERNEL_FAULT, 11);
VALUE(FMHA_ERROR_INTERNAL, 12);
VALUE(FMHA_DTYPE_BF16, 1);
VALUE(FMHA_DTYPE_F16, 2);
VALUE(FMHA_DTYPE_E4M3, 3);
VALUE(FMHA_DTYPE_INT8, 4);
VALUE(FMHA_SCALE_NONE, 0);
VALUE(FMHA_SCALE_PER_TENSOR, 1);
VALUE(FMHA_SCALE_PER_HEAD, 2);
VALUE(FMHA_CACHE_DENSE, 0);
VALUE(FMHA_CACHE_PAGED, 1);
VALUE(FMHA_CACHE_PACKED, 2);
VALUE(FMHA_LAYOUT_BSHD, 0);
VALUE(FMHA_LAYOUT_BHSD, 1);
VALUE(FMHA_ALIGN_BOTTOM_RIGHT, 0);
VALUE(FMHA_ALIGN_TOP_LEFT, 1);
VALUE(FMHA_BIAS_NONE, 0);
VALUE(FMHA_BIAS_F32, 1);
VALUE(FMHA_BIAS_OUTPUT, 2);
VALUE(FMHA_HEAD_VALUES_NONE, 0);
VALUE(FMHA_HEAD_VALUES_PER_HEAD, 1);
VALUE(FMHA_HEAD_VALUES_PER_SEQUENCE_AND_HEAD, 2);
VALUE(FMHA_CHIP_SM90, 0);
VALUE(FMHA_CHIP_SM100, 1);
VALUE(FMHA_CHIP_SM80, 2);
VALUE(FMHA_CHIP_SM86, 3);
VALUE(FMHA_CHIP_SM89, 4);
VALUE(FMHA_CHIP_SM120, 5);

FIELD(fmha_optional_size, 0, size_t, value);
FIELD(fmha_optional_size, 8, uint64_t, given);
SIZE(fmha_optional_size, 16);

FIELD(fmha_strides, 0, size_t, outer);
FIELD(fmha_strides, 8, size_t, token);
FIELD(fmha_strides, 16, size_t, head);
FIELD(fmha_strides, 24, uint64_t, given);
SIZE(fmha_strides, 32);

FIELD(fmha_transposed_strides, 0, size_t, batch);
FIELD(fmha_transposed_strides, 8, size_t, head);
FIELD(fmha_transposed_strides, 16, size_t, dim);
FIELD(fmha_transposed_strides, 24, uint64_t, given);
SIZE(fmha_transposed_strides, 32);

FIELD(fmha_optional_float, 0, float, value);
FIELD(fmha_optional_float, 4, uint32_t, given);
SIZE(fmha_optional_float, 8);

FIELD(fmha_score_strides, 0, size_t, batch);
FIELD(fmha_score_strides, 8, size_t, head);
FIELD(fmha_score_strides, 16, size_t, query);
FIELD(fmha_score_strides, 24, uint64_t, given);
SIZE(fmha_score_strides, 32);

FIELD(fmha_problem, 0, size_t, size);
FIELD(fmha_problem, 8, uint32_t, dtype);
FIELD(fmha_problem, 12, uint32_t, cache);
FIELD(fmha_problem, 16, size_t, batch);
FIELD(fmha_problem, 24, size_t, q_len);
FIELD(fmha_problem, 32, size_t, heads);
FIELD(fmha_problem, 40, size_t, kv_heads);
FIELD(fmha_problem, 48, size_t, head_dim);
FIELD(fmha_problem, 56, size_t, value_dim);
FIELD(fmha_problem, 64, size_t, max_len);
FIELD(fmha_problem, 72, size_t, pages);
FIELD(fmha_problem, 80, size_t, page_size);
FIELD(fmha_problem, 88, size_t, table_width);
FIELD(fmha_problem, 96, size_t, packed_keys);
FIELD(fmha_problem, 104, fmha_optional_size, packed_queries);
FIELD(fmha_problem, 120, fmha_optional_size, max_kv_len);
FIELD(fmha_problem, 136, fmha_optional_size, page_table_stride);
FIELD(fmha_problem, 152, uint32_t, layout);
FIELD(fmha_problem, 156, uint32_t, v_transposed);
FIELD(fmha_problem, 160, fmha_strides, q_strides);
FIELD(fmha_problem, 192, fmha_strides, k_strides);
FIELD(fmha_problem, 224, fmha_strides, v_strides);
FIELD(fmha_problem, 256, fmha_strides, out_strides);
FIELD(fmha_problem, 288, fmha_transposed_strides, v_transposed_strides);
FIELD(fmha_problem, 320, fmha_optional_float, scale);
FIELD(fmha_problem, 328, uint32_t, device_scale);
FIELD(fmha_problem, 332, float, softcap);
FIELD(fmha_problem, 336, uint32_t, causal);
FIELD(fmha_problem, 340, uint32_t, align);
FIELD(fmha_problem, 344, fmha_optional_size, window_left);
FIELD(fmha_problem, 360, fmha_optional_size, window_right);
FIELD(fmha_problem, 376, size_t, chunk);
FIELD(fmha_problem, 384, size_t, prefix);
FIELD(fmha_problem, 392, uint32_t, bias);
FIELD(fmha_problem, 396, uint32_t, sinks);
FIELD(fmha_problem, 400, uint32_t, alibi_slopes);
FIELD(fmha_problem, 404, uint32_t, batch_invariant);
FIELD(fmha_problem, 408, size_t, splits);
FIELD(fmha_problem, 416, fmha_score_strides, bias_strides);
FIELD(fmha_problem, 448, fmha_score_strides, mask_strides);
FIELD(fmha_problem, 480, fmha_optional_size, indices);
FIELD(fmha_problem, 496, uint32_t, values_in_keys);
FIELD(fmha_problem, 500, uint32_t, compressed_cache);
FIELD(fmha_problem, 504, size_t, compress_ratio);
FIELD(fmha_problem, 512, size_t, compressed_max_len);
FIELD(fmha_problem, 520, size_t, compressed_pages);
FIELD(fmha_problem, 528, size_t, compressed_page_size);
FIELD(fmha_problem, 536, size_t, compressed_table_width);
FIELD(fmha_problem, 544, fmha_optional_size, compressed_indices);
FIELD(fmha_problem, 560, fmha_strides, compressed_strides);
FIELD(fmha_problem, 592, uint32_t, cache_dtype);
FIELD(fmha_problem, 596, uint32_t, q_scale);
FIELD(fmha_problem, 600, uint32_t, k_scale);
FIELD(fmha_problem, 604, uint32_t, v_scale);
FIELD(fmha_problem, 608, fmha_optional_float, skip_softmax);
FIELD(fmha_problem, 616, uint32_t, sage);
FIELD(fmha_problem, 620, uint32_t, sage_q_block);
FIELD(fmha_problem, 624, uint32_t, sage_k_block);
FIELD(fmha_problem, 628, uint32_t, sage_v_block);
SIZE(fmha_problem, 632);

FIELD(fmha_append, 0, size_t, size);
FIELD(fmha_append, 8, size_t, tokens);
FIELD(fmha_append, 16, const void *, new_k);
FIELD(fmha_append, 24, const void *, new_v);
FIELD(fmha_append, 32, const int32_t *, slots);
FIELD(fmha_append, 40, void *, k);
FIELD(fmha_append, 48, void *, v);
FIELD(fmha_append, 56, fmha_strides, new_k_strides);
FIELD(fmha_append, 88, fmha_strides, new_v_strides);
FIELD(fmha_append, 120, const float *, k_scale);
FIELD(fmha_append, 128, const float *, v_scale);
SIZE(fmha_append, 136);

FIELD(fmha_device_info, 0, size_t, size);
FIELD(fmha_device_info, 8, char *, name);
FIELD(fmha_device_info, 264, uint32_t, capability_major);
FIELD(fmha_device_info, 268, uint32_t, capability_minor);
FIELD(fmha_device_info, 272, uint32_t, supported);
FIELD(fmha_device_info, 276, uint32_t, sm_count);
FIELD(fmha_device_info, 280, size_t, l2_bytes);
FIELD(fmha_device_info, 288, size_t, memory_bytes);
FIELD(fmha_device_info, 296, uint32_t, cuda_major);
FIELD(fmha_device_info, 300, uint32_t, cuda_minor);
SIZE(fmha_device_info, 304);

FIELD(fmha_part, 0, const void *, out);
FIELD(fmha_part, 8, const float *, lse);
SIZE(fmha_part, 16);

FIELD(fmha_tensors, 0, size_t, size);
FIELD(fmha_tensors, 8, const void *, q);
FIELD(fmha_tensors, 16, const void *, k);
FIELD(fmha_tensors, 24, const void *, v);
FIELD(fmha_tensors, 32, void *, out);
FIELD(fmha_tensors, 40, float *, lse);
FIELD(fmha_tensors, 48, float *, row_max);
FIELD(fmha_tensors, 56, float *, row_sum);
FIELD(fmha_tensors, 64, const int32_t *, kv_lens);
FIELD(fmha_tensors, 72, const int32_t *, page_table);
FIELD(fmha_tensors, 80, const int32_t *, cu_seqlens_q);
FIELD(fmha_tensors, 88, const int32_t *, cu_seqlens_k);
FIELD(fmha_tensors, 96, const void *, bias);
FIELD(fmha_tensors, 104, const uint32_t *, mask);
FIELD(fmha_tensors, 112, const float *, scale);
FIELD(fmha_tensors, 120, const float *, sinks);
FIELD(fmha_tensors, 128, const float *, alibi_slopes);
FIELD(fmha_tensors, 136, void *, workspace);
FIELD(fmha_tensors, 144, size_t, workspace_bytes);
FIELD(fmha_tensors, 152, const int32_t *, indices);
FIELD(fmha_tensors, 160, const void *, compressed_k);
FIELD(fmha_tensors, 168, const int32_t *, compressed_page_table);
FIELD(fmha_tensors, 176, const int32_t *, compressed_indices);
FIELD(fmha_tensors, 184, const float *, q_scale);
FIELD(fmha_tensors, 192, const float *, k_scale);
FIELD(fmha_tensors, 200, const float *, v_scale);
FIELD(fmha_tensors, 208, const float *, score_offsets);
FIELD(fmha_tensors, 216, uint32_t *, skip_counts);
SIZE(fmha_tensors, 224);

FIELD(fmha_sizes, 0, size_t, size);
FIELD(fmha_sizes, 8, size_t, q);
FIELD(fmha_sizes, 16, size_t, k);
FIELD(fmha_sizes, 24, size_t, v);
FIELD(fmha_sizes, 32, size_t, out);
FIELD(fmha_sizes, 40, size_t, lse);
FIELD(fmha_sizes, 48, size_t, kv_lens);
FIELD(fmha_sizes, 56, size_t, page_table);
FIELD(fmha_sizes, 64, size_t, cu_seqlens_q);
FIELD(fmha_sizes, 72, size_t, cu_seqlens_k);
FIELD(fmha_sizes, 80, size_t, bias);
FIELD(fmha_sizes, 88, size_t, mask);
FIELD(fmha_sizes, 96, size_t, scale);
FIELD(fmha_sizes, 104, size_t, sinks);
FIELD(fmha_sizes, 112, size_t, alibi_slopes);
FIELD(fmha_sizes, 120, size_t, indices);
FIELD(fmha_sizes, 128, size_t, compressed_k);
FIELD(fmha_sizes, 136, size_t, compressed_page_table);
FIELD(fmha_sizes, 144, size_t, compressed_indices);
FIELD(fmha_sizes, 152, size_t, q_scale);
FIELD(fmha_sizes, 160, size_t, k_scale);
FIELD(fmha_sizes, 168, size_t, v_scale);
FIELD(fmha_sizes, 176, size_t, score_offsets);
FIELD(fmha_sizes, 184, size_t, skip_counts);
SIZE(fmha_sizes, 192);

// These must agree with the header, and are exactly what the library exports.
const char *fmha_version(void);
fmha_status fmha_appender_create(const fmha_device *, const fmha_problem *, fmha_appender **);
fmha_status fmha_appender_run(const fmha_appender *, void *, const fmha_append *);
void fmha_appender_destroy(fmha_appender *);
fmha_status fmha_buffer_create(const fmha_device *, size_t, fmha_buffer **);
fmha_status fmha_buffer_address(const fmha_buffer *, void **);
fmha_status fmha_buffer_write(fmha_buffer *, size_t, const void *, size_t);
fmha_status fmha_buffer_read(const fmha_buffer *, size_t, void *, size_t);
void fmha_buffer_destroy(fmha_buffer *);
fmha_status fmha_device_count(size_t *);
fmha_status fmha_device_open(size_t, fmha_device **);
fmha_status fmha_device_from_context(void *, fmha_device **);
fmha_status fmha_device_open_emulator(uint32_t, fmha_device **);
fmha_status fmha_device_describe(const fmha_device *, fmha_device_info *);
fmha_status fmha_device_supports(const fmha_device *, const fmha_problem *);
void fmha_device_destroy(fmha_device *);
fmha_status fmha_merger_create(const fmha_device *, uint32_t, size_t, fmha_merger **);
fmha_status fmha_merger_run(const fmha_merger *, void *, size_t, const fmha_part *, size_t, void *,
                            float *);
void fmha_merger_destroy(fmha_merger *);
fmha_status fmha_plan_create(const fmha_device *, const fmha_problem *, fmha_plan **);
fmha_status fmha_plan_workspace_bytes(const fmha_plan *, size_t *);
size_t fmha_workspace_header_bytes(void);
fmha_status fmha_plan_run(const fmha_plan *, void *, const fmha_tensors *);
fmha_status fmha_plan_check(const fmha_plan *, const fmha_tensors *);
void fmha_plan_destroy(fmha_plan *);
fmha_status fmha_mask_packer_create(const fmha_device *, fmha_mask_packer **);
fmha_status fmha_mask_packer_run(const fmha_mask_packer *, void *, const uint8_t *, uint32_t *,
                                 size_t, size_t);
void fmha_mask_packer_destroy(fmha_mask_packer *);
fmha_status fmha_alibi_slopes(size_t, float *);
fmha_status fmha_problem_sizes(const fmha_problem *, fmha_sizes *);
const char *fmha_last_error(void);
