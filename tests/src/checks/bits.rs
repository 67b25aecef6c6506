//! When results must agree in every bit.

use anyhow::{Context, Result};
use fmha::{Chip, DType, Device, Splits};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::Union;

use super::mixed::step;
use crate::case::{Blocks, Case, Lists, Pages, Pool, Rules, Scores, Storage};
use crate::harness::{Harness, chip, describe, is_portable, with_skipping};
use crate::outputs::{Outputs, expect_same_bits};
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{
    EVERY_LAYER, EVERY_PREFILL_LAYER, Layer, any_statistics, any_storage, cases, length, masked,
    over_an_e4m3_cache, prefill_cases, sage_over_int8, sage_quantising, scored, skipping,
    sometimes_biased_or_masked, wide_or_sparse_cases, with_e4m3_queries,
};

checks! { "bits":
    same_call_gives_same_bits,
    same_prefill_gives_same_bits,
    same_wide_or_sparse_call_gives_same_bits,
    a_thousand_reruns_agree: Gpu,
    wide_and_sparse_reruns_agree: Gpu,
    reruns_of_a_mixed_step_agree: Gpu,
    batch_invariant_in_any_company,
    batch_invariant_packed_or_not,
    batch_invariant_when_wide_or_sparse,
    batch_invariant_beside_63_decodes,
    a_prompt_is_batch_invariant_beside_63_decodes,
    each_mode_gives_same_bits,
    each_mode_is_batch_invariant,
    reruns_in_each_mode_agree: Gpu,
    raw_and_safe_levels_agree,
}

/// Those under which a sequence's data does not depend on its company.
const INVARIANT_LAYERS: &[Layer] =
    &[any_storage, masked, scored, sometimes_biased_or_masked, any_statistics];

fn run_once(device: &Device, case: &Case) -> Result<Outputs> {
    Run::new(device, &Sample::new(case)?)?.once()
}

/// The second run finds the first one's leavings in the workspace and, on the emulator, has its
/// threads in another order.
fn expect_same_bits_twice(harness: &Harness, case: &Case) -> Result<()> {
    let device = harness.device_for(case.seed);
    let mut run = Run::new(device, &Sample::new(case)?)?;
    let first = run.once()?;
    harness.device_ordered_by(case.seed, !case.seed);
    expect_same_bits(first.rows(), run.once()?.rows())
}

fn same_call_gives_same_bits(harness: &Harness) -> Result<()> {
    harness.for_all(cases(EVERY_LAYER), |case| expect_same_bits_twice(harness, case))
}

fn same_prefill_gives_same_bits(harness: &Harness) -> Result<()> {
    let cases = prefill_cases(EVERY_PREFILL_LAYER);
    harness.for_some(cases, |case| expect_same_bits_twice(harness, case))
}

fn same_wide_or_sparse_call_gives_same_bits(harness: &Harness) -> Result<()> {
    harness
        .for_heavy(wide_or_sparse_cases(EVERY_LAYER), |case| expect_same_bits_twice(harness, case))
}

fn expect_reruns_agree(harness: &Harness, case: &Case, reruns: usize) -> Result<()> {
    let sample = Sample::new(case)?;
    let mut run = Run::new(harness.device(), &sample)?;
    let first = run.once()?;
    first.judge(&sample)?;
    (1..=reruns).try_for_each(|rerun| {
        expect_same_bits(first.rows(), run.once()?.rows()).with_context(|| format!("rerun {rerun}"))
    })
}

/// Shared pages would give a sequence the keys of its company.
fn with_own_pages(case: Case) -> Case {
    match case.storage {
        Storage::Paged(pages) => {
            Case { storage: Storage::Paged(Pages { shared: 0, ..pages }), ..case }
        }
        _ => case,
    }
}

/// Many blocks share each long sequence, and race to merge it.
fn a_thousand_reruns_agree(harness: &Harness) -> Result<()> {
    let case = Case {
        q_len: 2,
        kv_heads: 2,
        storage: Storage::paged(16),
        rules: Rules::causal(),
        lengths: vec![20_000, 1, 7001, 0, 300, 12_345],
        ..Case::of_dim(128)
    };
    expect_reruns_agree(harness, &case, 1000)
}

