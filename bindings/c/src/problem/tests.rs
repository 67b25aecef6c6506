//! Each field reaches the option of the same name, or is refused by name.

use fmha::{
    Align, BiasType, Cache, Compressed, DType, HeadValues, Layout, ListLens, Problem, RowFormat,
    Sage, Scale, ScoreStrides, Splits, Strides, TransposedStrides,
};

use crate::growable::Growable;
use crate::*;

type Edit = fn(&mut fmha_problem);
type Setter = fn(Problem) -> Problem;

const STRIDES: fmha_strides = fmha_strides { outer: 8, token: 16, head: 24, given: 1 };
const SCORES: fmha_score_strides = fmha_score_strides { batch: 1, head: 2, query: 3, given: 1 };

fn given(value: usize) -> fmha_optional_size {
    fmha_optional_size { value, given: 1 }
}

fn parse(edit: impl FnOnce(&mut fmha_problem)) -> std::result::Result<Problem, String> {
    let mut problem = fmha_problem::empty();
    (problem.dtype, problem.heads, problem.head_dim) = (FMHA_DTYPE_BF16, 4, 64);
    edit(&mut problem);
    // SAFETY: the struct has the size that it says.
    unsafe { fmha_problem::parse(&problem) }.map_err(|failure| failure.message)
}

fn empty(dtype: DType, cache: Cache) -> Problem {
    Problem::new(dtype, 4, 64, cache).with_batch(0).with_q_len(0)
}

fn assert_same(cases: &[(Edit, Setter)]) {
    for (edit, setter) in cases {
        assert_eq!(parse(edit), Ok(setter(empty(DType::Bf16, Cache::dense(0)))));
    }
}

#[test]
fn shapes() {
    assert_same(&[
        (|_| (), |p| p),
        (|c| c.dtype = FMHA_DTYPE_F16, |_| empty(DType::F16, Cache::dense(0))),
        (|c| c.max_len = 9, |_| empty(DType::Bf16, Cache::dense(9))),
        (
            |c| (c.cache, c.pages, c.page_size, c.table_width) = (FMHA_CACHE_PAGED, 1, 2, 3),
            |_| empty(DType::Bf16, Cache::paged(1, 2, 3)),
        ),
        (
            |c| (c.cache, c.packed_keys) = (FMHA_CACHE_PACKED, 7),
            |_| empty(DType::Bf16, Cache::packed(7)),
        ),
        (|c| (c.batch, c.q_len) = (2, 3), |p| p.with_batch(2).with_q_len(3)),
        (|c| (c.kv_heads, c.value_dim) = (2, 8), |p| p.with_kv_heads(2).with_value_dim(8)),
        (|c| c.max_kv_len = given(0), |p| p.with_max_kv_len(0)),
        (
            |c| (c.packed_queries, c.q_len) = (given(9), 5),
            |p| p.with_packed_queries(9).with_q_len(5),
        ),
    ]);
    assert_eq!(parse(|c| c.packed_queries = given(9)).unwrap().q_len(), 9);
}

#[test]
fn strides() {
    const SAME: Strides = Strides::new(8, 16, 24);
    assert_same(&[
        (|c| c.layout = FMHA_LAYOUT_BHSD, |p| p.with_layout(Layout::Bhsd)),
        (|c| c.q_strides = STRIDES, |p| p.with_q_strides(SAME)),
        (|c| c.k_strides = STRIDES, |p| p.with_k_strides(SAME)),
        (|c| c.v_strides = STRIDES, |p| p.with_v_strides(SAME)),
        (|c| c.out_strides = STRIDES, |p| p.with_out_strides(SAME)),
        (|c| c.k_strides.given = 1, |p| p.with_k_strides(Strides::new(0, 0, 0))),
        (|c| c.v_transposed = 1, |p| p.with_v_transposed(true)),
        (
            |c| {
                c.v_transposed_strides =
                    fmha_transposed_strides { batch: 1, head: 2, dim: 3, given: 1 };
            },
            |p| p.with_v_transposed_strides(TransposedStrides::new(1, 2, 3)),
        ),
        (|c| c.page_table_stride = given(5), |p| p.with_page_table_stride(5)),
    ]);
}

