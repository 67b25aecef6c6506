//! SageAttention, over int8 input and quantising by itself.

use anyhow::Result;
use fmha::{Chip, DType, HeadValues, Splits};

use super::{
    expect_each_key_and_column_in_place, expect_graph_follows, expect_rows_of_v, in_each_cache,
    under_each_rule, with_each_option,
};
use crate::case::{Blocks, Case, Part, Rules, Scores, Sinks, Statistics, Values};
use crate::checks::invalid::expect_refused;
use crate::checks::mixed::step;
use crate::harness::{Harness, chip};
use crate::outputs::Row;
use crate::run::Run;
use crate::sample::Sample;

checks! { "sage":
    only_hopper_has_it,
    one_tile: Hopper,
    each_key_and_column_reaches_its_place: Hopper,
    each_block_size: Hopper,
    each_width: Hopper,
    each_cache_rule_and_option: Hopper,
    few_queries_and_mixed_steps: Hopper,
    the_mean_of_the_keys_is_restored: Hopper,
    blocks_of_unlike_size: Hopper,
    zeros_and_empty_sequences: Hopper,
    a_cache_with_no_room: Hopper,
    long_sums_and_small_weights: Hopper,
    a_graph_follows_changed_data: Capture + Hopper,
}

/// Over int8 with score offsets, and quantising bf16.
fn both_ways(case: Case) -> [Case; 2] {
    let blocks = case.sage.unwrap_or_default();
    let given = case.clone().with_sage(DType::Int8, Blocks { has_offsets: true, ..blocks });
    [given, case.with_sage(DType::Bf16, blocks)]
}

fn verify_each(harness: &Harness, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    let mut cases = cases.into_iter().flat_map(both_ways);
    cases.try_for_each(|case| harness.verify_prefill(&case).map(drop))
}

/// Two heads on each of two KV heads, so that a scale of the wrong head shows.
fn prompt() -> Case {
    Case { kv_heads: 2, group: 2, ..Case::prefill(40, 150) }
}

fn only_hopper_has_it(harness: &Harness) -> Result<()> {
    let device = harness.device();
    both_ways(prompt()).iter().try_for_each(|case| match chip(device) {
        Chip::Sm90 => Ok(device.supports(&case.problem())?),
        _ => expect_refused(device.plan(&case.problem()), "sage"),
    })
}

/// When this fails, look no further.
fn one_tile(harness: &Harness) -> Result<()> {
    let case = Case::prefill(128, 128).with_dim(128);
    harness.verify(&case.clone().with_sage(DType::Int8, Blocks::default()))?;
    verify_each(harness, [case])
}

fn each_key_and_column_reaches_its_place(harness: &Harness) -> Result<()> {
    [128, 256].into_iter().try_for_each(|dim| {
        let case = Case::prefill(0, 0).with_dim(dim).with_sage(DType::Int8, Blocks::default());
        expect_each_key_and_column_in_place(harness, &case)
    })
}

/// The plan's bound, and not a sequence's length, sets the stride of the scales.
fn each_block_size(harness: &Harness) -> Result<()> {
    let sizes = [[1, 16, 128], [4, 32, 256], [64, 128, 128], [128, 256, 512], [1 << 16; 3]];
    let case = Case { min_capacity: 700, lengths: vec![530, 17], ..Case::prefill(70, 0) };
    verify_each(harness, sizes.map(|sizes| Case { sage: Some(Blocks::of(sizes)), ..case.clone() }))
}

fn each_width(harness: &Harness) -> Result<()> {
    let dims = [(16, 16), (80, 48), (192, 128), (64, 208)];
    let case = Case::prefill(65, 140);
    verify_each(
        harness,
        dims.map(|(head_dim, value_dim)| Case { head_dim, value_dim, ..case.clone() }),
    )
}

/// Hidden keys are NaN, so the quantiser must keep them from K's mean and from each block's step.
fn each_cache_rule_and_option(harness: &Harness) -> Result<()> {
    verify_each(harness, in_each_cache(prompt()))?;
    verify_each(harness, under_each_rule(prompt()))?;
    verify_each(harness, with_each_option(prompt()))
}

