//! Which problems are valid, and what they ask of their tensors.

use fmha::{
    BiasType, Cache, Compressed, DType, Error, HeadValues, Layout, Problem, ScoreStrides, Splits,
    Strides, TransposedStrides,
};

fn over(cache: Cache) -> Problem {
    Problem::new(DType::Bf16, 4, 64, cache).with_batch(2).with_q_len(3).with_kv_heads(2)
}

fn dense() -> Problem {
    over(Cache::dense(10))
}

fn paged() -> Problem {
    over(Cache::paged(7, 16, 5))
}

fn packed() -> Problem {
    over(Cache::packed(20)).with_packed_queries(5)
}

fn pooled(cache: Cache, ratio: usize) -> Problem {
    dense().with_values_in_keys().with_compressed(Compressed::new(cache, ratio))
}

#[track_caller]
fn assert_refused(problem: &Problem, expected: &str) {
    match problem.sizes() {
        Err(Error::InvalidArgument { argument, .. }) => assert_eq!(argument, expected),
        other => panic!("{expected}: {other:?}"),
    }
}

#[test]
fn default_strides_follow_the_layout() {
    assert_eq!(dense().q_strides(), Strides::new(768, 256, 64));
    assert_eq!(dense().with_layout(Layout::Bhsd).q_strides(), Strides::new(768, 64, 192));
    assert_eq!(dense().with_layout(Layout::Bhsd).lse_strides(), Strides::new(12, 1, 3));
    assert_eq!(paged().with_layout(Layout::Bhsd).k_strides(), Strides::new(2048, 64, 1024));
    assert_eq!(paged().with_value_dim(8).v_strides(), Some(Strides::new(256, 16, 8)));

    let transposed = dense().with_v_transposed(true);
    assert_eq!(transposed.v_strides(), None);
    assert_eq!(transposed.v_transposed_strides(), Some(TransposedStrides::new(1280, 640, 10)));
}

#[test]
fn sizes_run_from_the_first_element_to_the_last() {
    let sizes = paged()
        .with_q_strides(Strides::new(0, 512, 64))
        .with_page_table_stride(8)
        .with_sinks(HeadValues::PerSequenceAndHead)
        .sizes()
        .unwrap();
    assert_eq!((sizes.q, sizes.k, sizes.out, sizes.lse), (1280, 14336, 1536, 24));
    assert_eq!((sizes.kv_lens, sizes.page_table, sizes.sinks, sizes.alibi_slopes), (2, 13, 8, 0));
}

#[test]
fn packed_tensors_have_no_batch_axis_under_either_layout() {
    for problem in [packed(), packed().with_layout(Layout::Bhsd)] {
        assert_eq!(problem.q_strides(), Strides::new(0, 256, 64));
        assert_eq!(problem.k_strides(), Strides::new(0, 128, 64));
        assert_eq!(problem.lse_strides(), Strides::new(0, 4, 1));
        let sizes = problem.sizes().unwrap();
        assert_eq!((sizes.q, sizes.v, sizes.out, sizes.lse), (1280, 2560, 1280, 20));
        assert_eq!((sizes.cu_seqlens_q, sizes.cu_seqlens_k, sizes.kv_lens), (3, 3, 2));
    }
    let stacked = packed().with_q_strides(Strides::new(usize::MAX, 512, 64));
    assert_eq!(stacked.sizes().unwrap().q, 2304);
}

#[test]
fn bounds_default_to_all_the_tokens() {
    let problem = Problem::new(DType::F16, 1, 8, Cache::packed(20)).with_packed_queries(5);
    assert_eq!((problem.q_len(), problem.max_kv_len()), (5, 20));
    assert_eq!((packed().q_len(), paged().max_kv_len()), (3, 80));
}

#[test]
fn a_bound_on_keys_leaves_the_cache_as_it_is() {
    for problem in [dense(), dense().with_v_transposed(true), paged(), packed()] {
        assert_eq!(problem.clone().with_max_kv_len(4).sizes(), problem.sizes());
    }
    assert!(over(Cache::packed(1 << 30)).with_max_kv_len(4).sizes().is_ok());
}

#[test]
fn bias_and_mask_span_the_bounds() {
    let sizes = |strides| {
        let problem = paged().with_max_kv_len(33).with_bias(BiasType::F32, strides);
        let sizes = problem.with_mask(strides).sizes().unwrap();
        (sizes.bias, sizes.mask)
    };
    assert_eq!(sizes(ScoreStrides::new(0, 0, 0)), (33, 2));
    assert_eq!(sizes(ScoreStrides::new(1000, 101, 35)), (1373 + 33, 1373 + 2));
}

