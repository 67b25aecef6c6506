//! A server's step: prefills, chunks and single tokens in one packed batch over one paged cache.

use anyhow::{Context, Result, ensure};
use fmha::{HeadValues, Splits};

use crate::case::{Case, Packing, Padding, Rules, Sinks, Statistics, Storage};
use crate::harness::{Harness, describe, expect_prefill};
use crate::run::Run;
use crate::sample::Sample;

checks! { "mixed":
    prefills_chunks_and_decodes,
    every_query_count_finds_its_kernel,
    more_sequences_than_a_block_has_threads,
    a_graph_follows_each_step: Capture,
    a_graph_follows_a_packed_cache: Capture,
}

const SPLITS: [Splits; 3] = [Splits::Balanced, Splits::Fixed(1), Splits::BatchInvariant];

/// A causal step with these counts of queries and keys.
pub fn step(sequences: &[(usize, usize)]) -> Case {
    let case = Case { storage: Storage::paged(16), rules: Rules::causal(), ..Case::default() };
    case.with_packed(sequences)
}

fn prefills_chunks_and_decodes(harness: &Harness) -> Result<()> {
    let sequences = [(1, 700), (100, 100), (0, 0), (1, 1), (40, 500), (4, 130), (0, 50), (1, 64)];
    for splits in SPLITS {
        let case = Case {
            kv_heads: 2,
            splits,
            sinks: Some(Sinks::Random(HeadValues::PerSequenceAndHead)),
            wants: Statistics::ALL,
            ..step(&sequences)
        };
        if splits != Splits::Balanced {
            expect_prefill(harness.widest_device(), &case)?;
        }
        harness.verify(&case)?;
    }
    Ok(())
}

/// Two kernels share the batch out by its query counts. Neither may leave a sequence to the other
/// that the other does not take.
fn every_query_count_finds_its_kernel(harness: &Harness) -> Result<()> {
    for (group, most) in [(1, 67), (3, 24), (4, 18), (20, 18)] {
        let sequences: Vec<_> = (0..=most).map(|queries| (queries, queries + 3)).collect();
        for splits in [Splits::Balanced, Splits::BatchInvariant] {
            harness.verify(&Case { group, splits, ..step(&sequences).with_dim(16) })?;
        }
    }
    Ok(())
}

/// The few long ones are far apart, with the last at the very end.
fn more_sequences_than_a_block_has_threads(harness: &Harness) -> Result<()> {
    let sequence = |index: usize| match index {
        31 | 32 | 300 | 599 => (40, 50),
        _ if index.is_multiple_of(7) => (1, 1 + index % 20),
        _ => (0, index % 3),
    };
    let case = step(&(0..600).map(sequence).collect::<Vec<_>>()).with_dim(16);
    harness.verify_prefill(&Case { splits: Splits::Fixed(1), ..case }).map(drop)
}

/// The steps that one graph serves. The first, for which it is captured, has no work at all.
const STEPS: [[(usize, usize); 5]; 5] = [
    [(0, 0); 5],
    [(1, 400), (90, 90), (1, 17), (30, 333), (2, 2)],
    [(1, 401), (1, 91), (1, 18), (1, 334), (1, 3)],
    [(0, 0), (0, 92), (0, 0), (0, 0), (128, 512)],
    [(60, 60), (17, 109), (16, 16), (35, 35), (0, 512)],
];

/// A step, padded to bounds that serve all of [`STEPS`].
fn padded_step(sequences: &[(usize, usize)], packs_keys: bool) -> Case {
    const QUERY_TOKENS: usize = 128;
    const KEY_TOKENS: usize = 900;
    const MAX_KV_LEN: usize = 512;
    let (counts, lengths): (Vec<_>, Vec<_>) = sequences.iter().copied().unzip();
    let fill_to = |tokens: usize, lengths: &[usize]| Padding {
        before: 0,
        after: tokens - lengths.iter().sum::<usize>(),
    };
    let case = step(sequences);
    Case {
        q_len: QUERY_TOKENS,
        packing: Some(Packing { padding: fill_to(QUERY_TOKENS, &counts), counts }),
        storage: match packs_keys {
            true => Storage::Packed(fill_to(KEY_TOKENS, &lengths)),
            false => case.storage,
        },
        min_capacity: MAX_KV_LEN,
        kv_headroom: Some(MAX_KV_LEN - case.longest()),
        ..case
    }
}

/// Each step has other data, offsets, lengths and page ids at the same addresses.
fn verify_replays(harness: &Harness, splits: Splits, packs_keys: bool) -> Result<()> {
    let cases = (0..).zip(STEPS).map(|(seed, sequences)| Case {
        seed,
        splits,
        ..padded_step(&sequences, packs_keys)
    });
    let cases: Vec<_> = cases.collect();
    let mut run = Run::new(harness.device(), &Sample::new(&cases[0])?)?;
    let graph = run.capture()?;
    for case in &cases {
        let sample = Sample::new(case)?;
        ensure!(sample.problem == *run.plan.problem(), "the steps differ in their bounds");
        run.buffers.refill(&sample)?;
        run.replay(&graph)?.judge(&sample).with_context(|| describe(case))?;
    }
    Ok(())
}

fn a_graph_follows_each_step(harness: &Harness) -> Result<()> {
    SPLITS.into_iter().try_for_each(|splits| verify_replays(harness, splits, false))
}

fn a_graph_follows_a_packed_cache(harness: &Harness) -> Result<()> {
    verify_replays(harness, Splits::Balanced, true)
}
