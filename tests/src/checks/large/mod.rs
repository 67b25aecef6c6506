//! Sizes at which counters overflow, grids run out and every SM has work.

mod offsets;
mod wide;

use anyhow::{Context, Result, ensure};
use fmha::{Cache, DType, HeadValues, Problem, Splits};

use super::mixed::step;
use crate::SetIfSome;
use crate::case::{Case, Rules, Scores, Sinks, Storage, Values};
use crate::harness::{Harness, describe, expect_prefill};
use crate::outputs::Row;
use crate::run::Run;
use crate::sample::Sample;
use offsets::{
    bias_and_mask_past_2_to_the_32_bytes, compressed_page_past_2_to_the_32_elements,
    page_past_2_to_the_32_elements, sequence_past_2_to_the_32_elements,
};
use wide::{
    sparse_batches_fill_the_gpu, wide_and_sparse_prompts_fill_the_gpu, wide_batches_fill_the_gpu,
};

checks! { "large":
    over_a_million_keys,
    batch_of_65536,
    packed_batch_of_65536,
    one_sequence_across_every_sm,
    serving_batches_fill_the_gpu: Gpu,
    prompts_fill_the_gpu: Gpu,
    wide_batches_fill_the_gpu: Gpu,
    sparse_batches_fill_the_gpu: Gpu,
    wide_and_sparse_prompts_fill_the_gpu: Gpu,
    a_prompt_of_128k_tokens,
    the_workspace_does_not_grow_with_the_scores,
    page_past_2_to_the_32_elements: Gpu,
    compressed_page_past_2_to_the_32_elements: Gpu,
    sequence_past_2_to_the_32_elements: Gpu,
    bias_and_mask_past_2_to_the_32_bytes: Gpu,
}

fn over_a_million_keys(harness: &Harness) -> Result<()> {
    let case = Case {
        group: 1,
        storage: Storage::paged(64),
        values: Values::Index,
        lengths: vec![(1 << 20) + 77],
        ..Case::of_dim(8)
    };
    harness.verify(&case)?;
    let rules = Rules { left: Some(1000), prefix: 4, ..Rules::causal() };
    let slopes = Some(HeadValues::PerHead);
    harness.verify(&Case { q_len: 3, rules, slopes, values: Values::Normal, ..case }).map(drop)
}

/// One more than the second and third axes of a grid can count.
fn batch_of_65536(harness: &Harness) -> Result<()> {
    // The emulator takes long over each sequence that has keys, so few have.
    let period = harness.sized(257, 1);
    let length = |index: usize| if index.is_multiple_of(period) { 1 + index % 5 } else { 0 };
    let lengths = (0..65_536).map(length).collect();
    harness.verify(&Case { group: 1, lengths, ..Case::of_dim(8) }).map(drop)
}

fn packed_batch_of_65536(harness: &Harness) -> Result<()> {
    let period = harness.sized(1001, 1);
    let sequence = |index: usize| match index {
        0 | 40_000 | 65_535 => (20, 25),
        _ if index.is_multiple_of(period) => (1, 1 + index % 5),
        _ => (0, 0),
    };
    let case = step(&(0..65_536).map(sequence).collect::<Vec<_>>()).with_dim(8);
    let (storage, splits) = (Storage::PACKED, Splits::Fixed(1));
    harness.verify_prefill(&Case { storage, splits, kv_headroom: Some(0), ..case }).map(drop)
}

