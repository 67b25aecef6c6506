//! Huge values, infinities and NaN, each with few queries and with many. A result is right, or it is NaN.

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, DType, Splits};

use crate::case::{
    Bias, BiasPattern, Blocks, Case, Mask, MaskPattern, Part, Rules, ScoreLayout, Scores, Values,
};
use crate::harness::{Harness, describe, with_skipping};
use crate::outputs::{Outputs, expect_same_bits};
use crate::run::Run;
use crate::sample::{Sample, narrow};

checks! { "extremes":
    one_key_with_a_huge_score,
    a_small_lead_beside_huge_scores,
    the_largest_f16_value_stays_finite,
    a_true_overflow_is_infinite,
    nan_in_a_visible_key_or_value_shows,
    a_bias_of_minus_infinity_hides_any_key,
    sage_ignores_keys_that_no_query_sees: Hopper,
}

/// The case on a kernel for few rows, on one for 64, and on prefill.
fn few_and_many(case: Case) -> [Case; 3] {
    [1, 16, 17].map(|q_len| Case { q_len, group: 4, splits: Splits::Fixed(1), ..case.clone() })
}

/// Runs a case whose data `prepare` has changed, and asks `expect` about the result.
fn run_changed(
    harness: &Harness,
    case: &Case,
    prepare: impl Fn(&mut Sample),
    expect: impl Fn(&Sample, &Outputs) -> Result<()>,
) -> Result<()> {
    let mut sample = Sample::new(case)?;
    prepare(&mut sample);
    expect(&sample, &Run::new(harness.device(), &sample)?.once()?).with_context(|| describe(case))
}

/// Scores from 8e7 to 2e11, whose product with log2(e) is rounded by more than a weight's range.
fn one_key_with_a_huge_score(harness: &Harness) -> Result<()> {
    for (dtype, size) in [(DType::F16, 2664.0), (DType::Bf16, 10752.0), (DType::Bf16, 133_120.0)] {
        let case = Case { dtype, values: Values::Ones, lengths: vec![1], ..Case::of_dim(128) };
        let skipping = with_skipping(harness.device(), &case, 0.5);
        for case in
            [case.clone(), case.with_dim(512)].into_iter().chain(skipping).flat_map(few_and_many)
        {
            let prepare = |sample: &mut Sample| {
                for part in [Part::Q, Part::K] {
                    sample.rewrite(&case, part, |_, _| size);
                }
            };
            run_changed(harness, &case, prepare, |_, outputs| outputs.expect_all(1.0))?;
        }
    }
    Ok(())
}

/// Every score is exact in f32, and the last is 6 more than the others. Only its value is not zero.
fn a_small_lead_beside_huge_scores(harness: &Harness) -> Result<()> {
    const KEYS: usize = 257;
    let case = Case { dtype: DType::F16, lengths: vec![KEYS], ..Case::of_dim(64) };
    for size in [40.0, 1552.0] {
        for case in few_and_many(case.clone()) {
            let prepare = |sample: &mut Sample| {
                let row = |second| move |column| [size, second].get(column).copied().unwrap_or(0.0);
                let is_last = |key| f32::from(key == KEYS - 1);
                sample.rewrite(&case, Part::Q, |_, column| row(8.0)(column));
                sample.rewrite(&case, Part::K, |at, column| row(6.0 * is_last(at[1]))(column));
                sample.rewrite(&case, Part::V, |at, _| is_last(at[1]));
            };
            run_changed(harness, &case, prepare, |sample, outputs| outputs.judge(sample))?;
        }
    }
    Ok(())
}

/// Rounding a weight up takes the output past V. In prefill that is the late one, and in decode the many.
fn the_largest_f16_value_stays_finite(harness: &Harness) -> Result<()> {
    let late_peak = |key| [0.0, -30.0, 3.5][usize::from(key > 0) + usize::from(key == 128)];
    let many_alike = |key| if key == 0 { 0.0 } else { -0.692 };
    type Score = fn(usize) -> f32;
    let patterns: [(Score, usize); 2] = [(late_peak, 129), (many_alike, 300)];
    for (score, keys) in patterns {
        let case =
            Case { dtype: DType::F16, scale: Some(1.0), lengths: vec![keys], ..Case::of_dim(64) };
        let split = Case { splits: Splits::Fixed(2), ..case.clone() };
        for case in few_and_many(case).into_iter().chain([split]) {
            let prepare = |sample: &mut Sample| {
                sample.rewrite(&case, Part::Q, |_, column| f32::from(column == 0));
                sample.rewrite(&case, Part::K, |at, _| score(at[1]));
                sample.rewrite(&case, Part::V, |_, _| -65504.0);
            };
            run_changed(harness, &case, prepare, |sample, outputs| outputs.judge(sample))?;
        }
    }
    Ok(())
}

/// The scale of an e4m3 cache can give values that f16 does not hold.
fn a_true_overflow_is_infinite(harness: &Harness) -> Result<()> {
    let case =
        Case { dtype: DType::F16, values: Values::Ones, ..Case::default() }.with_e4m3_cache();
    few_and_many(case).iter().try_for_each(|case| {
        let prepare = |sample: &mut Sample| {
            sample.scales[Part::V as usize] = Some(vec![1.0]);
            sample.rewrite(case, Part::V, |_, _| 1.0);
            sample.scales[Part::V as usize] = Some(vec![70_000.0]);
        };
        run_changed(harness, case, prepare, |_, outputs| outputs.expect_all(f32::INFINITY))
    })
}

