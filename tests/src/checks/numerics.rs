//! Scores and weights at the ends of their ranges.

use anyhow::Result;
use fmha::{DType, Splits};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Case, Scores, Sinks, Values};
use crate::harness::Harness;
use crate::strategies::{cases, extreme, masked, split, wide_cases};

checks! { "numerics":
    huge_and_very_negative_scores,
    extreme_scores_and_values,
    scores_at_the_edge_of_f32,
    huge_scores_under_a_softcap,
    sinks_far_from_the_scores,
    small_weights_do_not_vanish,
    many_tiny_f16_weights_add_up,
    tiny_terms_survive_a_large_sum: Gpu,
    long_sums_keep_their_bits,
}

/// Each type, whole and split.
fn variants(case: &Case) -> impl Iterator<Item = Case> {
    [DType::Bf16, DType::F16].into_iter().flat_map(move |dtype| {
        [Splits::Fixed(1), Splits::Fixed(3), Splits::Balanced].map(|splits| Case {
            dtype,
            splits,
            ..case.clone()
        })
    })
}

/// Those with few rows and with more, and then with the queries of a prompt.
fn verify_variants(harness: &Harness, case: &Case) -> Result<()> {
    let prompts = variants(case).filter(|case| case.splits == Splits::Fixed(1));
    harness.verify_each(variants(case).flat_map(Case::narrow_and_wide))?;
    harness.verify_each(prompts.map(|case| Case { q_len: 17, ..case }))
}

/// These catch a finite stand-in for minus infinity, and a maximum that is rounded differently
/// from the scores that it is taken from.
fn huge_and_very_negative_scores(harness: &Harness) -> Result<()> {
    let scores = select(&[Scores::Levels, Scores::NegativeLevels][..]);
    let scale = select(&[1e3, 7e4, 3e9, 1e20, 1e30, -1e30][..]);
    let inputs = (cases(&[masked, split]), scores, scale);
    harness.verify_all(inputs.prop_map(|(case, scores, scale)| Case {
        scores,
        scale: Some(scale),
        ..case
    }))
}

fn extreme_scores_and_values(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[masked, split, extreme]))?;
    harness.verify_all_heavy(wide_cases(&[masked, split, extreme]))
}

/// Such a score overflows if it is multiplied by log2(e) before the maximum is taken off.
fn scores_at_the_edge_of_f32(harness: &Harness) -> Result<()> {
    for scores in [Scores::Levels, Scores::NegativeLevels] {
        let case = Case { scores, scale: Some(3e38), lengths: vec![400, 1, 2], ..Case::default() };
        verify_variants(harness, &case)?;
    }
    Ok(())
}

fn huge_scores_under_a_softcap(harness: &Harness) -> Result<()> {
    for scores in [Scores::Normal, Scores::NegativeLevels] {
        let case = Case { scores, scale: Some(1e30), softcap: Some(30.0), ..Case::default() };
        verify_variants(harness, &case)?;
    }
    Ok(())
}

fn sinks_far_from_the_scores(harness: &Harness) -> Result<()> {
    for sink in [1e30, 200.0, -200.0, -1e30] {
        let sinks = Some(Sinks::Constant(sink));
        verify_variants(harness, &Case { sinks, lengths: vec![400, 0], ..Case::default() })?;
    }
    Ok(())
}

/// One key whose score is `gap` above all the others.
fn one_peak(peak: usize, gap: f32, keys: usize, values: Values) -> Case {
    Case {
        dtype: DType::F16,
        group: 1,
        scale: Some(gap),
        scores: Scores::OneAboveRest { key: peak },
        values,
        splits: Splits::Fixed(1),
        lengths: vec![keys],
        ..Case::of_dim(8)
    }
}

fn small_weights_do_not_vanish(harness: &Harness) -> Result<()> {
    harness.verify(&one_peak(0, 8.0, 4097, Values::Ones))?.expect_all(1.0)
}

/// A weight of `exp(-15)` is subnormal in f16, and `exp(-18)` rounds to zero. With the peak on
/// `V[0] = 0`, the output consists of nothing else.
fn many_tiny_f16_weights_add_up(harness: &Harness) -> Result<()> {
    let keys = harness.sized(20_000, 500_000);
    for gap in [12.0, 15.0, 18.0] {
        harness.verify(&one_peak(0, gap, keys, Values::Index))?;
        harness.verify(&one_peak(keys - 1, gap, keys, Values::Ones))?;
    }
    Ok(())
}

/// Each product is near the last bit of the sum that it joins. PTX leaves that rounding to the
/// hardware, and the emulator does not copy it.
fn tiny_terms_survive_a_large_sum(harness: &Harness) -> Result<()> {
    for (gap, keys) in [(15.0, 20_000), (18.0, 500_000)] {
        for splits in [Splits::Balanced, Splits::Fixed(1)] {
            harness.verify(&Case { splits, ..one_peak(0, gap, keys, Values::Ones) })?;
        }
    }
    Ok(())
}

fn long_sums_keep_their_bits(harness: &Harness) -> Result<()> {
    for dtype in [DType::Bf16, DType::F16] {
        let case = Case {
            dtype,
            group: 1,
            scores: Scores::Equal,
            values: Values::Ones,
            splits: Splits::Fixed(1),
            lengths: vec![131_072],
            ..Case::of_dim(8)
        };
        harness.verify(&case)?.expect_all(1.0)?;
    }
    Ok(())
}
