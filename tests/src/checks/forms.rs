//! The forms in which servers keep their sequences, taken as they are.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use fmha::{Chip, DType, Error, Layout, Splits};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::invalid::expect_refused;
use super::lists::at_each_width;
use super::untrusted::expect_nan_in;
use crate::case::{Case, Rules, Scaling, Scores, Statistics, Storage, Values};
use crate::harness::{Harness, chip, describe};
use crate::outputs::expect_same_bits;
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{
    Layer, any_statistics, masked, over_an_e4m3_cache, packed_cache, paged, scored,
    some_of_them_long, sometimes_biased_or_masked, sometimes_packed, strided, unpacked_storage,
    wide_or_sparse_cases,
};

checks! { "forms":
    csr_tables,
    csr_tables_when_wide_sparse_or_e4m3,
    csr_gives_the_bits_of_a_padded_table,
    csr_with_hundreds_of_sequences,
    bad_csr_offsets_and_lengths_give_nan,
    check_names_what_is_bad_in_a_csr_table,
    lengths_within_packed_keys,
    left_padding,
    left_padding_moves_the_first_position,
    lengths_from_before_an_append,
    unsigned_lengths_and_tables,
    the_lse_has_its_own_layout,
    scales_for_each_sequence,
    bad_combinations_are_refused_by_name,
}

const OVER_PAGES: &[Layer] =
    &[sometimes_packed, paged, strided, masked, scored, sometimes_biased_or_masked];

/// Decode and prefill, in each way to fetch a page.
fn paged_variants() -> impl Iterator<Item = Case> {
    let sizes = [16, 3, 128].into_iter();
    sizes.flat_map(|size| {
        [(1, 4), (3, 8), (70, 1)].map(|(q_len, group)| Case {
            q_len,
            group,
            storage: Storage::paged(size),
            rules: Rules::causal(),
            lengths: vec![150, 96, 0, 257],
            wants: Statistics::ALL,
            ..Case::default()
        })
    })
}

fn verify_csr(harness: &Harness, (case, spare): &(Case, Option<usize>)) -> Result<()> {
    let sample = Sample::new(case)?.into_csr(case, *spare)?;
    Run::verified(harness.device_for(case.seed), &sample).map(drop)
}

fn csr_tables(harness: &Harness) -> Result<()> {
    harness.for_all((some_of_them_long(OVER_PAGES), option::of(0..3usize)), |it| {
        verify_csr(harness, it)
    })
}

fn csr_tables_when_wide_sparse_or_e4m3(harness: &Harness) -> Result<()> {
    let cases = prop_oneof![
        wide_or_sparse_cases(OVER_PAGES),
        over_an_e4m3_cache(some_of_them_long(OVER_PAGES))
    ];
    harness.for_heavy((cases, option::of(0..3usize)), |it| verify_csr(harness, it))?;
    let models = [Case::mla(4), Case::sparse_mla(4, 70), Case::deepseek_v4(4, 4, Some(20))];
    let mut cases = models.into_iter().flat_map(at_each_width);
    cases.try_for_each(|case| verify_csr(harness, &(Case { lengths: vec![70, 130], ..case }, None)))
}

