//! Rules, scores, sinks and storage.

use fmha::reference::{Inputs, Output, attention};
use fmha::{Align, Cache, DType, Error, HeadValues, Layout, Problem, bf16, f16};

use crate::{DIM, NOTHING, assert_close, assert_rows, one_head, rows};

/// Attention with zero scores over `V[j] = j`: each output is the mean of the keys that it sees.
fn mean_visible_key(problem: &Problem) -> Output {
    let keys = problem.cache().max_len();
    let q = rows(vec![0.0; problem.q_len()]);
    let v = rows((0..keys).map(|key| key as f32));
    attention(problem, &Inputs::new(&q, &v, &v)).unwrap()
}

#[test]
fn each_rule_keeps_the_right_keys() {
    let two = || one_head(8).with_q_len(2);
    for (problem, means) in [
        (two(), [3.5, 3.5]),
        (two().with_max_kv_len(4).with_causal(true), [1.0, 1.5]),
        (two().with_causal(true), [3.0, 3.5]),
        (two().with_causal(true).with_align(Align::TopLeft), [0.0, 0.5]),
        (two().with_window(Some(3), None), [5.0, 5.5]),
        (two().with_window(Some(0), Some(2)).with_align(Align::TopLeft), [1.0, 2.0]),
        (two().with_window(Some(usize::MAX), Some(usize::MAX)), [3.5, 3.5]),
        (two().with_chunk(7), [3.0, 7.0]),
        (two().with_chunk(7).with_prefix(1), [3.0, 3.5]),
        (two().with_window(Some(0), Some(0)).with_prefix(2), [7.0 / 3.0, 8.0 / 3.0]),
    ] {
        assert_rows(&mean_visible_key(&problem), &means);
    }
}

#[test]
fn a_row_that_sees_nothing_is_zero_with_no_lse() {
    for problem in [one_head(2).with_causal(true), one_head(2).with_chunk(1)] {
        let output = mean_visible_key(&problem.with_q_len(3));
        assert_close(&output.out[..DIM], &[0.0; DIM]);
        assert_close(&output.lse[..2], &[NOTHING, 0.0]);
    }
    assert_close(&mean_visible_key(&one_head(0)).lse, &[NOTHING]);
}

#[test]
fn scale_softcap_and_alibi_shape_the_scores() {
    let (q, kv) = (rows([1.0]), rows([0.0, 1.0]));
    let inputs = Inputs::new(&q, &kv, &kv);
    let check = |problem: Problem, inputs: &Inputs<'_>, [first, second]: [f64; 2]| {
        let output = attention(&problem, inputs).unwrap();
        assert_rows(&output, &[1.0 / (1.0 + (first - second).exp())]);
        assert_close(&output.lse, &[(first.exp() + second.exp()).ln()]);
    };
    check(one_head(2), &inputs, [0.0, 8f64.sqrt()]);
    check(one_head(2).with_scale(-0.25), &inputs, [0.0, -2.0]);
    check(one_head(2).with_device_scale(), &inputs.scale(&[0.125]), [0.0, 1.0]);
    let capped = one_head(2).with_scale(0.5).with_softcap(2.0);
    check(capped.clone(), &inputs, [0.0, 2.0 * 2f64.tanh()]);
    let sloped = capped.with_alibi_slopes(HeadValues::PerHead);
    check(sloped, &inputs.alibi_slopes(&[3.0]), [-3.0, 2.0 * 2f64.tanh()]);
}

#[test]
fn huge_scores_keep_their_weights() {
    let (q, k, v) = (rows([1.0]), rows([1.0, 1.0]), rows([1.0, 3.0]));
    for scale in [1e30, -1e30] {
        let output = attention(&one_head(2).with_scale(scale), &Inputs::new(&q, &k, &v)).unwrap();
        assert_rows(&output, &[2.0]);
    }
}

#[test]
fn a_sink_takes_weight_and_adds_nothing() {
    let problem = one_head(4).with_batch(3).with_sinks(HeadValues::PerSequenceAndHead);
    let (q, kv) = (rows([0.0; 3]), rows([1.0; 12]));
    let sinks = [4f32.ln(), f32::NEG_INFINITY, 2.5];
    let inputs = Inputs::new(&q, &kv, &kv).kv_lens(&[4, 4, 0]).sinks(&sinks);
    let output = attention(&problem, &inputs).unwrap();
    assert_rows(&output, &[0.5, 1.0, 0.0]);
    assert_close(&output.lse, &[8f64.ln(), 4f64.ln(), 2.5]);
}

