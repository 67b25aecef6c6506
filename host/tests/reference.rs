//! The reference and the accuracy rule, on problems whose answers are known in closed form.

use fmha::internal::Expected;
use fmha::reference::{Inputs, Output, attention};
use fmha::{Align, Cache, DType, Error, HeadValues, Layout, Problem, bf16, f16};

const DIM: usize = 8;

/// A row of `DIM` equal elements for each value.
fn rows(values: impl IntoIterator<Item = f32>) -> Vec<f16> {
    values.into_iter().flat_map(|value| [f16::from_f32(value); DIM]).collect()
}

fn one_head(keys: usize) -> Problem {
    Problem::new(DType::F16, 1, DIM, Cache::dense(keys))
}

/// Attention with zero scores over `V[j] = j`: each output is the mean of the keys that it sees.
fn mean_visible_key(problem: &Problem) -> Output {
    let keys = problem.cache().max_len();
    let q = rows(vec![0.0; problem.q_len()]);
    let v = rows((0..keys).map(|key| key as f32));
    attention(problem, &Inputs::new(&q, &v, &v)).unwrap()
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() < 1e-6;
    let same = found.len() == expected.len() && found.iter().zip(expected).all(close);
    assert!(same, "found {found:?}, expected {expected:?}");
}

#[track_caller]
fn assert_rows(output: &Output, expected: &[f64]) {
    let expected: Vec<f64> = expected.iter().flat_map(|&value| [value; DIM]).collect();
    assert_close(&output.out, &expected);
}

#[test]
fn each_rule_keeps_the_right_keys() {
    let two = || one_head(8).with_q_len(2);
    for (problem, means) in [
        (two(), [3.5, 3.5]),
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
    let nothing = f64::NEG_INFINITY;
    for problem in [one_head(2).with_causal(true), one_head(2).with_chunk(1)] {
        let output = mean_visible_key(&problem.with_q_len(3));
        assert_close(&output.out[..DIM], &[0.0; DIM]);
        assert_close(&output.lse[..2], &[nothing, 0.0]);
    }
    assert_close(&mean_visible_key(&one_head(0)).lse, &[nothing]);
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
fn pages_are_followed_and_bad_device_input_is_tamed() {
    let problem = Problem::new(DType::F16, 1, DIM, Cache::paged(3, 2, 2)).with_batch(4);
    let (q, kv) = (rows([0.0; 4]), rows([9.0, f32::NAN, f32::NAN, f32::NAN, 1.0, 2.0]));
    // In order: NaN past the length, a page outside the pool, too long, and negative.
    let inputs =
        Inputs::new(&q, &kv, &kv).kv_lens(&[3, 4, 99, -5]).page_table(&[2, 0, 2, 3, 2, 2, 1, 1]);
    assert_rows(&attention(&problem, &inputs).unwrap(), &[4.0, 0.75, 1.5, 0.0]);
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

#[test]
fn the_accuracy_rule_excuses_no_element() {
    let (q, kv) = (rows([0.0]), rows([1.0; 8]));
    let expected = Expected::new(&one_head(8), &Inputs::new(&q, &kv, &kv)).unwrap();
    let passes = |last: f32, lse: f32| {
        let mut out = rows([1.0]);
        out[DIM - 1] = f16::from_f32(last);
        expected.judge(&out, Some(&[lse])).unwrap().passed()
    };
    let (last_place, lse) = (f16::EPSILON.to_f32(), 8f32.ln());
    assert!(passes(1.0 + last_place, lse + 1e-3));
    assert!(!passes(1.0 + 2.0 * last_place, lse));
    assert!(!passes(f32::NAN, lse));
    assert!(!passes(1.0, lse + 3e-3));
    assert!(!passes(1.0, f32::NAN));
}

#[test]
fn the_relative_bound_holds_where_plain_attention_is_poor() {
    // The scores are 4096 and 4098, which f16 cannot tell apart.
    let (q, mut k, v) = (rows([1.0]), rows([512.0, 512.0]), rows([0.0, 1.0]));
    k[DIM] = f16::from_f32(514.0);
    let expected = Expected::new(&one_head(2).with_scale(1.0), &Inputs::new(&q, &k, &v)).unwrap();
    let report = expected.judge(&rows([0.5]), None).unwrap();
    assert!(report.plain_error > 0.3 && !report.passed(), "{report}");
    assert_close(&[report.allowed_error], &[0.003 / (1.0 + (-2f64).exp())]);
}

#[test]
fn the_relative_bound_is_waived_when_outputs_cancel() {
    let (q, kv) = (rows([0.0]), rows([1.0, -1.0]));
    let expected = Expected::new(&one_head(2), &Inputs::new(&q, &kv, &kv)).unwrap();
    let report = expected.judge(&[f16::MIN_POSITIVE_SUBNORMAL; DIM], None).unwrap();
    assert!(report.largest_output == 0.0 && report.passed(), "{report}");
}
