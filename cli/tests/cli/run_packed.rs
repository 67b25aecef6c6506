//! Packed queries and keys in `fmha run`, on inputs whose answer can be worked out by hand.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

#[test]
fn each_sequence_sees_only_its_own_keys() {
    let input = Input::packed(&[0, 2, 3], &[0, 4, 7]);
    let expected = [(1.5, 4.0), (1.5, 4.0), (5.0, 3.0)];
    assert_rows(&input, "", &expected);
    assert_rows(&input.retyped(&["cu_seqlens_q", "cu_seqlens_k"], Dtype::I32), "", &expected);
}

#[test]
fn positions_count_within_each_sequence() {
    let input = Input::packed(&[0, 2, 5], &[0, 4, 6]);
    assert_rows(&input, "--causal", &[(1.0, 3.0), (1.5, 4.0), (0.0, 0.0), (4.0, 1.0), (4.5, 2.0)]);
    let top_left = [(0.0, 1.0), (0.5, 2.0), (4.0, 1.0), (4.5, 2.0), (4.5, 2.0)];
    assert_rows(&input, "--causal --align top-left", &top_left);
}

#[test]
fn sequences_may_lack_queries_or_keys() {
    assert_rows(&Input::packed(&[0, 0, 1, 1, 2], &[0, 3, 3, 3, 5]), "", &[(0.0, 0.0), (3.5, 2.0)]);
    assert_rows(&Input::packed(&[0, 2], &[0, 0]), "", &[(0.0, 0.0); 2]);
    assert_rows(&Input::packed(&[0, 0], &[0, 2]), "", &[]);
    assert_rows(&Input::packed(&[0], &[0]), "", &[]);
}

#[test]
fn packed_queries_read_a_dense_cache() {
    let input = Input::ramp(2, 1, 8).with_packed_queries(&[0, 1, 3]);
    assert_rows(&input, "--causal", &[(3.5, 8.0), (3.0, 7.0), (3.5, 8.0)]);

    let input = input.with("kv_lens", Tensor::integers(&[2, 5]));
    let expected = [(0.5, 2.0), (1.5, 4.0), (2.0, 5.0)];
    assert_rows(&input, "--causal", &expected);
    let transposed = Tensor::from_fn([2, 1, 8, 8], |[.., key]| key as f64);
    assert_rows(&input.with("v", transposed), "--causal --v-transposed", &expected);
}

#[test]
fn packed_queries_read_pages() {
    // The second sequence has no queries, so its pages are never read.
    let table = Tensor::new(Dtype::I32, &[3, 2], &[3.0, 1.0, -1.0, 99.0, 2.0, -1.0]);
    let input = (Input::paged(0.0, [0.0; 3]).with_packed_queries(&[0, 2, 2, 3]))
        .with("kv_lens", Tensor::integers(&[17, 32, 5]))
        .with("page_table", table);
    assert_rows(&input, "--causal", &[(3.0, 16.0), (49.0 / 17.0, 17.0), (2.0, 5.0)]);
}

#[test]
fn dense_queries_read_packed_keys() {
    let input = Input::ramp(2, 2, 0).with_packed_keys(&[0, 3, 8]);
    assert_rows(&input, "--causal", &[(0.5, 2.0), (1.0, 3.0), (4.5, 4.0), (5.0, 5.0)]);
}

#[test]
fn the_layout_leaves_three_axes_as_they_are() {
    // Two heads, each on its own KV head, and a V that is wider than K.
    let input = (Input::packed(&[0, 1, 3], &[0, 3, 5]))
        .with("q", Tensor::from_fn([3, 2, 8], |_| 0.0))
        .with("k", Tensor::from_fn([5, 2, 8], |_| 1.0))
        .with("v", Tensor::from_fn([5, 2, 16], |[token, head, _]| (10 * head + token) as f64));
    let expected = [(1.0, 3.0), (11.0, 3.0), (3.5, 2.0), (13.5, 2.0), (3.5, 2.0), (13.5, 2.0)];
    assert_rows(&input, "", &expected);
    assert_rows(&input, "--layout bhsd", &expected);
    for (out, lse) in results(&input, "--layout bhsd") {
        assert_eq!((out.shape, lse.shape), (vec![3, 2, 16], vec![3, 2]));
    }
}

#[test]
fn with_no_v_a_packed_k_stands_in() {
    let input = (Input::packed(&[0, 1, 2], &[0, 3, 5]).without("v"))
        .with("q", Tensor::from_fn([2, 1, 16], |_| 0.0))
        .with("k", Tensor::from_fn([5, 1, 16], |[token, _, column]| (token + column / 8) as f64));
    assert_rows(&input, "--value-dim 8", &[(1.0, 3.0), (3.5, 2.0)]);
}

