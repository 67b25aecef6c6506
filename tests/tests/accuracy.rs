//! What the accuracy rule passes and fails.

use fmha::reference::Inputs;
use fmha::{Cache, DType, Problem, bf16, f16};
use fmha_conformance::{Expected, narrow};

const DIM: usize = 8;

/// The bits of a row of `DIM` equal f16 for each value.
fn rows(values: impl IntoIterator<Item = f32>) -> Vec<u16> {
    values.into_iter().flat_map(|value| [narrow(DType::F16, value); DIM]).collect()
}

fn one_head(keys: usize) -> Problem {
    Problem::new(DType::F16, 1, DIM, Cache::dense(keys))
}

#[test]
fn the_accuracy_rule_excuses_no_element() {
    let (q, kv) = (rows([0.0]), rows([1.0; 8]));
    let expected = Expected::new(&one_head(8), &Inputs::new(&q, &kv, &kv)).unwrap();
    let passes = |last: f32, lse: f32| {
        let mut out = rows([1.0]);
        out[DIM - 1] = narrow(DType::F16, last);
        expected.judge(&out, Some(&[lse])).passed()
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
    k[DIM] = narrow(DType::F16, 514.0);
    let expected = Expected::new(&one_head(2).with_scale(1.0), &Inputs::new(&q, &k, &v)).unwrap();
    let report = expected.judge(&rows([0.5]), None);
    assert!(report.plain_error > 0.3 && !report.passed(), "{report}");
    assert!((report.allowed_error - 0.003 / (1.0 + (-2f64).exp())).abs() < 1e-6);
}

#[test]
fn the_relative_bound_is_waived_when_outputs_cancel() {
    let (q, kv) = (rows([0.0]), rows([1.0, -1.0]));
    let expected = Expected::new(&one_head(2), &Inputs::new(&q, &kv, &kv)).unwrap();
    let report = expected.judge(&[f16::MIN_POSITIVE_SUBNORMAL.to_bits(); DIM], None);
    assert!(report.largest_output == 0.0 && report.passed(), "{report}");
}

#[test]
fn packed_rows_of_no_sequence_are_not_judged() {
    // Tokens 0, 3 and 4 have no owner.
    let problem = one_head(1).with_batch(3).with_packed_queries(5);
    let (q, kv) = (rows([0.0; 5]), rows([1.0, 2.0, 3.0]));
    let inputs = Inputs::new(&q, &kv, &kv).cu_seqlens_q(&[1, 2, 2, 3]);
    let expected = Expected::new(&problem, &inputs).unwrap();
    let (any, lse) = (f32::NAN, [f32::NAN, 0.0, 0.0, f32::NAN, f32::NAN]);
    assert!(expected.judge(&rows([any, 1.0, 3.0, any, any]), Some(&lse)).passed());
    let wrong = expected.judge(&rows([any, 1.0, 1.0, any, any]), Some(&lse));
    assert!(!wrong.passed() && wrong.error_at == [2, 0, 0, 0], "{wrong}");
}

#[test]
fn maxima_and_sums_have_the_tolerance_of_the_lse() {
    let (q, kv) = (rows([0.0; 2]), rows([1.0; 200]));
    let inputs = Inputs::new(&q, &kv, &kv).kv_lens(&[100, 0]);
    let expected = Expected::new(&one_head(100).with_batch(2), &inputs).unwrap();
    let max_passes = |found: [f32; 2]| expected.judge_row_max(&found).passed();
    assert!(max_passes([1e-3, f32::NEG_INFINITY]));
    assert!(!max_passes([3e-3, f32::NEG_INFINITY]) && !max_passes([0.0, f32::MIN]));
    let sum_passes = |found: [f32; 2]| expected.judge_row_sum(&found).passed();
    assert!(sum_passes([100.1, 0.0]));
    assert!(!sum_passes([100.3, 0.0]) && !sum_passes([100.0, 1e-30]) && !sum_passes([-100.0, 0.0]));
}

#[test]
fn only_eight_bit_queries_widen_the_accuracy_rule() {
    const DIM: usize = 16;
    let ones = [narrow(DType::E4m3, 1.0) as u8; DIM];
    let e4m3 = Problem::new(DType::E4m3, 1, DIM, Cache::dense(1));
    let e4m3 = Expected::new(&e4m3, &Inputs::new(&[0u8; DIM], &ones, &ones)).unwrap();
    let cache = Problem::new(DType::Bf16, 1, DIM, Cache::dense(1)).with_cache_dtype(DType::E4m3);
    let cache = Expected::new(&cache, &Inputs::new(&[bf16::ZERO; DIM], &ones, &ones)).unwrap();
    let passes = |expected: &Expected, out, lse| {
        expected.judge(&[narrow(DType::Bf16, out); DIM], Some(&[lse])).passed()
    };
    assert!(passes(&e4m3, 1.07, 0.015) && !passes(&e4m3, 1.09, 0.0) && !passes(&e4m3, 1.0, 0.017));
    assert!(
        passes(&cache, 1.0, 0.001) && !passes(&cache, 1.02, 0.0) && !passes(&cache, 1.0, 0.003)
    );
}