#[test]
fn alibi_slopes_are_the_standard_ones() {
    let exponents = |heads| {
        fmha::alibi_slopes(heads)
            .iter()
            .map(|slope| (-2.0 * slope.log2()).round() / 2.0)
            .collect::<Vec<_>>()
    };
    assert_eq!(exponents(0), []);
    assert_eq!(exponents(1), [8.0]);
    assert_eq!(exponents(8), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0]);
    assert_eq!(exponents(12), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0, 8.0, 0.5, 1.5, 2.5, 3.5]);
}

#[test]
fn empty_problems_are_valid() {
    assert_eq!(dense().with_batch(0).sizes().unwrap().k, 0);
    assert_eq!(dense().with_q_len(0).sizes().unwrap().out, 0);
    assert_eq!(over(Cache::dense(0)).with_v_transposed(true).sizes().unwrap().v, 0);
    assert_eq!(over(Cache::paged(0, 16, 0)).sizes().unwrap().k, 0);
    let nothing_packed = over(Cache::packed(0)).with_packed_queries(0).sizes().unwrap();
    assert_eq!((nothing_packed.q, nothing_packed.k), (0, 0));
}

#[test]
fn a_refusal_names_its_argument() {
    let gapless = dense().k_strides();
    let transposed = dense().with_v_transposed_strides(TransposedStrides::new(1280, 640, 10));
    let cases = [
        ("heads", Problem::new(DType::F16, 0, 64, Cache::dense(1))),
        ("head_dim", Problem::new(DType::F16, 1, 584, Cache::dense(1))),
        ("value_dim", dense().with_value_dim(0)),
        ("value_dim", dense().with_value_dim(12)),
        ("kv_heads", dense().with_kv_heads(0)),
        ("kv_heads", dense().with_kv_heads(3)),
        ("batch", dense().with_batch(usize::MAX)),
        ("q_len", dense().with_q_len(1 << 30)),
        ("batch * q_len * heads", dense().with_q_len(1 << 28)),
        ("max_len", over(Cache::dense(1 << 30))),
        ("pages", over(Cache::paged(1 << 31, 16, 1))),
        ("page_size", over(Cache::paged(1, 0, 1))),
        ("table_width * page_size", over(Cache::paged(1, 16, usize::MAX))),
        ("page_table_stride", dense().with_page_table_stride(4)),
        ("v_transposed", paged().with_v_transposed(true)),
        ("v_strides", transposed.clone().with_v_strides(gapless)),
        ("v_transposed_strides", transposed.with_v_transposed(false)),
        ("q_strides", dense().with_q_strides(Strides::new(768, 260, 64))),
        ("k_strides", dense().with_k_strides(Strides::new(1 << 39, 128, 64))),
        ("k", over(Cache::dense(1 << 29)).with_k_strides(Strides::new(0, 1 << 38, 0))),
        ("out_strides", dense().with_out_strides(Strides::new(0, 256, 64))),
        ("out_strides", dense().with_out_strides(Strides::new(768, 248, 64))),
        ("packed_queries * heads", packed().with_packed_queries(1 << 29)),
        ("tokens", over(Cache::packed(1 << 31))),
        ("max_kv_len", over(Cache::packed(1 << 30))),
        ("max_kv_len", dense().with_max_kv_len(11)),
        ("max_kv_len", paged().with_max_kv_len(81)),
        ("max_kv_len", packed().with_max_kv_len(21)),
        ("v_transposed", packed().with_v_transposed(true)),
        ("page_table_stride", packed().with_page_table_stride(4)),
        ("out_strides", packed().with_q_len(1).with_out_strides(Strides::new(256, 0, 64))),
        ("bias_strides", dense().with_bias(BiasType::F32, ScoreStrides::new(1 << 38, 0, 0))),
        ("mask_strides", dense().with_mask(ScoreStrides::new(0, 0, usize::MAX))),
        (
            "bias",
            dense()
                .with_q_len(1 << 20)
                .with_bias(BiasType::Output, ScoreStrides::new(0, 0, 1 << 38)),
        ),
        ("scale", dense().with_device_scale().with_scale(1.0)),
        ("scale", dense().with_scale(f32::NAN)),
        ("softcap", dense().with_softcap(0.0)),
        ("softcap", dense().with_softcap(f32::INFINITY)),
        ("chunk", dense().with_chunk(0)),
        ("splits", dense().with_splits(Splits::Fixed(0))),
        ("splits", dense().with_splits(Splits::Fixed(129))),
    ];
    for (expected, problem) in cases {
        assert_refused(&problem, expected);
    }
}

