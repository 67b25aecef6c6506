//! When results must agree in every bit.

use anyhow::{Context, Result};
use fmha::{Device, Splits};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::case::{Case, Pages, Rules, Storage};
use crate::harness::Harness;
use crate::outputs::{Outputs, expect_same_bits};
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{EVERY_LAYER, any_storage, cases, length, masked, scored};

checks! { "bits":
    same_call_gives_same_bits,
    a_thousand_reruns_agree: Gpu,
    batch_invariant_in_any_company,
    batch_invariant_beside_63_decodes,
    raw_and_safe_levels_agree,
}

fn run_once(device: &Device, case: &Case) -> Result<Outputs> {
    Run::new(device, &Sample::new(case)?)?.once()
}

/// The second run finds the first one's leavings in the workspace and, on the emulator, has its
/// threads in another order.
fn same_call_gives_same_bits(harness: &Harness) -> Result<()> {
    harness.for_all(cases(EVERY_LAYER), |case| {
        let device = harness.device_for(case.seed);
        let mut run = Run::new(device, &Sample::new(case)?)?;
        let first = run.once()?;
        fmha::internal::set_emulator_seed(device, !case.seed);
        expect_same_bits(first.rows(), run.once()?.rows())
    })
}

/// Many blocks share each long sequence, and race to merge it.
fn a_thousand_reruns_agree(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&Case {
        q_len: 2,
        kv_heads: 2,
        storage: Storage::paged(16),
        rules: Rules::causal(),
        lengths: vec![20_000, 1, 7001, 0, 300, 12_345],
        ..Case::of_dim(128)
    })?;
    let mut run = Run::new(harness.device(), &sample)?;
    let first = run.once()?;
    first.judge(&sample)?;
    (1..=1000).try_for_each(|rerun| {
        expect_same_bits(first.rows(), run.once()?.rows()).with_context(|| format!("rerun {rerun}"))
    })
}

/// The company, the place in the batch, the plan's bound, the page ids and, on the emulator, the
/// SM count all change.
fn batch_invariant_in_any_company(harness: &Harness) -> Result<()> {
    let company = (vec(length().prop_map(|keys| keys % 700), 1..4), 0..4usize, 0..6000usize);
    let inputs = (cases(&[any_storage, masked, scored]), company, any::<u64>().no_shrink());
    harness.for_all(inputs, |(case, (others, place, min_capacity), other_seed)| {
        let storage = match case.storage {
            Storage::Paged(pages) => Storage::Paged(Pages { shared: 0, ..pages }),
            dense => dense,
        };
        let (length, splits) = (case.lengths[0], Splits::BatchInvariant);
        let alone =
            Case { storage, splits, min_capacity: 0, lengths: vec![length], ..case.clone() };

        let mut lengths: Vec<_> = others.iter().copied().filter(|&other| other != length).collect();
        let place = lengths.len().min(*place);
        lengths.insert(place, length);
        let together = Case { min_capacity: *min_capacity, lengths, ..alone.clone() };

        let alone = run_once(harness.device_for(case.seed), &alone)?;
        let together = run_once(harness.device_for(*other_seed), &together)?;
        expect_same_bits(alone.rows(), together.sequence(place))
    })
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

fn raw_and_safe_levels_agree(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        let case = Case { storage, lengths: vec![500, 33], ..Case::default() };
        let mut run = Run::new(harness.device(), &Sample::new(&case)?)?;
        let safe = run.once()?;
        // SAFETY: these are the stream and the buffers that `Plan::run` has just accepted.
        unsafe { run.plan.run_raw(run.stream.as_raw(), &run.pointers()) }?;
        expect_same_bits(safe.rows(), run.finish()?.rows())?;
    }
    Ok(())
}