#[test]
fn a_rows_maximum_and_sum_include_its_sink() {
    let problem =
        one_head(2).with_batch(4).with_scale(0.125).with_sinks(HeadValues::PerSequenceAndHead);
    let (q, kv) = (rows([1.0; 4]), rows([1.0, 3.0].repeat(4)));
    let sinks = [2.0, 5.0, 5.0, f32::NEG_INFINITY];
    let inputs = Inputs::new(&q, &kv, &kv).kv_lens(&[2, 2, 0, 0]).sinks(&sinks);
    let output = attention(&problem, &inputs).unwrap();
    let decay = |distance: f64| (-distance).exp();
    assert_close(&output.row_max, &[3.0, 5.0, 5.0, NOTHING]);
    assert_close(
        &output.row_sum,
        &[1.0 + decay(1.0) + decay(2.0), 1.0 + decay(2.0) + decay(4.0), 1.0, 0.0],
    );
}

#[test]
fn heads_read_their_group_under_either_layout() {
    let problem = Problem::new(DType::F16, 4, DIM, Cache::dense(2)).with_kv_heads(2).with_q_len(2);
    let (q, kv) = (rows([0.0; 8]), rows([0.0, 2.0, 4.0, 10.0]));
    let run = |layout| attention(&problem.clone().with_layout(layout), &Inputs::new(&q, &kv, &kv));
    assert_rows(&run(Layout::Bshd).unwrap(), &[2.0, 2.0, 6.0, 6.0, 2.0, 2.0, 6.0, 6.0]);
    assert_rows(&run(Layout::Bhsd).unwrap(), &[1.0, 1.0, 1.0, 1.0, 7.0, 7.0, 7.0, 7.0]);
}

#[test]
fn a_transposed_v_has_tokens_last() {
    let (q, k) = (rows([0.0]), rows([0.0; 3]));
    let v: Vec<f16> = (0..24u8).map(f16::from).collect();
    let output = attention(&one_head(3).with_v_transposed(true), &Inputs::new(&q, &k, &v)).unwrap();
    assert_close(&output.out, &[1.0, 4.0, 7.0, 10.0, 13.0, 16.0, 19.0, 22.0]);
}

#[test]
fn pages_are_followed_and_bad_device_input_gives_nan() {
    let problem = Problem::new(DType::F16, 1, DIM, Cache::paged(3, 2, 2)).with_batch(4);
    let (q, kv) = (rows([0.0; 4]), rows([9.0, f32::NAN, f32::NAN, f32::NAN, 1.0, 2.0]));
    // In order: NaN past the length, a page outside the pool, too long, and negative.
    let inputs =
        Inputs::new(&q, &kv, &kv).kv_lens(&[3, 4, 99, -5]).page_table(&[2, 0, 2, 3, 2, 2, 1, 1]);
    assert_rows(&attention(&problem, &inputs).unwrap(), &[4.0, f64::NAN, f64::NAN, f64::NAN]);
}

#[test]
fn threads_share_a_large_problem() {
    let output = mean_visible_key(&one_head(512).with_q_len(512).with_causal(true));
    let means: Vec<f64> = (0..512).map(|query| f64::from(query) / 2.0).collect();
    assert_rows(&output, &means);
}

#[test]
fn inputs_must_fit_the_problem() {
    let (row, other_type) = (rows([0.0]), [bf16::ZERO; DIM]);
    let short = attention(&one_head(2), &Inputs::new(&row, &row, &row));
    assert!(matches!(short, Err(Error::TooSmall { argument: "k", bytes: 16, needed: 32, .. })));
    let mistyped = attention(&one_head(1), &Inputs::new(&other_type, &row, &row));
    assert_eq!(mistyped.unwrap_err().to_string(), "q is bf16, but must be f16");
    let undeclared = attention(&one_head(1), &Inputs::new(&row, &row, &row).sinks(&[0.0]));
    assert!(matches!(undeclared, Err(Error::InvalidArgument { argument: "sinks", .. })));
}