#[test]
fn heads_are_as_wide_as_mla_needs() {
    let wide = |dim| Problem::new(DType::Bf16, 1, dim, Cache::dense(1));
    assert!(wide(576).with_value_dim(512).sizes().is_ok());
    assert!(wide(512).with_v_transposed(true).sizes().is_ok());
    assert_refused(&wide(520), "value_dim");
    assert_refused(&wide(520).with_value_dim(8).with_v_transposed(true), "head_dim");
}

#[test]
fn values_in_keys_have_no_tensor_of_their_own() {
    let problem = || dense().with_values_in_keys();
    let sizes = problem().with_value_dim(8).sizes().unwrap();
    assert_eq!((sizes.k, sizes.v, sizes.out), (2560, 0, 192));
    assert_eq!(problem().v_strides(), None);
    assert_refused(&problem().with_value_dim(72), "value_dim");
    assert_refused(&problem().with_v_strides(dense().k_strides()), "v_strides");
    assert_refused(&problem().with_v_transposed(true), "v_transposed");
}

#[test]
fn there_is_a_list_for_each_query() {
    let size = |problem: Problem, count| problem.with_indices(count).sizes().unwrap().indices;
    assert_eq!([size(paged(), 7), size(packed(), 7), size(dense(), 0)], [42, 35, 0]);
    assert_refused(&dense().with_indices(1 << 30), "indices");
    assert_refused(&dense().with_q_len(1 << 20).with_indices((1 << 30) - 1), "indices");
    assert_refused(&dense().with_indices(1).with_v_transposed(true), "v_transposed");
}

#[test]
fn a_compressed_pool_is_sized_as_a_cache_is() {
    let sizes = |pool| {
        let sizes = packed().with_values_in_keys().with_compressed(pool).sizes().unwrap();
        (sizes.compressed_k, sizes.compressed_page_table, sizes.compressed_indices)
    };
    let pool = Compressed::new(Cache::dense(3), 1 << 30);
    assert_eq!(sizes(pool), (768, 0, 0));
    assert_eq!(sizes(pool.with_strides(Strides::new(0, 256, 64))), (640, 0, 0));
    assert_eq!(sizes(Compressed::new(Cache::paged(5, 4, 3), 1).with_indices(2)), (2560, 6, 10));
}

#[test]
fn a_compressed_pool_refuses_what_it_cannot_honour() {
    let (pool, scores) = (Compressed::new(Cache::dense(3), 4), ScoreStrides::new(0, 0, 0));
    let valid = || pooled(Cache::dense(3), 4);
    for (expected, problem) in [
        ("values_in_keys", dense().with_compressed(pool)),
        ("bias", valid().with_bias(BiasType::F32, scores)),
        ("mask", valid().with_mask(scores)),
        ("alibi_slopes", valid().with_alibi_slopes(HeadValues::PerHead)),
        ("prefix", valid().with_prefix(1)),
        ("compress_ratio", pooled(Cache::dense(3), 0)),
        ("compress_ratio", pooled(Cache::dense(3), (1 << 30) + 1)),
        ("compressed_cache", pooled(Cache::packed(3), 4)),
        ("compressed_max_len", pooled(Cache::dense(usize::MAX), 4)),
        ("compressed_pages", pooled(Cache::paged(1 << 31, 1, 1), 4)),
        ("compressed_page_size", pooled(Cache::paged(1, 0, 1), 4)),
        ("compressed_table_width * compressed_page_size", pooled(Cache::paged(1, 2, 1 << 29), 4)),
        ("compressed_indices", valid().with_compressed(pool.with_indices(usize::MAX))),
        ("compressed_strides", valid().with_compressed(pool.with_strides(Strides::new(0, 4, 0)))),
        ("compressed_k", pooled(Cache::paged(1 << 30, 1 << 20, 1), 4)),
    ] {
        assert_refused(&problem, expected);
    }
}

#[test]
fn a_message_gives_the_value_and_what_is_allowed() {
    let error = dense().with_kv_heads(3).sizes().unwrap_err();
    assert_eq!(error.to_string(), "kv_heads is 3, but must be a divisor of heads (4)");
}
