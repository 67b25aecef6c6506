//! Masks over the last keys, for trees of drafts, and ranges of tokens that see each other.

use anyhow::{Context, Result};
use fastrand::Rng;
use fmha::{Align, DType};
use proptest::prelude::*;
use proptest::sample::select;

use super::invalid::expect_refused;
use crate::case::{Case, Lists, Rules, Scores, Storage, Values};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{
    Cases, Layer, any_storage, masked, over_an_e4m3_cache, scored, some_of_them_long,
    sometimes_biased_or_masked, sometimes_packed, wide_cases,
};

checks! { "drafts":
    a_draft_sees_its_ancestors,
    tail_masks,
    an_image_sees_itself,
    ranges,
    both_when_wide_or_e4m3,
    a_graph_follows_the_mask_and_the_ranges: Capture,
    bad_combinations_are_refused_by_name,
}

const LAYERS: &[Layer] =
    &[sometimes_packed, any_storage, masked, scored, sometimes_biased_or_masked];

/// Each row gives the mean of the keys that it sees. The queries straddle tiles in the one sequence and are all of
/// the other.
fn counting(q_len: usize, group: usize) -> Case {
    Case {
        dtype: DType::F16,
        scores: Scores::Equal,
        values: Values::Index,
        storage: Storage::paged(16),
        rules: Rules::causal(),
        lengths: vec![255 + q_len / 2, q_len],
        q_len,
        group,
        ..Case::default()
    }
}

/// In a binary tree, which the mask holds with some keys to spare.
fn a_draft_sees_its_ancestors(harness: &Harness) -> Result<()> {
    let is_ancestor = |elder: usize, draft: usize| (0..8).any(|up| (draft + 1) >> up == elder + 1);
    for (drafts, group, spare) in [(3, 2, 0), (7, 8, 30), (63, 1, 1), (100, 2, 0)] {
        let case = counting(drafts, group);
        let keeps = |_, draft, bit: usize| {
            bit.checked_sub(spare).is_none_or(|elder| is_ancestor(elder, draft))
        };
        let sample = Sample::new(&case)?.with_tail_mask(&case, drafts + spare, keeps)?;
        let outputs = Run::verified(harness.device(), &sample)?;
        for row in outputs.rows() {
            let cached = case.lengths[row.at[0]] - drafts;
            let seen = (0..cached + drafts)
                .filter(|&key| key < cached || is_ancestor(key - cached, row.at[1]));
            outputs.expect_mean(row, seen).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

fn with_random_tail(sample: Sample, case: &Case, keys: usize) -> Result<Sample> {
    let mut rng = Rng::with_seed(case.seed);
    sample.with_tail_mask(case, keys, |_, _, _| rng.bool())
}

fn tail_masks(harness: &Harness) -> Result<()> {
    let keys = prop_oneof![1..40usize, select(&[32, 64, 65, 300][..])];
    harness.for_all((some_of_them_long(LAYERS), keys), |(case, keys)| {
        let sample = with_random_tail(Sample::new(case)?, case, *keys)?;
        Run::verified(harness.device_for(case.seed), &sample).map(drop)
    })
}

fn an_image_sees_itself(harness: &Harness) -> Result<()> {
    for (q_len, group) in [(6, 2), (12, 4), (300, 1)] {
        let case = counting(q_len, group);
        // One starts among the cached keys, one is padding, and one ends past the sequence.
        let images = |length: usize| {
            let back = |part: usize| (length - q_len * part / 6) as i32;
            [[back(6) - 3, back(3)], [0, 0], [back(2), length as i32 + 50]]
        };
        let ranges = case.lengths.iter().flat_map(|&length| images(length)).flatten().collect();
        let outputs = Run::verified(harness.device(), &Sample::new(&case)?.with_ranges(ranges))?;
        for row in outputs.rows() {
            let length = case.lengths[row.at[0]];
            let position = (length - q_len + row.at[1]) as i32;
            let own =
                images(length).into_iter().find(|&[start, end]| (start..end).contains(&position));
            let end = own.map_or(position + 1, |[_, end]| end) as usize;
            outputs.expect_mean(row, 0..end.min(length)).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

fn bottom_right(cases: Cases) -> Cases {
    cases
        .prop_map(|case| Case { rules: Rules { align: Align::BottomRight, ..case.rules }, ..case })
        .boxed()
}

/// They overlap, are out of order, and may be empty or outside the sequence.
fn with_random_ranges(case: &Case, count: usize) -> Result<Sample> {
    let mut rng = Rng::with_seed(case.seed);
    let mut edge = |length: usize| match rng.u8(..12) {
        0 => i32::MIN,
        1 => i32::MAX,
        _ => length as i32 - rng.i32(-2..case.q_len as i32 + 5),
    };
    let edges =
        case.lengths.iter().flat_map(|&length| vec![length; 2 * count]).map(&mut edge).collect();
    Ok(Sample::with_every_key(case)?.with_ranges(edges))
}

fn ranges(harness: &Harness) -> Result<()> {
    let count = prop_oneof![4 => 1..5usize, 1 => 30..70usize];
    harness.for_all((bottom_right(some_of_them_long(LAYERS)), count), |(case, count)| {
        Run::verified(harness.device_for(case.seed), &with_random_ranges(case, *count)?).map(drop)
    })
}

fn both_when_wide_or_e4m3(harness: &Harness) -> Result<()> {
    let cases =
        prop_oneof![wide_cases(LAYERS), over_an_e4m3_cache(some_of_them_long(LAYERS))].boxed();
    let verify = |case: &Case| {
        let sample = with_random_tail(with_random_ranges(case, 3)?, case, 37)?;
        Run::verified(harness.device_for(case.seed), &sample).map(drop)
    };
    verify(&Case { q_len: 5, ..Case::mla(16) })?;
    harness.for_heavy(bottom_right(cases), verify)
}

fn a_graph_follows_the_mask_and_the_ranges(harness: &Harness) -> Result<()> {
    for case in [counting(5, 4), counting(70, 1)] {
        let sample = |seed| {
            let case = Case { seed, scores: Scores::Normal, ..case.clone() };
            with_random_tail(with_random_ranges(&case, 2)?, &case, 9)
        };
        let mut run = Run::new(harness.device(), &sample(0)?)?;
        let graph = run.capture()?;
        for seed in 1..3 {
            let sample = sample(seed)?;
            run.buffers.refill(&sample)?;
            run.replay(&graph)?.judge(&sample)?;
        }
    }
    Ok(())
}

fn bad_combinations_are_refused_by_name(harness: &Harness) -> Result<()> {
    let (device, plain) = (harness.device(), counting(2, 1));
    let listed = Case { lists: Some(Lists::of(&[0])), ..plain.clone() }.problem();
    expect_refused(device.plan(&listed.clone().with_tail_mask(2)), "tail_mask")?;
    expect_refused(device.plan(&listed.with_ranges(2)), "ranges")?;
    expect_refused(
        device.plan(&plain.problem().with_align(Align::TopLeft).with_ranges(1)),
        "align",
    )?;
    let sample = Sample::new(&plain)?;
    for (problem, argument) in [
        (plain.problem().with_tail_mask(2), "tail_mask"),
        (plain.problem().with_ranges(1), "ranges"),
    ] {
        expect_refused(
            Run::new(device, &Sample { problem, ..sample.clone() })?.launch(),
            argument,
        )?;
    }
    Ok(())
}