fn csr_gives_the_bits_of_a_padded_table(harness: &Harness) -> Result<()> {
    for case in paged_variants().map(|case| Case { splits: Splits::BatchInvariant, ..case }) {
        let (device, sample) = (harness.device(), Sample::new(&case)?);
        let padded = Run::verified(device, &sample)?;
        let csr = Run::verified(device, &sample.into_csr(&case, None)?)?;
        expect_same_bits(padded.rows(), csr.rows()).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// More than the scheduler holds in registers.
fn csr_with_hundreds_of_sequences(harness: &Harness) -> Result<()> {
    let lengths = (0..300).map(|sequence| sequence * 7 % 41).collect();
    let case = Case { storage: Storage::paged(16), lengths, ..Case::default() };
    [None, Some(1)].into_iter().try_for_each(|spare| verify_csr(harness, &(case.clone(), spare)))
}

fn bad_csr_offsets_and_lengths_give_nan(harness: &Harness) -> Result<()> {
    for case in paged_variants() {
        let good = Sample::new(&case)?.into_csr(&case, None)?;
        let Storage::Paged(pages) = case.storage else { continue };
        let entries = good.page_table.as_ref().map_or(0, Vec::len) as i32;
        let spoilt = |offset: Option<(usize, i32)>, last: Option<(usize, i32)>| {
            let mut sample = good.clone();
            let tensors = [&mut sample.extras.page_offsets, &mut sample.extras.last_page_lens];
            for (tensor, (entry, value)) in
                tensors.into_iter().zip([offset, last]).filter_map(|(a, b)| a.as_mut().zip(b))
            {
                tensor[entry] = value;
            }
            sample
        };
        for (sample, bad) in [
            (spoilt(Some((0, -1)), Some((3, 0))), &[0, 3][..]),
            (spoilt(Some((4, entries + 1)), Some((1, pages.size as i32 + 1))), &[1, 3]),
            (spoilt(Some((1, i32::MAX)), Some((3, i32::MIN))), &[0, 1, 3]),
        ] {
            expect_nan_in(harness.device(), &sample, bad).with_context(|| describe(&case))?;
        }
    }
    // A length may not reach into the next sequence's pages.
    let inputs = (some_of_them_long(&[paged]), any::<Index>(), select(&[1, 1 << 30][..]));
    harness.for_some(inputs, |(case, victim, excess)| {
        let (mut sample, victim) =
            (Sample::new(case)?.into_csr(case, Some(0))?, victim.index(case.lengths.len()));
        let Storage::Paged(pages) = case.storage else { return Ok(()) };
        let length = case.lengths[victim].next_multiple_of(pages.size) + excess;
        sample.kv_lens.as_mut().context("no lengths")?[victim] = length as i32;
        expect_nan_in(harness.device_for(case.seed), &sample, &[victim])
    })
}

fn check_names_what_is_bad_in_a_csr_table(harness: &Harness) -> Result<()> {
    type Tensor = fn(&mut Sample) -> &mut Option<Vec<i32>>;
    let case = Case { storage: Storage::paged(16), lengths: vec![40, 20], ..Case::default() };
    let tensors: [(&str, Tensor); 3] = [
        ("page_offsets", |sample| &mut sample.extras.page_offsets),
        ("last_page_lens", |sample| &mut sample.extras.last_page_lens),
        ("page_table", |sample| &mut sample.page_table),
    ];
    for (name, tensor) in tensors {
        let mut sample = Sample::new(&case)?.into_csr(&case, None)?;
        tensor(&mut sample).as_mut().context("the tensor is absent")?[1] = 99;
        let mut run = Run::new(harness.device(), &sample)?;
        let found = run.plan.check(&run.buffers.tensors());
        let is_named = matches!(found, Err(Error::BadOffset { argument, entry: 1, value: 99, .. }) if argument == name);
        ensure!(is_named, "a bad entry of {name} gave {found:?}");
    }
    Ok(())
}

/// FlashAttention's `seqused_k`.
fn lengths_within_packed_keys(harness: &Harness) -> Result<()> {
    harness.for_some(some_of_them_long(&[sometimes_packed, packed_cache, masked]), |case| {
        let mut rng = Rng::with_seed(case.seed);
        let mut used: Vec<_> =
            case.lengths.iter().map(|&length| rng.i32(0..=length as i32)).collect();
        let sample = Sample { kv_lens: Some(used.clone()), ..Sample::with_every_key(case)? };
        Run::verified(harness.device_for(case.seed), &sample)?;
        used[0] = case.lengths[0] as i32 + 1;
        expect_nan_in(
            harness.device_for(case.seed),
            &Sample { kv_lens: Some(used), ..sample },
            &[0],
        )
    })
}

fn left_padding(harness: &Harness) -> Result<()> {
    let layers: &[Layer] =
        &[sometimes_packed, unpacked_storage, masked, scored, sometimes_biased_or_masked];
    harness.for_all(some_of_them_long(layers), |case| {
        let mut case = case.clone();
        match &mut case.storage {
            Storage::Paged(pages) => pages.shared = 0,
            storage => *storage = Storage::Dense,
        }
        let mut rng = Rng::with_seed(case.seed);
        let padding: Vec<_> = case.lengths.iter().map(|&length| rng.usize(0..=length)).collect();
        let mut sample = Sample::left_padded(&case, &padding)?;
        Run::verified(harness.device_for(case.seed), &sample)?;
        sample.extras.left_padding.as_mut().context("no padding")?[0] =
            if rng.bool() { -1 } else { case.lengths[0] as i32 + 1 };
        expect_nan_in(harness.device_for(case.seed), &sample, &[0])
    })
}

/// The prefix is the first keys after the padding.
fn left_padding_moves_the_first_position(harness: &Harness) -> Result<()> {
    const PADDING: [usize; 4] = [37, 0, 0, 130];
    for case in
        paged_variants().take(6).chain([Case { lengths: vec![150, 96, 0, 257], ..Case::default() }])
    {
        let rules = Rules { left: Some(9), prefix: 2, ..Rules::causal() };
        let case =
            Case { dtype: DType::F16, scores: Scores::Equal, values: Values::Index, rules, ..case };
        let outputs = Run::verified(harness.device(), &Sample::left_padded(&case, &PADDING)?)?;
        for row in outputs.rows() {
            let [sequence, query, _] = row.at;
            let end = (case.lengths[sequence] + query + 1).saturating_sub(case.q_len);
            let seen = (PADDING[sequence]..end)
                .filter(|&key| key < PADDING[sequence] + 2 || key + 10 >= end);
            outputs.expect_mean(row, seen).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// FlashAttention's `cache_seqlens`.
fn lengths_from_before_an_append(harness: &Harness) -> Result<()> {
    for case in paged_variants() {
        let case = Case { lengths: vec![150, case.q_len, 257], ..case };
        let (device, sample) = (harness.device(), Sample::new(&case)?);
        let mut before = sample.clone().with_appended_keys(&case, case.q_len);
        let outputs = [&sample, &before].map(|sample| Run::verified(device, sample));
        let [after, found] = outputs;
        expect_same_bits(after?.rows(), found?.rows()).with_context(|| describe(&case))?;

        let room = sample.problem.cache().max_len() - case.q_len;
        before.kv_lens = Some(vec![-1, 0, room as i32 + 1]);
        expect_nan_in(device, &before, &[0, 2]).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn unsigned_lengths_and_tables(harness: &Harness) -> Result<()> {
    let case =
        Case { storage: Storage::paged(16), ..Case::default() }.with_packed(&[(1, 40), (20, 20)]);
    let (device, sample) = (harness.device(), Sample::new(&case)?);
    let [offsets, lengths, table] = [&sample.cu_seqlens_q, &sample.kv_lens, &sample.page_table]
        .map(|entries| {
            device.upload(
                &entries.iter().flatten().map(|entry| entry.cast_unsigned()).collect::<Vec<_>>(),
            )
        });
    let (offsets, lengths, table, mut run) =
        (offsets?, lengths?, table?, Run::new(device, &sample)?);
    let tensors = run.buffers.tensors().cu_seqlens_q(&offsets).kv_lens(&lengths).page_table(&table);
    run.plan.check(&tensors)?;
    run.plan.run(&*run.stream, tensors, &mut run.workspace)?;
    run.finish()?.judge(&sample)
}

fn the_lse_has_its_own_layout(harness: &Harness) -> Result<()> {
    let layouts = select(&[Layout::Bhsd, Layout::Bhsd, Layout::Bshd][..]);
    let cases = some_of_them_long(&[sometimes_packed, strided, any_statistics]);
    harness.for_some((cases, layouts, any::<bool>()), |(case, layout, zeroes)| {
        let sample = Sample::new(case)?;
        let problem = sample
            .problem
            .clone()
            .with_lse_layout(*layout)
            .with_zeroed_padding(*zeroes && case.packing.is_some());
        let (strides, tokens) =
            (problem.lse_strides(), problem.packed_queries().unwrap_or(case.q_len));
        let expected = if *layout == Layout::Bhsd { [1, tokens] } else { [case.heads(), 1] };
        ensure!([strides.token, strides.head] == expected, "the LSE has {strides:?}");
        Run::verified(harness.device_for(case.seed), &Sample { problem, ..sample }).map(drop)
    })
}

/// FlashAttention-3's descales.
fn scales_for_each_sequence(harness: &Harness) -> Result<()> {
    let each = Scaling::PER_SEQUENCE;
    for case in paged_variants().take(3).map(|case| Case { kv_heads: 2, ..case }) {
        harness.verify(&Case { e4m3_cache: true, scales: [None, each, each], ..case.clone() })?;
        if chip(harness.device()) == Chip::Sm90 {
            harness.verify(&Case { dtype: DType::E4m3, scales: [each; 3], ..case })?;
        }
    }
    Ok(())
}

fn bad_combinations_are_refused_by_name(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![40, 20], ..Case::default() };
    let (device, csr) = (harness.device(), Sample::new(&case)?.into_csr(&case, None)?);
    let refused =
        |sample: Sample, argument| expect_refused(Run::new(device, &sample)?.launch(), argument);
    refused(Sample { kv_lens: Some(vec![40, 20]), ..csr.clone() }, "last_page_lens")?;
    for (index, argument) in ["page_offsets", "kv_lens"].into_iter().enumerate() {
        let mut sample = csr.clone();
        *sample.extras.each_mut()[index] = None;
        refused(sample, argument)?;
    }
    expect_refused(device.plan(&csr.problem.clone().with_left_padding(true)), "left_padding")?;
    expect_refused(device.plan(&csr.problem.with_page_table_stride(9)), "page_table_stride")?;
    expect_refused(device.plan(&case.problem().with_appended_keys(49)), "appended_keys")
}