#[test]
fn sinks_follow_the_sequence_and_not_the_token() {
    let sinks = Tensor::new(Dtype::F32, &[2, 1], &[4f64.ln(), f64::NEG_INFINITY]);
    let input = Input::packed(&[0, 2, 3], &[0, 4, 7]).with("sinks", sinks);
    assert_rows(&input, "", &[(0.75, 8.0), (0.75, 8.0), (5.0, 3.0)]);
}

#[test]
fn packed_tensors_need_three_axes_and_their_offsets() {
    let packed = || Input::packed(&[0, 1, 3], &[0, 4, 9]);
    let with = |name, dtype, shape: &[usize]| packed().with(name, Tensor::zeros(dtype, shape));
    for (input, cause) in [
        (packed().without("cu_seqlens_q"), "or [T,H,D] with `cu_seqlens_q`"),
        (packed().without("cu_seqlens_k"), "or [Tk,Hkv,D] with `cu_seqlens_k`"),
        (with("q", Dtype::BF16, &[1, 3, 1, 8]), "[T,H,D], since there is a `cu_seqlens_q`"),
        (with("k", Dtype::BF16, &[1, 9, 1, 8]), "[Tk,Hkv,D], since there is a `cu_seqlens_k`"),
        (with("k", Dtype::BF16, &[9, 1, 16]), "with q's D = 8"),
        (with("v", Dtype::BF16, &[8, 1, 8]), "must be [9, 1, DV], to match `k`"),
        (with("v", Dtype::BF16, &[9, 1, 1, 8]), "must be [9, 1, DV], to match `k`"),
        (with("cu_seqlens_q", Dtype::I32, &[0]), "`cu_seqlens_q` has shape [0], and must be [B+1]"),
        (with("cu_seqlens_q", Dtype::I32, &[1, 3]), "`cu_seqlens_q` has shape [1, 3]"),
        (with("cu_seqlens_k", Dtype::I32, &[2]), "must be [B+1] with q's B = 2"),
        (with("cu_seqlens_k", Dtype::I32, &[0]), "must be [B+1] with q's B = 2"),
        (with("cu_seqlens_q", Dtype::F32, &[3]), "`cu_seqlens_q` has type f32"),
        (with("cu_seqlens_k", Dtype::BOOL, &[3]), "`cu_seqlens_k` has type bool"),
        (with("kv_lens", Dtype::I32, &[2]), "`kv_lens` cannot be used with `cu_seqlens_k`"),
        (
            with("page_table", Dtype::I32, &[2, 1]),
            "`page_table` cannot be used with `cu_seqlens_k`",
        ),
        (Input::ramp(2, 1, 8).with_packed_queries(&[0, 1, 2, 3]), "[B,Sk,Hkv,D] with q's B = 3"),
        (Input::ramp(2, 1, 8).with_packed_keys(&[0, 9]), "[B+1] with q's B = 2"),
    ] {
        refused(&input, "", cause);
    }
    refused(&packed(), "--v-transposed", "for a dense cache, not for `cu_seqlens_k`");
}

#[test]
fn offsets_run_from_zero_to_the_token_count_without_decreasing() {
    for (name, tensor) in [("cu_seqlens_q", "q"), ("cu_seqlens_k", "k")] {
        let not_the_end = format!("but must be 6, the number of tokens in `{tensor}`");
        for (edges, cause) in [
            ([1, 2, 6], "[0] is 1, but must be 0"),
            ([-1, 2, 6], "[0] is -1, but must be 0"),
            ([0, -2, 6], "[1] is -2, but must be at least the 0 before it"),
            ([0, 7, 6], "[2] is 6, but must be at least the 7 before it"),
            ([0, 2, 5], &format!("[2] is 5, {not_the_end}")),
            ([0, 2, 7], &format!("[2] is 7, {not_the_end}")),
            // Its low 32 bits would be right.
            ([0, 2, (1 << 32) + 6], &format!("[2] is 4294967302, {not_the_end}")),
        ] {
            let input = Input::packed(&[0, 2, 6], &[0, 2, 6]).with(name, Tensor::integers(&edges));
            refused(&input, "", &format!("{name}{cause}"));
        }
    }
}

#[test]
fn a_page_that_only_the_first_packed_query_sees_must_be_in_the_pool() {
    let input = Input::paged(33.0, [0.0, 9.0, 0.0]).with_packed_queries(&[0, 2]);
    refused(&input, "--window=0,0", "page_table[0][1] is 9");
}
