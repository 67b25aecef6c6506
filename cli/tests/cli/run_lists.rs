//! `indices` in `fmha run`, on inputs whose answer can be worked out by hand.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

fn listing(input: Input, shape: &[usize], keys: &[f64]) -> Input {
    input.with("indices", Tensor::new(Dtype::I64, shape, keys))
}

#[test]
fn each_query_reads_its_own_list_and_a_duplicate_counts_twice() {
    let input = listing(Input::ramp(1, 3, 8), &[1, 3, 3], &[7., 0., 2., 5., 5., 2., -1., -1., -1.]);
    let expected = [(3.0, 3.0), (4.0, 3.0), (0.0, 0.0)];
    assert_rows(&input, "", &expected);
    assert_rows(&input.retyped(&["indices"], Dtype::I32), "", &expected);
}

#[test]
fn an_entry_out_of_range_is_no_key() {
    // Its low 32 bits would be a valid key.
    let past_i32 = 2f64.powi(32) + 1.0;
    let input = listing(Input::ramp(1, 1, 8), &[1, 1, 5], &[8.0, -2.0, past_i32, 6.0, 3.0]);
    assert_rows(&input, "", &[(4.5, 2.0)]);
    assert_rows(&input.with("kv_lens", Tensor::integers(&[6])), "", &[(3.0, 1.0)]);
    assert_rows(&listing(Input::ramp(1, 1, 8), &[1, 1, 0], &[]), "", &[(0.0, 0.0)]);
}

#[test]
fn the_rules_apply_to_listed_keys_by_their_positions() {
    let input = listing(Input::ramp(1, 2, 8), &[1, 2, 3], &[7., 1., 5., 7., 1., 5.]);
    assert_rows(&input, "--causal --window=3,0", &[(5.0, 1.0), (6.0, 2.0)]);
}

#[test]
fn the_layout_does_not_change_the_axes_of_the_lists() {
    let input = (listing(Input::ramp(1, 1, 1), &[1, 2, 1], &[6.0, 2.0]))
        .with("q", Tensor::from_fn([1, 3, 2, 8], |_| 0.0))
        .with("k", Tensor::from_fn([1, 1, 8, 8], |_| 1.0))
        .with("v", Tensor::from_fn([1, 1, 8, 8], |[_, _, key, _]| key as f64));
    assert_rows(&input, "--layout bhsd", &[(6.0, 1.0), (2.0, 1.0)].repeat(3));
}

#[test]
fn only_the_pages_of_listed_keys_must_be_in_the_pool() {
    let paged = || Input::paged(48.0, [3.0, 99.0, 2.0]);
    assert_rows(&listing(paged(), &[1, 1, 2], &[40.0, 15.0]), "", &[(2.5, 2.0)]);
    refused(&listing(paged(), &[1, 1, 2], &[40.0, 16.0]), "", "page_table[0][1] is 99");
}

#[test]
fn packed_queries_have_packed_or_padded_lists() {
    let packed = || Input::packed(&[0, 1, 1, 3], &[0, 4, 4, 9]);
    let expected = [(3.0, 1.0), (4.0, 1.0), (6.0, 1.0)];
    assert_rows(&listing(packed(), &[3, 1], &[3., 0., 2.]), "", &expected);
    assert_rows(&listing(packed(), &[3, 2, 1], &[3., 1., 1., 1., 0., 2.]), "", &expected);
    let spare = [3., 1., 1., 1., 1., 1., 0., 2., 1.];
    assert_rows(&listing(packed(), &[3, 3, 1], &spare), "", &expected);
}

#[test]
fn lists_must_be_integers_with_one_for_each_query() {
    let (dense, packed) = (Input::ramp(2, 3, 8), Input::packed(&[0, 1, 4], &[0, 7, 9]));
    let cases: [(_, &[usize], _); 8] = [
        (&dense, &[], "[B,Sq,n] = [2, 3, n]"),
        (&dense, &[6, 4], "[B,Sq,n] = [2, 3, n]"),
        (&dense, &[1, 3, 4], "[B,Sq,n] = [2, 3, n]"),
        (&dense, &[2, 4, 4], "[B,Sq,n] = [2, 3, n]"),
        (&dense, &[2, 3, 1, 4], "[B,Sq,n] = [2, 3, n]"),
        (&packed, &[5, 4], "[T,n] = [4, n] or [B,Sq,n] = [2, Sq, n]"),
        (&packed, &[4, 1, 4], "[T,n] = [4, n] or [B,Sq,n] = [2, Sq, n]"),
        (&packed, &[2, 2, 4], "[B,Sq,n] with Sq >= 3, the longest sequence"),
    ];
    for (input, shape, expected) in cases {
        let input = input.clone().with("indices", Tensor::zeros(Dtype::I32, shape));
        refused(&input, "", &format!("`indices` has shape {shape:?}, and must be {expected}"));
    }
    for dtype in [Dtype::F32, Dtype::BOOL] {
        let input = dense.clone().with("indices", Tensor::zeros(dtype, &[2, 3, 4]));
        refused(&input, "", "and must be an integer type");
    }
    let transposed = listing(Input::ramp(1, 1, 1), &[1, 1, 1], &[0.0])
        .with("v", Tensor::zeros(Dtype::BF16, &[1, 1, 8, 1]));
    refused(&transposed, "--v-transposed", "--v-transposed cannot be used with `indices`");
}
