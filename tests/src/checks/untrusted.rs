//! Bad lengths, offsets, page ids and scales on the device. They make their sequence NaN, as they do in the
//! reference, and leave the others right.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, ensure};
use fmha::{Cache, Chip, DType, Device, Error, Splits};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::lists::at_each_width;
use crate::case::{
    Blocks, Case, ListPattern, Lists, Mask, MaskPattern, Packing, Padding, Pool, Rules, Statistics,
    Storage, ValueSource,
};
use crate::harness::{Harness, chip, describe};
use crate::outputs::Outputs;
use crate::run::Run;
use crate::sample::{POISON, Sample};
use crate::spy::Spy;
use crate::strategies::{
    masked, paged, some_of_them_long, split, strided, unpacked_storage, wide_or_sparse_cases,
};

checks! { "untrusted":
    bad_lengths_give_nan,
    bad_lengths_give_nan_when_wide_or_sparse,
    bad_pages_give_nan,
    bad_pages_give_nan_when_wide_or_sparse,
    one_bad_page_spoils_its_whole_sequence,
    lengths_and_pages_in_eight_bits,
    bad_scales_are_named_and_give_nan,
    lists_reach_nothing_around_the_cache,
    bad_offsets_give_nan,
    overlapping_sequences_give_nan,
    a_spoilt_workspace_leads_nowhere: Emulator,
    check_names_the_bad_entry,
    check_names_the_bad_compressed_page,
    check_names_the_bad_offset,
}

/// Judges a run, in which exactly these `sequences` must be NaN.
pub fn expect_nan_in(device: &Device, sample: &Sample, sequences: &[usize]) -> Result<()> {
    let outputs = Run::new(device, sample)?.once()?;
    outputs.expect_nan_in(sequences)?;
    outputs.judge(sample)
}

fn bad_lengths_give_nan(harness: &Harness) -> Result<()> {
    let excess = select(&[1, 64, 1 << 30, i32::MAX][..]);
    let inputs =
        (some_of_them_long(&[unpacked_storage, masked]), any::<Index>(), any::<bool>(), excess);
    harness.for_all(inputs, |(case, victim, negative, excess)| {
        let case = Case { min_capacity: 0, ..case.clone() };
        let bound = case.problem().cache().max_len();
        let victim = victim.index(case.lengths.len());
        let mut sample = Sample::new(&case)?;

        let mut kv_lens: Vec<_> = case.lengths.iter().map(|&length| length as i32).collect();
        kv_lens[victim] = if *negative { -excess } else { excess.saturating_add(bound as i32) };
        sample.kv_lens = Some(kv_lens);
        expect_nan_in(harness.device_for(case.seed), &sample, &[victim])
    })
}

/// A list or the pool may then name keys that the bad length would have reached.
fn bad_lengths_give_nan_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    let listed = Case { lists: Some(Lists::of(&[63, 64, 1, 1 << 20])), ..Case::mla(4) };
    let pool = Some(Pool { capacity: Some(40), ..Pool::new(4) });
    let cases = [Case::mla(4), listed, Case { pool, ..Case::mla(4) }];
    for case in cases.into_iter().flat_map(at_each_width) {
        let sample = Sample::new(&Case { lengths: vec![64, 0, 64, 50], ..case.clone() })?;
        let sample = Sample { kv_lens: Some(vec![100, i32::MIN, i32::MAX, 50]), ..sample };
        expect_nan_in(harness.device(), &sample, &[0, 1, 2]).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// Entries of a page table, and how far outside the pool each will point.
fn bad_pages() -> impl Strategy<Value = Vec<(Index, i32)>> {
    // Some of these wrap into the pool if they are multiplied by a page size in 32 bits.
    let id = select(&[0, 1, -1, 1 << 24, 1 << 28, i32::MAX, i32::MIN][..]);
    vec((any::<Index>(), id), 1..12)
}

/// Spoils the page tables of the cache and of the compressed entries alike.
fn verify_with_bad_pages(harness: &Harness, case: &Case, bad: &[(Index, i32)]) -> Result<()> {
    let mut sample = Sample::new(case)?;
    let tables = [
        (Some(sample.problem.cache()), &mut sample.page_table),
        (case.pool.map(|pool| pool.cache(case)), &mut sample.compressed_page_table),
    ];
    for table in tables {
        let (Some(Cache::Paged { pages, .. }), Some(table)) = table else { continue };
        for &(entry, id) in bad {
            if !table.is_empty() {
                *entry.get_mut(table) = if id < 0 { id } else { id.saturating_add(pages as i32) };
            }
        }
    }
    Run::new(harness.device_for(case.seed), &sample)?.once()?.judge(&sample)
}

fn bad_pages_give_nan(harness: &Harness) -> Result<()> {
    let inputs = (some_of_them_long(&[paged, strided]), bad_pages());
    harness.for_all(inputs, |(case, bad)| verify_with_bad_pages(harness, case, bad))
}

fn bad_pages_give_nan_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    let inputs = (wide_or_sparse_cases(&[paged, strided]), bad_pages());
    harness.for_heavy(inputs, |(case, bad)| verify_with_bad_pages(harness, case, bad))
}