fn one_sequence_across_every_sm(harness: &Harness) -> Result<()> {
    for splits in [Splits::Balanced, Splits::Fixed(128), Splits::BatchInvariant] {
        let case = Case {
            group: 8,
            splits,
            scores: Scores::Peaked,
            sinks: Some(Sinks::Random(HeadValues::PerHead)),
            lengths: vec![harness.sized(20_000, 70_000)],
            ..Case::of_dim(128)
        };
        Run::verified(harness.widest_device(), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

/// Ragged batches in the head shapes of real models, with more work than there are blocks.
fn serving_batches_fill_the_gpu(harness: &Harness) -> Result<()> {
    // Query tokens, KV heads, group, dim, sequences, longest sequence.
    let shapes = [
        (1, 8, 4, 128, 40, 1500),
        (1, 32, 1, 128, 9, 1200),
        (1, 8, 8, 64, 150, 500),
        (4, 4, 7, 128, 12, 4000),
        (1, 2, 8, 256, 20, 3000),
        (16, 1, 16, 192, 5, 3000),
    ];
    let storages = [16, 16, 64, 16, 256, 5].map(Storage::paged);
    for (index, (q_len, kv_heads, group, dim, batch, longest)) in shapes.into_iter().enumerate() {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        harness.verify(&Case {
            dtype: [DType::Bf16, DType::F16][index % 2],
            q_len,
            kv_heads,
            group,
            storage: storages[index],
            rules: Rules::causal(),
            lengths: (0..batch).map(|_| rng.usize(..=longest)).collect(),
            ..Case::of_dim(dim)
        })?;
    }
    Ok(())
}

/// Prompts of real models, each with several times as many blocks of rows as a GPU has SMs.
fn prompts_fill_the_gpu(harness: &Harness) -> Result<()> {
    // KV heads, group, dims of Q and V, sequences, longest sequence.
    let shapes = [(4, 4, 128, 128, 24, 300), (16, 1, 64, 64, 24, 400), (16, 1, 192, 128, 24, 200)];
    let storages = [Storage::paged(16), Storage::PACKED, Storage::Dense];
    for (index, (kv_heads, group, head_dim, value_dim, batch, longest)) in
        shapes.into_iter().enumerate()
    {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        let lengths = (0..batch).map(|_| rng.usize(..=longest));
        let sequences: Vec<_> = lengths.map(|length| (length, length)).collect();
        harness.verify_prefill(&Case {
            dtype: [DType::Bf16, DType::F16][index % 2],
            kv_heads,
            group,
            head_dim,
            value_dim,
            storage: storages[index],
            splits: Splits::Fixed(1),
            ..step(&sequences)
        })?;
    }
    Ok(())
}

/// The reference would take hours over all rows, so it judges a few, each stretch as the last
/// queries of a shorter prompt.
fn a_prompt_of_128k_tokens(harness: &Harness) -> Result<()> {
    const STRETCH: usize = 4;
    let tokens = harness.sized(700, 128 * 1024);
    let case =
        Case { rules: Rules::causal(), scores: Scores::Peaked, ..Case::prefill(tokens, tokens) };
    let (device, mut sample) = (harness.device(), Sample::new(&case)?);
    expect_prefill(device, &case)?;
    let outputs = Run::new(device, &sample)?.once()?;
    let is_written = |row: Row<'_>| {
        row.lse.is_some_and(f32::is_finite) && outputs.values(row).all(f32::is_finite)
    };
    ensure!(outputs.rows().all(is_written), "a row is not finite");

    for first in [0, tokens / 3, tokens / 2 - STRETCH / 2, tokens - STRETCH] {
        sample.problem = case.problem().with_q_len(STRETCH).with_max_kv_len(first + STRETCH);
        sample.q.lead = first * case.head_dim;
        let out = &outputs.out.elements()[first * case.value_dim..];
        let lse = outputs.statistics.lse.as_ref().map(|lse| &lse[first..]);
        let report = sample.expected()?.judge(out, lse);
        ensure!(report.passed(), "from query {first} on: {report}");
    }
    Ok(())
}

/// One bit for each score would be 64 GiB at the larger size.
fn the_workspace_does_not_grow_with_the_scores(harness: &Harness) -> Result<()> {
    let device = harness.widest_device();
    let bytes = |tokens: usize,
                 dim: usize,
                 lists: Option<usize>,
                 splits: Splits,
                 packed: bool|
     -> Result<usize> {
        let problem = Problem::new(DType::Bf16, 32, dim, Cache::paged(1 << 16, 16, tokens / 16))
            .with_kv_heads(8)
            .with_q_len(tokens)
            .with_causal(true)
            .with_splits(splits)
            .set(lists, Problem::with_indices)
            .set(packed.then_some(tokens), Problem::with_packed_queries);
        Ok(device.plan(&problem)?.workspace_bytes())
    };
    for splits in [Splits::Balanced, Splits::Fixed(1), Splits::BatchInvariant] {
        let shapes = [(128, None), (512, None), (128, Some(2048)), (512, Some(2048))];
        for ((dim, lists), packed) in shapes.into_iter().flat_map(|s| [(s, false), (s, true)]) {
            let bytes = |tokens| bytes(tokens, dim, lists, splits, packed);
            let (small, large) = (bytes(8 << 10)?, bytes(128 << 10)?);
            ensure!(
                large <= 16 * small,
                "16 times the tokens take {large} bytes, not {small} (dim {dim}, lists of {lists:?}, \
                 {splits:?}, packed: {packed})"
            );
        }
    }
    Ok(())
}
