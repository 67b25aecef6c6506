//! Prefill that splits its keys, as it does where row blocks alone would leave SMs idle.

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, DType, HeadValues, Splits, Workspace};
use proptest::prelude::*;

use super::mixed::step;
use super::prefill::for_each_kernel;
use super::untrusted::expect_nan_in;
use crate::case::{
    Bias, BiasPattern, Case, Mask, MaskPattern, Rules, Scores, Sinks, Statistics, Storage, Values,
};
use crate::harness::{Harness, describe, expect_prefill};
use crate::outputs::{Outputs, expect_same_bits};
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{
    any_statistics, bounded, masked, prefill_cases, prefill_storage, scored,
    sometimes_biased_or_masked, sometimes_packed,
};

checks! { "prefill_splits":
    each_kernel_splits,
    each_key_counts_once,
    ragged_and_empty_sequences,
    queries_that_are_not_packed,
    some_splits_have_no_keys,
    every_score_option,
    a_bad_page_spoils_its_sequence,
    reruns_give_the_same_bits,
    a_graph_follows_the_lengths: Capture,
    random_cases,
}

/// Chunks with these counts of queries and keys. They are packed, or so little work would go to decode.
fn chunks(sequences: &[(usize, usize)]) -> Case {
    Case { group: 1, storage: Storage::Dense, ..step(sequences) }
}

/// 70 rows over a long context.
fn chunk(keys: usize) -> Case {
    chunks(&[(70, keys)])
}

/// Whether the last run wrote behind the header more than the table that describes its splits.
fn has_split(run: &Run) -> Result<bool> {
    let mut body = vec![0; run.workspace.bytes() - Workspace::HEADER_BYTES];
    run.workspace.buffer().read_at(Workspace::HEADER_BYTES, &mut body)?;
    Ok(body.iter().filter(|&&byte| byte != 0xff).count() > 16 << 10)
}

/// Holds a case to the accuracy rule on a whole GPU, where prefill must split it.
fn verify_split(harness: &Harness, case: &Case) -> Result<Outputs> {
    let verify = || {
        let (device, sample) = (harness.widest_device(), Sample::new(case)?);
        expect_prefill(device, case)?;
        let mut run = Run::new(device, &sample)?;
        let outputs = run.once()?;
        ensure!(has_split(&run)?, "its keys were not split");
        outputs.judge(&sample)?;
        Ok(outputs)
    };
    verify().with_context(|| describe(case))
}

fn each_kernel_splits(harness: &Harness) -> Result<()> {
    let dtypes = [DType::Bf16, DType::F16].into_iter().cycle();
    let cases = for_each_kernel(chunk(1050)).chain([chunk(1050).with_e4m3_cache()]);
    cases.zip(dtypes).try_for_each(|(case, dtype)| {
        verify_split(harness, &Case { dtype, wants: Statistics::ALL, ..case }).map(drop)
    })
}

/// With equal weights, a tile that two splits read, or none, moves the LSE.
fn each_key_counts_once(harness: &Harness) -> Result<()> {
    let window = Rules { left: Some(1100), ..Rules::causal() };
    let (scores, values) = (Scores::Equal, Values::Index);
    for rules in [Rules::default(), Rules::causal(), window, Rules { prefix: 300, ..window }] {
        let case = Case { dtype: DType::F16, scores, values, rules, group: 3, ..chunk(2000) };
        verify_split(harness, &case)?;
    }
    Ok(())
}

/// The split sequences lie past the first 32, which the scheduler reads at once.
fn ragged_and_empty_sequences(harness: &Harness) -> Result<()> {
    let short = (0..36).map(|index| [(0, 5), (1, 9), (0, 0), (20, 20)][index % 4]);
    let sequences: Vec<_> = short.chain([(40, 2500), (1, 300), (17, 0), (25, 1300)]).collect();
    let sinks = Some(Sinks::Random(HeadValues::PerSequenceAndHead));
    verify_split(harness, &Case { sinks, kv_heads: 2, ..step(&sequences).with_dim(40) })?;
    verify_split(harness, &chunks(&[(70, 0), (70, 1500), (70, 70), (70, 1100)])).map(drop)
}

fn queries_that_are_not_packed(harness: &Harness) -> Result<()> {
    let case =
        Case { q_len: 96, kv_heads: 2, group: 8, lengths: vec![2100, 300], ..Case::of_dim(64) };
    verify_split(harness, &Case { rules: Rules::causal(), ..case }).map(drop)
}

/// A prompt's first rows, and rows under a mask, have fewer tiles than their sequence has splits.
fn some_splits_have_no_keys(harness: &Harness) -> Result<()> {
    verify_split(harness, &chunks(&[(1300, 1300)]).with_dim(32))?;
    let mask = Some(Mask::new(MaskPattern::Documents(100)));
    verify_split(harness, &Case { mask, ..chunks(&[(300, 1500)]) }).map(drop)
}

fn every_score_option(harness: &Harness) -> Result<()> {
    let case = Case {
        bias: Some(Bias::new(BiasType::F32, BiasPattern::Hidden)),
        mask: Some(Mask::new(MaskPattern::Hidden)),
        softcap: Some(5.0),
        slopes: Some(HeadValues::PerHead),
        sinks: Some(Sinks::Random(HeadValues::PerHead)),
        wants: Statistics::ALL,
        ..chunk(1200)
    };
    verify_split(harness, &case)?;
    verify_split(harness, &Case { scores: Scores::Levels, scale: Some(1e20), ..chunk(1200) })
        .map(drop)
}

fn a_bad_page_spoils_its_sequence(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), ..chunks(&[(70, 1280); 2]) };
    for entry in [0, 41, 79] {
        let mut sample = Sample::new(&case)?;
        sample.page_table.iter_mut().for_each(|table| table[80 + entry] = -1);
        expect_nan_in(harness.widest_device(), &sample, &[1])?;
    }
    Ok(())
}

fn reruns_give_the_same_bits(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&chunks(&[(70, 1900), (70, 1100)]))?;
    let outputs = |order| Run::new(harness.device_ordered_by(5, order), &sample)?.once();
    expect_same_bits(outputs(1)?.rows(), outputs(2)?.rows())
}

/// One launch splits or not as each replay's lengths call for.
fn a_graph_follows_the_lengths(harness: &Harness) -> Result<()> {
    let case = |keys| Case { min_capacity: 2048, ..chunk(keys) };
    let mut run = Run::new(harness.widest_device(), &Sample::new(&case(100))?)?;
    let graph = run.capture()?;
    for (keys, is_split) in [(100, false), (2000, true), (1000, true), (70, true)] {
        let sample = Sample::new(&case(keys))?;
        run.buffers.refill(&sample)?;
        run.replay(&graph)?.judge(&sample)?;
        // Once partial results have been written, they stay.
        ensure!(has_split(&run)? == is_split, "with {keys} keys");
    }
    Ok(())
}

fn random_cases(harness: &Harness) -> Result<()> {
    let long = |cases: BoxedStrategy<Case>| {
        (cases, 1024usize..harness.sized(2000, 20_000))
            .prop_map(|(mut case, keys)| {
                case.lengths[0] = keys;
                Case { splits: Splits::Balanced, kv_heads: case.kv_heads.min(2), ..case }
            })
            .boxed()
    };
    let layers = [sometimes_packed, prefill_storage, bounded, masked, scored, any_statistics];
    let cases = layers.iter().fold(long(prefill_cases(&[])), |cases, layer| layer(cases));
    harness.verify_all_heavy(sometimes_biased_or_masked(cases))
}
