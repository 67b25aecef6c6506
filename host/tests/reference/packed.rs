//! Packed queries and keys. Scores are zero and `V[j] = j`, so an output is the mean key that it sees.

use fmha::reference::{Inputs, Output, attention};
use fmha::{Cache, DType, Layout, Problem};

use crate::{DIM, NOTHING, assert_close, assert_rows, rows};

const NAN: f64 = f64::NAN;

fn packed() -> Problem {
    Problem::new(DType::F16, 1, DIM, Cache::packed(8)).with_packed_queries(5).with_batch(2)
}

fn mean_visible_key(problem: &Problem, cu_seqlens_q: &[i32], cu_seqlens_k: &[i32]) -> Output {
    let (q, kv) = (rows([0.0; 5]), rows((0..8u8).map(f32::from)));
    let inputs = Inputs::new(&q, &kv, &kv).cu_seqlens_q(cu_seqlens_q).cu_seqlens_k(cu_seqlens_k);
    attention(problem, &inputs).unwrap()
}

#[test]
fn positions_follow_from_each_sequences_own_lengths() {
    let output = mean_visible_key(&packed().with_causal(true), &[0, 2, 5], &[0, 6, 8]);
    assert_rows(&output, &[2.0, 2.5, 0.0, 6.0, 6.5]);
    assert_close(&output.row_sum, &[5.0, 6.0, 0.0, 1.0, 2.0]);
}

#[test]
fn a_row_of_no_sequence_sees_nothing() {
    let output = mean_visible_key(&packed(), &[1, 2, 3], &[3, 4, 5]);
    assert_rows(&output, &[0.0, 3.0, 4.0, 0.0, 0.0]);
    assert_close(&output.lse, &[NOTHING, 0.0, 0.0, NOTHING, NOTHING]);
}

#[test]
fn bad_offsets_give_nan_and_bounds_are_hints() {
    let bounded = packed().with_q_len(2).with_max_kv_len(3);
    for (problem, queries, keys, means) in [
        (packed(), [-9, 1, 99], [i32::MIN, 2, i32::MAX], [NAN; 5]),
        (packed(), [4, 2, 3], [0, 2, 4], [0.0, 0.0, 2.5, 0.0, 0.0]),
        (packed(), [0, 1, 2], [6, 2, 4], [NAN, 2.5, 0.0, 0.0, 0.0]),
        (bounded, [0, 3, 5], [0, 4, 8], [1.5, 1.5, 1.5, 5.5, 5.5]),
    ] {
        assert_rows(&mean_visible_key(&problem, &queries, &keys), &means);
    }
}

#[test]
fn sequences_that_share_a_row_get_nan() {
    let output = mean_visible_key(&packed().with_batch(3), &[0, 3, 2, 4], &[1, 2, 3, 4]);
    assert_rows(&output, &[NAN, NAN, NAN, NAN, 0.0]);
}

#[test]
fn either_side_may_be_packed_alone() {
    let over =
        |cache| Problem::new(DType::F16, 2, DIM, cache).with_batch(2).with_layout(Layout::Bhsd);
    let (q, kv) = (rows([0.0; 8]), rows((0..8u8).map(f32::from)));
    let inputs = Inputs::new(&q, &kv, &kv);

    // Pages are [page, head, slot], and the output is [token, head].
    let queries = over(Cache::paged(2, 2, 1)).with_packed_queries(3);
    let paged = inputs.cu_seqlens_q(&[0, 1, 3]).kv_lens(&[2, 1]).page_table(&[1, 0]);
    assert_rows(&attention(&queries, &paged).unwrap(), &[4.5, 6.5, 0.0, 2.0, 0.0, 2.0]);

    // Keys are [token, head], and the output is [sequence, head, token].
    let keys = over(Cache::packed(4)).with_q_len(2);
    let output = attention(&keys, &inputs.cu_seqlens_k(&[0, 1, 4])).unwrap();
    assert_rows(&output, &[0.0, 0.0, 1.0, 1.0, 4.0, 4.0, 5.0, 5.0]);
}