/// Wherever the page lies: also for the queries before it, and whichever split has its keys.
fn one_bad_page_spoils_its_whole_sequence(harness: &Harness) -> Result<()> {
    let window = Rules { left: Some(15), ..Rules::causal() };
    let case = Case {
        storage: Storage::paged(2),
        wants: Statistics::ALL,
        lengths: vec![600; 3],
        ..Case::default()
    };
    for (case, entries) in [
        (case.clone(), [0, 299]),
        (Case { splits: Splits::Fixed(4), ..case.clone() }, [130, 299]),
        (Case { q_len: 3, group: 16, ..case.clone() }, [1, 200]),
        (
            Case { q_len: 300, group: 1, rules: window, splits: Splits::Fixed(1), ..case.clone() },
            [143, 299],
        ),
        (
            Case { q_len: 300, group: 1, rules: window, splits: Splits::Fixed(2), ..case },
            [143, 299],
        ),
    ] {
        for entry in entries {
            let mut sample = Sample::new(&case)?;
            sample.page_table.iter_mut().for_each(|table| table[300 + entry] = -1);
            expect_nan_in(harness.device(), &sample, &[1]).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// A paged decode step and prompt, with each 8-bit type that the device has.
fn in_eight_bits(harness: &Harness) -> Vec<Case> {
    let [decode, prompt] = [Case::default(), Case::prefill(65, 0)].map(|case| Case {
        storage: Storage::paged(16),
        lengths: vec![160, 0, 160, 40],
        ..case
    });
    let mut cases =
        vec![decode.with_e4m3_cache(), prompt.clone().with_e4m3_cache(), prompt.clone().in_e4m3()];
    if chip(harness.widest_device()) == Chip::Sm90 {
        cases.push(prompt.with_sage(DType::Int8, Blocks::default()));
    }
    cases
}

/// A length past the bound would also lead past the end of Sage's scales, or of its workspace.
fn lengths_and_pages_in_eight_bits(harness: &Harness) -> Result<()> {
    for case in in_eight_bits(harness) {
        let quantising = case.sage.map(|_| Case { dtype: DType::F16, ..case.clone() });
        for case in quantising.into_iter().chain([case]) {
            let mut sample =
                Sample { kv_lens: Some(vec![i32::MAX, -7, 160, 40]), ..Sample::new(&case)? };
            sample.page_table.iter_mut().for_each(|table| table[29] = 1 << 28);
            expect_nan_in(harness.device(), &sample, &[0, 1, 2])
                .with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// The first scale is that of the first row, and there is one KV head.
fn bad_scales_are_named_and_give_nan(harness: &Harness) -> Result<()> {
    let verify = |sample: &Sample, name: &str| {
        let found = check(harness, sample)?;
        let is_named = found.as_ref().is_err_and(|error| error.to_string().contains(name));
        ensure!(is_named, "a bad {name} gave {found:?}");
        let outputs = Run::new(harness.device(), sample)?.once()?;
        let mut first = outputs.rows().take(1).flat_map(|row| outputs.values(row).chain(row.lse));
        ensure!(first.all(f32::is_nan), "a bad {name} did not give NaN");
        outputs.expect_gaps_untouched()
    };
    let mut values = [f32::NAN, 0.0, -1.0, f32::INFINITY].into_iter().cycle();
    for case in in_eight_bits(harness) {
        for (index, name) in ["q_scale", "k_scale", "v_scale"].into_iter().enumerate() {
            let mut sample = Sample::new(&case)?;
            let (Some(scales), Some(bad)) = (&mut sample.scales[index], values.next()) else {
                continue;
            };
            scales[0] = bad;
            verify(&sample, name).with_context(|| format!("{bad}, {}", describe(&case)))?;
        }
    }
    // The cap would make an infinite score finite.
    for case in [Case::default(), Case::prefill(65, 70)] {
        let sample = Sample::new(&Case { device_scale: true, softcap: Some(5.0), ..case })?;
        verify(&Sample { scale: Some(vec![f32::INFINITY]), ..sample }, "scale")?;
    }
    Ok(())
}

/// NaN lies on both sides of K, V and the pool, so on a GPU too a row fetched from just outside shows.
fn lists_reach_nothing_around_the_cache(harness: &Harness) -> Result<()> {
    const GUARD_ROWS: usize = 64;
    let lists = Some(Lists::new(70, ListPattern::Hostile));
    let listed = Case { lists, lengths: vec![30, 29], ..Case::default() };
    let pool = Some(Pool { lists, capacity: Some(15), ..Pool::new(2) });
    let pooled = Case { pool, value_source: ValueSource::InKeys, ..listed.clone() };
    for case in [listed, pooled]
        .into_iter()
        .flat_map(|case| [64, 512].map(|dim| case.clone().with_dim(dim)))
    {
        let (mut sample, guard) = (Sample::new(&case)?, vec![POISON; GUARD_ROWS * case.head_dim]);
        for tensor in sample.v.iter_mut().chain(&mut sample.compressed_k).chain([&mut sample.k]) {
            tensor.buffer = [&guard, tensor.elements(), &guard].concat();
            tensor.lead = guard.len();
        }
        Run::verified(harness.device(), &sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// Entries of `cu_seqlens` for a batch of three over this many tokens.
fn any_offsets(tokens: i32) -> impl Strategy<Value = Vec<i32>> {
    let outside = [-1, i32::MIN, tokens + 1, 1 << 30, i32::MAX];
    vec(prop_oneof![2 => 0..=tokens, 1 => select(outside.to_vec())], 4)
}

/// Three sequences that fill 150 packed queries and 300 packed keys, so that whatever the offsets
/// pick is finite. The bounds are tight.
fn without_gaps(case: Case) -> Case {
    Case {
        q_len: 50,
        packing: Some(Packing { counts: vec![50], padding: Padding::NONE }),
        storage: Storage::Packed(Padding::NONE),
        kv_headroom: Some(0),
        lengths: vec![100; 3],
        rules: Rules::causal(),
        ..case
    }
}

/// Runs a case with other offsets.
fn verify_with_offsets(harness: &Harness, case: Case, offsets: [&Vec<i32>; 2]) -> Result<Outputs> {
    let case = without_gaps(case);
    let [cu_seqlens_q, cu_seqlens_k] = offsets.map(|offsets| Some(offsets.clone()));
    let sample = Sample { cu_seqlens_q, cu_seqlens_k, ..Sample::new(&case)? };
    let outputs = Run::new(harness.device_for(case.seed), &sample)?.once()?;
    outputs.judge(&sample)?;
    Ok(outputs)
}

/// Negative, decreasing, too large and too far apart. Rows that no sequence claims stay unwritten.
fn bad_offsets_give_nan(harness: &Harness) -> Result<()> {
    let case =
        split(any::<u64>().no_shrink().prop_map(|seed| Case { seed, ..Case::default() }).boxed());
    harness.for_all((case, any_offsets(150), any_offsets(300)), |(case, queries, keys)| {
        verify_with_offsets(harness, case.clone(), [queries, keys]).map(drop)
    })
}

/// Both are NaN in all their rows. Sequences that only lie out of order are right.
fn overlapping_sequences_give_nan(harness: &Harness) -> Result<()> {
    for (queries, spoilt) in [
        ([10, 60, 30, 80], &[0, 2][..]),
        ([10, 60, 59, 60], &[0, 2]),
        ([7, 9, 7, 9], &[0, 2]),
        ([100, 150, 0, 50], &[]),
        ([0, 40, 50, 0], &[]),
    ] {
        verify_with_offsets(harness, Case::default(), [&queries.into(), &vec![0, 100, 200, 300]])?
            .expect_nan_in(spoilt)?;
    }
    Ok(())
}

/// What a racing run might leave: counters of any value, and a table of splits that decode did not write.
/// The emulator reports an access outside every allocation.
fn a_spoilt_workspace_leads_nowhere(harness: &Harness) -> Result<()> {
    let joined = Case { q_len: 3, group: 16, min_capacity: 4096, ..Case::default() };
    let masked = Case { mask: Some(Mask::new(MaskPattern::OneIn(2))), ..Case::prefill(300, 200) };
    let combined =
        Case { q_len: 96, kv_heads: 2, group: 8, lengths: vec![2100], ..Case::default() };
    let split = Case::default().with_packed(&[(20, 1100)]);
    let packed = Case::prefill(0, 0).with_packed(&[(200, 200), (1, 90)]);
    for (case, has_helper) in [
        (joined, true),
        (masked, true),
        (packed, false),
        (Case::prefill(300, 100), false),
        (combined, true),
        (split, false),
    ] {
        for byte in [0x01, 0x7f, 0xff] {
            let spy = Arc::new(Spy::like(harness.widest_device()));
            let mut run = Run::new(&spy.device(), &Sample::new(&case)?)?;
            // SAFETY: the header is spoilt on purpose, on an emulator, which checks every access.
            unsafe { run.workspace.buffer_mut() }.fill(.., byte)?;
            spy.drops_next_launch.store(has_helper, Ordering::Relaxed);
            run.launch().with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

fn check(harness: &Harness, sample: &Sample) -> Result<fmha::Result<()>> {
    let mut run = Run::new(harness.device(), sample)?;
    Ok(run.plan.check(&run.buffers.tensors()))
}

fn check_names_the_bad_entry(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![48, 40], ..Case::default() };
    let sample = Sample::new(&case)?;

    let found = check(harness, &Sample { kv_lens: Some(vec![48, 49]), ..sample.clone() })?;
    let named = matches!(found, Err(Error::BadLength { sequence: 1, value: 49, max: 48, .. }));
    ensure!(named, "a length past the bound gave {found:?}");

    let found = check(harness, &Sample { page_table: Some(vec![0, 1, 2, 3, 4, 6]), ..sample })?;
    let named = matches!(found, Err(Error::BadPage { sequence: 1, entry: 2, value: 6, .. }));
    ensure!(named, "a page outside the pool gave {found:?}");
    Ok(())
}

/// The second sequence has nine complete entries, so it needs its third page.
fn check_names_the_bad_compressed_page(harness: &Harness) -> Result<()> {
    let pool = Some(Pool { page_size: Some(4), capacity: Some(12), ..Pool::new(4) });
    let sample = Sample::new(&Case { pool, lengths: vec![35, 36], ..Case::mla(4) })?;
    let compressed_page_table = Some(vec![0, 1, -1, 3, 4, 6]);
    let found = check(harness, &Sample { compressed_page_table, ..sample })?;
    let named = matches!(
        found,
        Err(Error::BadPage {
            argument: "compressed_page_table",
            sequence: 1,
            entry: 2,
            value: 6,
            ..
        })
    );
    ensure!(named, "a page outside the compressed pool gave {found:?}");
    Ok(())
}

/// A negative entry, a decreasing one, one past the tokens, and one too far from the last.
fn check_names_the_bad_offset(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&without_gaps(Case::default()))?;
    let each =
        [([-1, 0, 0, 0], 0), ([0, 40, 39, 50], 2), ([0, 0, 0, 301], 3), ([0, 101, 101, 101], 1)];
    for (offsets, bad) in each {
        let offsets = || Some(offsets.to_vec());
        for (name, sample) in [
            ("cu_seqlens_q", Sample { cu_seqlens_q: offsets(), ..sample.clone() }),
            ("cu_seqlens_k", Sample { cu_seqlens_k: offsets(), ..sample.clone() }),
        ] {
            let found = check(harness, &sample)?;
            let named = matches!(
                found,
                Err(Error::BadOffset { argument, entry, .. }) if (argument, entry) == (name, bad)
            );
            ensure!(named, "{:?} as {name} gave {found:?}", offsets());
        }
    }
    Ok(())
}