fn wide_and_sparse_reruns_agree(harness: &Harness) -> Result<()> {
    let narrow = Case::sparse_mla(16, 2048).with_dim(128);
    for case in [Case::mla(16), Case::sparse_mla(67, 2048), Case::deepseek_v4(64, 4, None), narrow]
    {
        let case = Case { q_len: 2, lengths: vec![9000, 1, 3001, 0, 300], ..case };
        expect_reruns_agree(harness, &case, 200).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// There are more pieces than blocks, which race for them.
fn reruns_of_a_mixed_step_agree(harness: &Harness) -> Result<()> {
    let case = step(&[(1, 3000), (500, 500), (1, 70), (130, 400), (0, 9), (3, 1000)]);
    expect_reruns_agree(harness, &Case { kv_heads: 8, ..case }, 100)
}

/// The company, the place in the batch, the plan's bound, the page ids and, on the emulator, the
/// SM count all change.
fn batch_invariant_in_any_company(harness: &Harness) -> Result<()> {
    let company = (vec(length().prop_map(|keys| keys % 700), 1..4), 0..4usize, 0..6000usize);
    let inputs = (cases(&[any_storage, masked, scored]), company, any::<u64>().no_shrink());
    harness.for_all(inputs, |(case, (others, place, min_capacity), other_seed)| {
        let (length, splits) = (case.lengths[0], Splits::BatchInvariant);
        let alone = Case { splits, min_capacity: 0, lengths: vec![length], ..case.clone() };
        let alone = with_own_pages(alone);

        let mut lengths: Vec<_> = others.iter().copied().filter(|&other| other != length).collect();
        let place = lengths.len().min(*place);
        lengths.insert(place, length);
        let together = Case { min_capacity: *min_capacity, lengths, ..alone.clone() };

        let alone = run_once(harness.device_for(case.seed), &alone)?;
        let together = run_once(harness.device_for(*other_seed), &together)?;
        expect_same_bits(alone.rows(), together.sequence(place))
    })
}

fn batch_invariant_packed_or_not(harness: &Harness) -> Result<()> {
    let cases = prop_oneof![cases(INVARIANT_LAYERS), prefill_cases(INVARIANT_LAYERS)];
    harness.for_some((cases, company()), |(case, company)| {
        expect_invariant_when_packed(harness, case, *company)
    })
}

fn batch_invariant_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    harness.for_heavy((wide_or_sparse_cases(INVARIANT_LAYERS), company()), |(case, company)| {
        let (queries, keys) = company.after;
        let after = (queries % harness.sized(4, usize::MAX), keys);
        expect_invariant_when_packed(harness, case, Company { after, ..*company })
    })
}

/// The queries and keys of two other sequences, and a seed that picks another device.
#[derive(Clone, Copy, Debug)]
struct Company {
    before: (usize, usize),
    after: (usize, usize),
    seed: u64,
}

fn company() -> impl Strategy<Value = Company> {
    ((0..3usize, 0..200usize), (0..70usize, 0..70usize), any::<u64>().no_shrink())
        .prop_map(|(before, after, seed)| Company { before, after, seed })
}

/// A sequence of few or many queries is run as a dense tensor, and then packed between others,
/// which raise the bound on queries and so may add a kernel to the plan.
fn expect_invariant_when_packed(harness: &Harness, case: &Case, company: Company) -> Result<()> {
    let (length, splits) = (case.lengths[0], Splits::BatchInvariant);
    let alone = with_own_pages(Case { splits, kv_heads: 1, lengths: vec![length], ..case.clone() });

    // An earlier sequence of the same length would take this one's data.
    let (queries, keys) = company.before;
    let before = (queries, keys + usize::from(keys == length));
    let together = alone.clone().with_packed(&[before, (alone.q_len, length), company.after]);

    let alone = run_once(harness.device_for(case.seed), &alone)?;
    let together = run_once(harness.device_for(company.seed), &together)?;
    expect_same_bits(alone.rows(), together.sequence(1))
}

/// Alone, a long sequence is worth spreading over every SM. In a full batch it is not.
fn batch_invariant_beside_63_decodes(harness: &Harness) -> Result<()> {
    for length in [2048, harness.sized(9000, 40_000)] {
        let (splits, storage) = (Splits::BatchInvariant, Storage::paged(16));
        let alone = Case { splits, storage, lengths: vec![length], ..Case::of_dim(32) };
        let mut lengths: Vec<_> = (1..=63).map(|index| index * harness.sized(5, 31)).collect();
        lengths.insert(40, length);
        let together = harness.verify(&Case { lengths, ..alone.clone() })?;
        expect_same_bits(harness.verify(&alone)?.rows(), together.sequence(40))?;
    }
    Ok(())
}

fn a_prompt_is_batch_invariant_beside_63_decodes(harness: &Harness) -> Result<()> {
    let tokens = harness.sized(400, 2048);
    let mut sequences: Vec<_> = (1..=63).map(|index| (1, index * harness.sized(5, 31))).collect();
    sequences.insert(40, (tokens, tokens));
    let together =
        Case { group: 2, splits: Splits::BatchInvariant, ..step(&sequences).with_dim(32) };
    let alone = Case { packing: None, lengths: vec![tokens], ..together.clone() };

    let together = harness.verify_prefill(&together)?;
    expect_same_bits(run_once(harness.device(), &alone)?.rows(), together.sequence(40))
}

/// Few or many queries under the given layers, in any mode that the device has.
fn in_any_mode(harness: &Harness, layers: &[Layer]) -> impl Strategy<Value = Case> {
    let cases = prop_oneof![cases(layers), prefill_cases(layers)].boxed();
    let mut modes: Vec<Layer> = vec![over_an_e4m3_cache, with_e4m3_queries];
    if !is_portable(harness.widest_device()) {
        modes.push(skipping);
    }
    if chip(harness.widest_device()) == Chip::Sm90 {
        modes.extend([sage_over_int8 as Layer, sage_quantising]);
    }
    Union::new(modes.into_iter().map(|mode| mode(cases.clone())))
}

fn each_mode_gives_same_bits(harness: &Harness) -> Result<()> {
    let cases = in_any_mode(harness, EVERY_LAYER);
    harness.for_heavy(cases, |case| expect_same_bits_twice(harness, case))
}

fn each_mode_is_batch_invariant(harness: &Harness) -> Result<()> {
    harness.for_heavy((in_any_mode(harness, INVARIANT_LAYERS), company()), |(case, company)| {
        expect_invariant_when_packed(harness, case, *company)
    })
}

/// Enough work for every SM, so that loaders that widen or transpose race with their consumers.
fn reruns_in_each_mode_agree(harness: &Harness) -> Result<()> {
    let mixed = step(&[(1, 3000), (400, 400), (1, 70), (70, 700), (3, 1000)]);
    for dim in [128, 256] {
        let case = Case { kv_heads: 8, group: 2, ..mixed.clone() }.with_dim(dim);
        let falling = Case { scores: Scores::Falling, ..case.clone() };
        let mut cases = vec![case.clone().with_e4m3_cache(), case.clone().in_e4m3()];
        cases.extend(with_skipping(harness.widest_device(), &falling, 0.01));
        if chip(harness.widest_device()) == Chip::Sm90 {
            cases.push(case.with_sage(DType::Bf16, Blocks::default()));
        }
        for case in cases {
            expect_reruns_agree(harness, &case, 50).with_context(|| describe(&case))?;
        }
    }
    for case in [Case::mla(16), Case::of_dim(512), Case::of_dim(64)] {
        let case = Case { lengths: vec![3000; 24], ..case }.with_e4m3_cache();
        expect_reruns_agree(harness, &case, 50).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn raw_and_safe_levels_agree(harness: &Harness) -> Result<()> {
    let cases = Storage::EACH.map(|storage| Case { storage, ..Case::default() });
    let pool = Pool { page_size: Some(16), lists: Some(Lists::of(&[2, 7])), ..Pool::new(4) };
    let sparse = Case { pool: Some(pool), ..Case::sparse_mla(4, 9) };
    for case in cases.into_iter().chain([sparse, Case::default().in_e4m3()]) {
        let case = Case { lengths: vec![500, 33], ..case };
        let mut run = Run::new(harness.device(), &Sample::new(&case)?)?;
        let safe = run.once()?;
        // SAFETY: these are the stream and the buffers that `Plan::run` has just accepted.
        unsafe { run.plan.run_raw(run.stream.as_raw(), &run.pointers()) }?;
        expect_same_bits(safe.rows(), run.finish()?.rows())?;
    }
    Ok(())
}
