//! Scores that try prefill's softmax, which rescales only when a row's maximum has grown by much.

use anyhow::Result;
use fmha::{Chip, DType};
use proptest::prelude::*;
use proptest::sample::select;

use crate::case::{Blocks, Case, Rules, Scores, Sinks, Statistics, Values};
use crate::harness::{Harness, chip, with_skipping};
use crate::strategies::{extreme, masked, prefill_cases, sometimes_packed};

checks! { "prefill_numerics":
    a_softcap_is_right_on_both_sides_of_its_polynomial,
    every_tile_calls_for_a_rescaling,
    the_maximum_creeps_up,
    weights_add_up_to_one,
    plain_scores_of_any_size,
    extreme_scores_and_values,
    huge_scores_in_the_approximate_modes,
    a_device_scale_serves_the_whole_range,
    sinks_far_from_the_scores,
    many_tiny_f16_weights_add_up,
    long_sums_keep_their_bits,
}

const DTYPES: [DType; 2] = [DType::Bf16, DType::F16];

/// Scores that change by `step` from key to key: up, down, and differently in each row. A kernel
/// may take its tiles in either order.
fn verify_ramps(harness: &Harness, step: f32) -> Result<()> {
    for (dtype, dim) in DTYPES.into_iter().zip([128, 64]) {
        for (scores, values) in [
            (Scores::Ramp(step), Values::Index),
            (Scores::Ramp(-step), Values::Normal),
            (Scores::Fan(step), Values::Normal),
        ] {
            let case = Case::prefill(70, 1000).with_dim(dim);
            harness.verify_prefill(&Case { dtype, scores, values, scale: Some(1.0), ..case })?;
        }
    }
    Ok(())
}

/// Over the shortest tile, the weights grow by e^16.
fn every_tile_calls_for_a_rescaling(harness: &Harness) -> Result<()> {
    verify_ramps(harness, 0.25)
}

/// The growth passes any threshold only over several tiles, so weights far above 1 are summed.
fn the_maximum_creeps_up(harness: &Harness) -> Result<()> {
    [0.005, 0.025].into_iter().try_for_each(|step| verify_ramps(harness, step))
}

fn weights_add_up_to_one(harness: &Harness) -> Result<()> {
    for dtype in DTYPES {
        for scores in [Scores::Peaked, Scores::Fan(0.2)] {
            let (rules, values) = (Rules::causal(), Values::Ones);
            harness.verify_prefill(&Case {
                dtype,
                scores,
                rules,
                values,
                ..Case::prefill(200, 600)
            })?;
        }
    }
    Ok(())
}

/// Scores of either sign that take four values, the largest of them one of `scales`.
fn verify_levels(harness: &Harness, scales: &'static [f32], device_scale: bool) -> Result<()> {
    let scores = select(&[Scores::Levels, Scores::NegativeLevels][..]);
    let inputs = (prefill_cases(&[masked]), scores, select(scales));
    harness.verify_all_prefills(inputs.prop_map(|(case, scores, scale)| Case {
        scores,
        scale: Some(scale),
        device_scale,
        ..case
    }))
}

fn plain_scores_of_any_size(harness: &Harness) -> Result<()> {
    verify_levels(harness, &[1e3, 7e4, 777_777.0, 8e7, 3e9, 1e20, 9e29, 3e38], false)
}

fn extreme_scores_and_values(harness: &Harness) -> Result<()> {
    harness.verify_all_prefills(prefill_cases(&[sometimes_packed, masked, extreme]))
}

/// Each has a softmax step of its own. Equal scales keep tied scores tied.
fn huge_scores_in_the_approximate_modes(harness: &Harness) -> Result<()> {
    for scale in [7e4, 3e9, 1e20] {
        let case = Case {
            scores: Scores::Levels,
            scale: Some(scale),
            rules: Rules::causal(),
            ..Case::prefill(70, 300)
        };
        if let Some(skipping) = with_skipping(harness.device(), &case, 0.01) {
            harness.verify_prefill(&skipping)?;
        }
        harness.verify_prefill(&case.clone().in_e4m3().unscaled())?;
        if chip(harness.device()) == Chip::Sm90 {
            let case = case.with_sage(DType::Int8, Blocks::of([1, 512, 512]));
            harness.verify_prefill(&case)?;
        }
    }
    Ok(())
}

fn a_device_scale_serves_the_whole_range(harness: &Harness) -> Result<()> {
    verify_levels(harness, &[3e9, 1e30, -1e30, 3e38], true)
}

fn sinks_far_from_the_scores(harness: &Harness) -> Result<()> {
    for sink in [1e30, 200.0, -200.0, -1e30] {
        let sinks = Some(Sinks::Constant(sink));
        harness.verify_prefill(&Case { sinks, lengths: vec![300, 0], ..Case::prefill(70, 0) })?;
    }
    Ok(())
}

/// A weight of `exp(-12)` is subnormal in f16. With the peak on `V[0] = 0`, the output consists of
/// nothing else.
fn many_tiny_f16_weights_add_up(harness: &Harness) -> Result<()> {
    let keys = harness.sized(4000, 50_000);
    for (peak, values) in [(0, Values::Index), (keys - 1, Values::Ones)] {
        harness.verify_prefill(&Case {
            dtype: DType::F16,
            scale: Some(12.0),
            scores: Scores::OneAboveRest { key: peak },
            values,
            ..Case::prefill(65, keys).with_dim(8)
        })?;
    }
    Ok(())
}

fn long_sums_keep_their_bits(harness: &Harness) -> Result<()> {
    let case = Case::prefill(65, harness.sized(5000, 131_072)).with_dim(8);
    DTYPES.into_iter().try_for_each(|dtype| {
        let case = Case { dtype, scores: Scores::Equal, values: Values::Ones, ..case.clone() };
        harness.verify_prefill(&case)?.expect_all(1.0)
    })
}

/// Scores run from far below half the cap, through tiles that lie across it, to far above.
fn a_softcap_is_right_on_both_sides_of_its_polynomial(harness: &Harness) -> Result<()> {
    for (dim, cap) in [(128, 1.0), (128, 30.0), (256, 50.0), (96, 256.0)] {
        for scores in [Scores::Ramp(cap / 500.0), Scores::Ramp(-cap / 500.0), Scores::Peaked] {
            let (softcap, scale, wants) = (Some(cap), Some(1.0), Statistics::ALL);
            let case =
                Case { dtype: DType::F16, scores, softcap, scale, wants, ..Case::prefill(70, 600) };
            harness.verify_prefill(&case.with_dim(dim))?;
        }
    }
    Ok(())
}
