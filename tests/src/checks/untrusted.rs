//! Bad lengths and page ids on the device. A length is clamped, and a page outside the pool reads
//! as zeros; the reference does the same.

use anyhow::{Result, bail, ensure};
use fmha::{Cache, Error};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use crate::case::{Case, Storage};
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{cases, masked, paged, split, strided, unpacked_storage};

checks! { "untrusted":
    lengths_are_clamped,
    pages_outside_the_pool_read_as_zeros,
    check_names_the_bad_entry,
}

fn lengths_are_clamped(harness: &Harness) -> Result<()> {
    let excess = select(&[1, 64, 1 << 30, i32::MAX][..]);
    let inputs = (cases(&[unpacked_storage, masked, split]), any::<Index>(), any::<bool>(), excess);
    harness.for_all(inputs, |(case, victim, negative, excess)| {
        // The data is made for the length that the bad one is clamped to.
        let mut case = Case { min_capacity: 0, ..case.clone() };
        let bound = case.problem().cache().max_len();
        let victim = victim.index(case.lengths.len());
        case.lengths[victim] = if *negative { 0 } else { bound };
        let mut sample = Sample::new(&case)?;

        let mut kv_lens: Vec<_> = case.lengths.iter().map(|&length| length as i32).collect();
        kv_lens[victim] = if *negative { -excess } else { excess.saturating_add(bound as i32) };
        sample.kv_lens = Some(kv_lens);
        Run::new(harness.device_for(case.seed), &sample)?.once()?.judge(&sample)
    })
}

fn pages_outside_the_pool_read_as_zeros(harness: &Harness) -> Result<()> {
    // Some of these wrap into the pool if they are multiplied by a page size in 32 bits.
    let id = select(&[0, 1, -1, 1 << 24, 1 << 28, i32::MAX, i32::MIN][..]);
    let inputs = (cases(&[paged, strided, split]), vec((any::<Index>(), id), 1..12));
    harness.for_all(inputs, |(case, bad_entries)| {
        let mut sample = Sample::new(case)?;
        let (Cache::Paged { pages, .. }, Some(table)) =
            (sample.problem.cache(), &mut sample.page_table)
        else {
            bail!("the cache is not paged");
        };
        for &(entry, id) in bad_entries {
            if !table.is_empty() {
                *entry.get_mut(table) = if id < 0 { id } else { id.saturating_add(pages as i32) };
            }
        }
        Run::new(harness.device_for(case.seed), &sample)?.once()?.judge(&sample)
    })
}

fn check_names_the_bad_entry(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![48, 40], ..Case::default() };
    let sample = Sample::new(&case)?;
    let check = |sample: &Sample| -> Result<fmha::Result<()>> {
        let mut run = Run::new(harness.device(), sample)?;
        Ok(run.plan.check(&run.buffers.tensors()))
    };

    let found = check(&Sample { kv_lens: Some(vec![48, 49]), ..sample.clone() })?;
    let named = matches!(found, Err(Error::BadLength { sequence: 1, value: 49, max: 48, .. }));
    ensure!(named, "a length past the bound gave {found:?}");

    let found = check(&Sample { page_table: Some(vec![0, 1, 2, 3, 4, 6]), ..sample })?;
    let named = matches!(found, Err(Error::BadPage { sequence: 1, entry: 2, value: 6, .. }));
    ensure!(named, "a page outside the pool gave {found:?}");
    Ok(())
}