#[test]
fn scores_and_visibility() {
    const SAME: ScoreStrides = ScoreStrides::new(1, 2, 3);
    assert_same(&[
        (|c| c.scale.given = 1, |p| p.with_scale(0.0)),
        (|c| c.scale = fmha_optional_float { value: 0.5, given: 1 }, |p| p.with_scale(0.5)),
        (|c| c.device_scale = 1, Problem::with_device_scale),
        (|c| c.softcap = 30.0, |p| p.with_softcap(30.0)),
        (|c| c.causal = 1, |p| p.with_causal(true)),
        (|c| c.align = FMHA_ALIGN_TOP_LEFT, |p| p.with_align(Align::TopLeft)),
        (|c| c.window_left = given(0), |p| p.with_window(Some(0), None)),
        (|c| c.window_right = given(2), |p| p.with_window(None, Some(2))),
        (|c| (c.chunk, c.prefix) = (8, 3), |p| p.with_chunk(8).with_prefix(3)),
        (|c| c.mask_strides = SCORES, |p| p.with_mask(SAME)),
        (
            |c| (c.bias, c.bias_strides) = (FMHA_BIAS_F32, SCORES),
            |p| p.with_bias(BiasType::F32, SAME),
        ),
        (
            |c| (c.bias, c.bias_strides) = (FMHA_BIAS_OUTPUT, SCORES),
            |p| p.with_bias(BiasType::Output, SAME),
        ),
        (|c| c.sinks = FMHA_HEAD_VALUES_PER_HEAD, |p| p.with_sinks(HeadValues::PerHead)),
        (
            |c| c.alibi_slopes = FMHA_HEAD_VALUES_PER_SEQUENCE_AND_HEAD,
            |p| p.with_alibi_slopes(HeadValues::PerSequenceAndHead),
        ),
        (|c| c.splits = 3, |p| p.with_splits(Splits::Fixed(3))),
        (|c| c.batch_invariant = 1, |p| p.with_splits(Splits::BatchInvariant)),
    ]);
}

#[test]
fn values_in_keys_lists_and_pools() {
    const DENSE: Compressed = Compressed::new(Cache::dense(0), 4);
    assert_same(&[
        (|c| c.values_in_keys = 1, Problem::with_values_in_keys),
        (|c| c.indices = given(0), |p| p.with_indices(0)),
        (
            |c| (c.compress_ratio, c.compressed_max_len) = (2, 9),
            |p| p.with_compressed(Compressed::new(Cache::dense(9), 2)),
        ),
        (
            |c| {
                (c.compress_ratio, c.compressed_cache) = (4, FMHA_CACHE_PAGED);
                (c.compressed_pages, c.compressed_page_size, c.compressed_table_width) = (1, 2, 3);
            },
            |p| p.with_compressed(Compressed::new(Cache::paged(1, 2, 3), 4)),
        ),
        (
            |c| (c.compress_ratio, c.compressed_indices) = (4, given(7)),
            |p| p.with_compressed(DENSE.with_indices(7)),
        ),
        (
            |c| (c.compress_ratio, c.compressed_strides) = (4, STRIDES),
            |p| p.with_compressed(DENSE.with_strides(Strides::new(8, 16, 24))),
        ),
    ]);
}