fn few_queries_and_mixed_steps(harness: &Harness) -> Result<()> {
    let mixed = step(&[(1, 200), (40, 100), (0, 9), (3, 70), (5, 0)]);
    let in_fours = Case { sage: Some(Blocks::of([4, 16, 128])), ..mixed.clone() };
    let invariant = Case { splits: Splits::BatchInvariant, ..mixed };
    verify_each(harness, [Case::default(), in_fours, invariant])
}

/// A softmax ignores a term that all of a row's scores share. The softcap, the sink and the LSE do
/// not, and steps sized for keys with their mean left in would be too coarse for the bound.
fn the_mean_of_the_keys_is_restored(harness: &Harness) -> Result<()> {
    let case = Case { scores: Scores::Shifted(40.0), wants: Statistics::ALL, ..prompt() };
    let cases = [
        Case { softcap: Some(30.0), ..case.clone() },
        Case { sinks: Some(Sinks::Random(HeadValues::PerHead)), ..case.clone() },
        Case { rules: Rules { left: Some(50), ..Rules::causal() }, ..case.clone() },
        Case { scale: Some(-0.1), ..case },
    ];
    for (case, dtype) in cases.into_iter().zip([DType::Bf16, DType::F16].repeat(2)) {
        harness.verify(&case.with_sage(dtype, Blocks::default()))?;
    }
    Ok(())
}

/// Each query sees only its own key, in blocks of V whose sizes are far apart. Each output must be
/// within half a step of e4m3, which one scale for them all could not manage.
fn blocks_of_unlike_size(harness: &Harness) -> Result<()> {
    /// Half of e4m3's step, and the rounding of the output.
    const SHARE: f32 = 1.0 / 16.0 + 1.0 / 128.0;
    let rules = Rules { left: Some(0), ..Rules::causal() };
    let case = &Case { rules, ..Case::prefill(384, 384) }.with_sage(DType::Bf16, Blocks::default());
    let mut sample = Sample::new(case)?;
    sample.rewrite(case, Part::V, |[_, key, _], column| {
        [1e-6, 1e6, 1.0][key / 128] * (1 + (key + column) % 29) as f32
    });
    let outputs = Run::new(harness.device(), &sample)?.once()?;
    expect_rows_of_v((case, &sample, &outputs), |query| query, SHARE)
}

/// A block of zeros has no step. Equal keys are zeros once their mean is gone.
fn zeros_and_empty_sequences(harness: &Harness) -> Result<()> {
    let case = Case { scores: Scores::Equal, lengths: vec![140, 0, 1], ..Case::prefill(20, 0) };
    verify_each(harness, [case.clone()])?;

    let case = &case.with_sage(DType::F16, Blocks::default());
    let mut sample = Sample::new(case)?;
    sample.rewrite(case, Part::K, |_, _| 3.0);
    sample.rewrite(case, Part::V, |_, _| 0.0);
    let outputs = Run::new(harness.device(), &sample)?.once()?;
    let zeros_of = |row: Row<'_>| std::iter::repeat_n(0, case.lengths[row.at[0]]);
    outputs.rows().try_for_each(|row| outputs.expect_mean(row, zeros_of(row)))
}

/// K and V then have no scales either.
fn a_cache_with_no_room(harness: &Harness) -> Result<()> {
    verify_each(harness, [Case::prefill(20, 0)])
}

/// The weights and V are e4m3 here too.
fn long_sums_and_small_weights(harness: &Harness) -> Result<()> {
    let ones = |keys| Case { values: Values::Ones, ..Case::prefill(20, keys).with_dim(16) };
    let long = Case { scores: Scores::Equal, ..ones(harness.sized(2048, 131_072)) };
    let peaked = Case { scores: Scores::OneAboveRest { key: 0 }, scale: Some(8.0), ..ones(4097) };
    harness.verify_each([long, peaked].map(|case| case.with_sage(DType::Bf16, Blocks::default())))
}

fn a_graph_follows_changed_data(harness: &Harness) -> Result<()> {
    both_ways(prompt()).iter().try_for_each(|case| expect_graph_follows(harness, case))
}