/// The key is far from the peak, in a tile that Skip-Softmax would otherwise leave out.
fn nan_in_a_visible_key_or_value_shows(harness: &Harness) -> Result<()> {
    let peaked =
        Case { scores: Scores::OneAboveRest { key: 0 }, scale: Some(9.0), ..Case::default() };
    let skipping = with_skipping(harness.device(), &peaked, 100.0);
    let e4m3 = Case::default().with_e4m3_cache();
    let both = [Case::default(), e4m3.clone(), e4m3.with_dim(512), Case::default().in_e4m3()];
    let cases = both.into_iter().flat_map(|case| [(case.clone(), Part::K), (case, Part::V)]);
    for (case, part) in cases.chain(skipping.map(|case| (case, Part::K))) {
        for case in few_and_many(case) {
            let prepare = |sample: &mut Sample| {
                sample.change(&case, part, |at, column, old| {
                    if (at[1], column) == (199, 0) { f32::NAN } else { old }
                });
            };
            run_changed(harness, &case, prepare, |_, outputs| {
                let finite =
                    outputs.rows().find(|&row| !outputs.values(row).take(1).all(f32::is_nan));
                ensure!(finite.is_none(), "NaN in {part:?} left a row without it");
                Ok(())
            })?;
        }
    }
    Ok(())
}

/// One row of a table for all the queries and heads.
const ONE_ROW: ScoreLayout = ScoreLayout { broadcast: [true; 3], skew: None };

/// Makes every row of the bias and the mask show exactly the keys from `first` on.
fn show_from(sample: &mut Sample, case: &Case, first: usize) {
    let bias = |key| if key < first { f32::NEG_INFINITY } else { 0.0 };
    let row = case.max_kv_len().next_multiple_of(8);
    for (index, value) in sample.bias_32.iter_mut().flat_map(|it| it.elements_mut()).enumerate() {
        *value = bias(index % row);
    }
    for (index, bits) in sample.bias_16.iter_mut().flat_map(|it| it.elements_mut()).enumerate() {
        *bits = narrow(case.out_dtype(), bias(index % row));
    }
    for (index, word) in sample.mask.iter_mut().flat_map(|it| it.elements_mut()).enumerate() {
        let first_key = index * 32 % row;
        *word = (0..32).map(|bit| u32::from(first_key + bit >= first) << bit).sum();
    }
}

fn a_bias_of_minus_infinity_hides_any_key(harness: &Harness) -> Result<()> {
    for (kind, dim, junk) in [
        (BiasType::F32, 64, f32::NAN),
        (BiasType::Output, 128, f32::INFINITY),
        (BiasType::F32, 512, f32::NAN),
    ] {
        let bias = Some(Bias { layout: ONE_ROW, ..Bias::new(kind, BiasPattern::Normal) });
        for case in few_and_many(Case { bias, lengths: vec![2], ..Case::of_dim(dim) }) {
            let prepare = |sample: &mut Sample| {
                show_from(sample, &case, 1);
                sample.change(&case, Part::K, |at, _, old| if at[1] == 0 { junk } else { old });
                sample.rewrite(&case, Part::V, |at, _| at[1] as f32 + 2.0);
            };
            run_changed(harness, &case, prepare, |_, outputs| outputs.expect_all(3.0))?;
        }
    }
    Ok(())
}

/// Padding that shares blocks of scales with real keys changes no bit, whatever it holds.
fn sage_ignores_keys_that_no_query_sees(harness: &Harness) -> Result<()> {
    const PADDING: usize = 135;
    let mask = |layout| Some(Mask { layout, ..Mask::new(MaskPattern::OneIn(1)) });
    let bias = |kind, layout| Some(Bias { layout, ..Bias::new(kind, BiasPattern::Normal) });
    let plain = Case { group: 2, scores: Scores::Shifted(4.0), ..Case::prefill(40, 256) };
    for case in [
        Case { mask: mask(ONE_ROW), ..plain.clone() },
        Case { mask: mask(ScoreLayout::WHOLE), rules: Rules::causal(), ..plain.clone() },
        Case { bias: bias(BiasType::F32, ScoreLayout::WHOLE), ..plain.clone() },
        Case { bias: bias(BiasType::Output, ONE_ROW), q_len: 1, ..plain },
    ] {
        let case = case.with_sage(DType::Bf16, Blocks::default());
        let mut sample = Sample::new(&case)?;
        show_from(&mut sample, &case, PADDING);
        sample.quantise(&case)?;
        let clean = Run::verified(harness.device(), &sample).with_context(|| describe(&case))?;
        for junk in [1000.0, f32::NAN] {
            for part in [Part::K, Part::V] {
                sample.change(&case, part, |at, _, old| if at[1] < PADDING { junk } else { old });
            }
            let padded = Run::new(harness.device(), &sample)?.once()?;
            expect_same_bits(clean.rows(), padded.rows()).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}