#[test]
fn eight_bit_types_sage_and_skip_softmax() {
    assert_same(&[
        (|c| c.dtype = FMHA_DTYPE_INT8, |_| empty(DType::Int8, Cache::dense(0))),
        (|c| c.cache_dtype = FMHA_DTYPE_E4M3, |p| p.with_cache_dtype(DType::E4m3)),
        (|c| c.q_scale = FMHA_SCALE_PER_TENSOR, |p| p.with_q_scale(Scale::PerTensor)),
        (|c| c.k_scale = FMHA_SCALE_PER_HEAD, |p| p.with_k_scale(Scale::PerHead)),
        (|c| c.v_scale = FMHA_SCALE_PER_HEAD, |p| p.with_v_scale(Scale::PerHead)),
        (
            |c| c.k_scale = FMHA_SCALE_PER_SEQUENCE_AND_HEAD,
            |p| p.with_k_scale(Scale::PerSequenceAndHead),
        ),
        (|c| c.v_scale = FMHA_SCALE_PER_TOKEN_AND_HEAD, |p| p.with_v_scale(Scale::PerTokenAndHead)),
        (|c| c.row_format = FMHA_ROWS_DEEPSEEK_V32, |p| p.with_row_format(RowFormat::DeepSeekV32)),
        (|c| c.index_lens = FMHA_LIST_LENS_PER_QUERY, |p| p.with_index_lens(ListLens::PerQuery)),
        (|c| c.sink_type = FMHA_BIAS_OUTPUT, |p| p.with_sink_type(BiasType::Output)),
        (|c| c.skip_softmax.given = 1, |p| p.with_skip_softmax(0.0)),
        (|c| c.sage = 1, |p| p.with_sage(Sage::new())),
        (
            |c| (c.sage, c.sage_q_block, c.sage_k_block, c.sage_v_block) = (1, 2, 64, 256),
            |p| p.with_sage(Sage::new().with_blocks(2, 64, 256)),
        ),
    ]);
}

#[test]
fn what_would_be_ignored_or_is_unknown_is_refused() {
    let cases: &[(Edit, &str)] = &[
        (|c| c.dtype = 0, "dtype is 0, but must be an FMHA_DTYPE_ constant"),
        (|c| c.cache = 5, "cache is 5"),
        (|c| c.layout = 2, "layout is 2"),
        (|c| c.align = 2, "align is 2"),
        (|c| c.bias = 3, "bias is 3"),
        (|c| c.sinks = 3, "sinks is 3"),
        (|c| c.alibi_slopes = 3, "alibi_slopes is 3"),
        (|c| c.causal = 2, "causal is 2, but must be 0 or 1"),
        (|c| c.v_transposed = 2, "v_transposed is 2"),
        (|c| c.device_scale = 2, "device_scale is 2"),
        (|c| c.batch_invariant = 2, "batch_invariant is 2"),
        (|c| c.pages = 4, "pages is 4, but must be 0 with a dense cache"),
        (|c| c.packed_keys = 4, "packed_keys is 4"),
        (|c| (c.cache, c.max_len) = (FMHA_CACHE_PAGED, 4), "max_len is 4"),
        (|c| c.window_left.value = 4, "window_left.given is 0, but must be 1"),
        (|c| c.window_right.given = 2, "window_right.given is 2"),
        (|c| c.scale.value = f32::NAN, "scale.given is 0"),
        (|c| c.q_strides.head = 8, "q_strides.given is 0"),
        (|c| c.bias = FMHA_BIAS_F32, "bias_strides is absent"),
        (|c| c.bias_strides = SCORES, "bias_strides is given"),
        (|c| (c.batch_invariant, c.splits) = (1, 2), "splits is 2"),
        (|c| c.values_in_keys = 2, "values_in_keys is 2"),
        (|c| c.indices.value = 4, "indices.given is 0"),
        (|c| c.compressed_max_len = 4, "compress_ratio is 0, but must be at least 1"),
        (|c| c.compressed_cache = FMHA_CACHE_PAGED, "compress_ratio is 0"),
        (|c| c.compressed_indices = given(0), "compress_ratio is 0"),
        (|c| c.compressed_strides = STRIDES, "compress_ratio is 0"),
        (|c| c.compressed_cache = FMHA_CACHE_PACKED, "compressed_cache is 2"),
        (|c| c.compressed_pages = 4, "compressed_pages is 4, but must be 0 with a dense pool"),
        (|c| c.cache_dtype = 5, "cache_dtype is 5, but must be an FMHA_DTYPE_ constant"),
        (|c| c.k_scale = 5, "k_scale is 5, but must be an FMHA_SCALE_ constant"),
        (|c| c.skip_softmax.value = 0.5, "skip_softmax.given is 0"),
        (|c| c.sage = 2, "sage is 2"),
        (|c| c.sage_k_block = 64, "sage_k_block is 64, but must be 0 without sage"),
    ];
    for (edit, expected) in cases {
        let message = parse(edit).unwrap_err();
        assert!(message.starts_with(expected), "{message}");
    }
}
