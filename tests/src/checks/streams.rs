//! Runs among other work: graphs, shared workspaces, busy streams and threads.

use std::rc::Rc;
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use fmha::Splits;

use super::mixed::step;
use crate::buffers::{Buffers, DeviceTensor, Rows};
use crate::case::{Case, Rules, Scores, Storage};
use crate::harness::{Harness, describe};
use crate::outputs::expect_same_bits;
use crate::run::{Run, expect_zero_header, spoilt_workspace};
use crate::sample::Sample;

checks! { "streams":
    graph_follows_changed_lengths: Capture,
    graph_follows_changed_lists_and_pools: Capture,
    graph_follows_changed_queries: Capture,
    each_output_feeds_the_next_run: Capture,
    all_kinds_of_call_share_a_workspace,
    two_streams_share_a_workspace,
    planning_does_not_race_with_running,
    two_threads_on_two_streams,
}

/// Long enough that several blocks share a sequence, and so use the workspace.
fn split_case(harness: &Harness, seed: u64) -> Case {
    Case {
        kv_heads: 2,
        storage: Storage::paged(16),
        seed,
        lengths: vec![harness.sized(900, 9000), 70],
        ..Case::of_dim(128)
    }
}

/// Several blocks of rows, which a prefill kernel shares out through the workspace.
fn prefill_case(harness: &Harness, seed: u64) -> Case {
    Case { kv_heads: harness.sized(1, 8), seed, ..Case::prefill(200, 250) }
}

/// The page table changes with the lengths.
fn graph_follows_changed_lengths(harness: &Harness) -> Result<()> {
    let decode = [Splits::Balanced, Splits::Fixed(3), Splits::BatchInvariant].map(|s| (2, s));
    for storage in Storage::EACH {
        for (q_len, splits) in decode.into_iter().chain([(17, Splits::Fixed(1))]) {
            let rules = Rules::causal();
            let case =
                Case { q_len, storage, splits, rules, min_capacity: 4096, ..Case::default() };
            verify_replays(harness, &case)?;
        }
    }
    Ok(())
}

/// The lists, and the pool's entries and page table, change with the lengths too.
fn graph_follows_changed_lists_and_pools(harness: &Harness) -> Result<()> {
    let (top_k, min_capacity) = harness.sized((70, 400), (1024, 8192));
    let wide = [Case::mla(4), Case::sparse_mla(4, top_k), Case::deepseek_v4(4, 4, Some(top_k))];
    let narrow =
        [Case::sparse_mla(4, top_k), Case::deepseek_v4(4, 4, None)].map(|case| case.with_dim(64));
    (wide.into_iter().chain(narrow))
        .try_for_each(|case| verify_replays(harness, &Case { min_capacity, ..case }))
}

/// Captures a run on short sequences, and replays it on other data up to the case's capacity.
fn verify_replays(harness: &Harness, case: &Case) -> Result<()> {
    let short = Sample::new(&Case { lengths: vec![16, 16], ..case.clone() })?;
    let mut run = Run::new(harness.device(), &short)?;
    let graph = run.capture()?;
    let most = case.min_capacity;
    for (seed, lengths) in (1..).zip([[most, 1], [0, most / 3], [16, 16]]) {
        let case = Case { seed, lengths: lengths.into(), ..case.clone() };
        let sample = Sample::new(&case)?;
        run.buffers.refill(&sample)?;
        run.replay(&graph)?.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// A launch on any stream but the caller's would run at once, and be missing from the graph.
fn graph_follows_changed_queries(harness: &Harness) -> Result<()> {
    for case in [split_case, prefill_case] {
        let mut sample = Sample::new(&case(harness, 1))?;
        let mut run = Run::new(harness.device(), &sample)?;
        let graph = run.capture()?;
        ensure!(run.finish()?.is_untouched(), "the kernel ran during the capture");

        sample.q = Sample::new(&case(harness, 2))?.q;
        run.buffers.refill(&sample)?;
        let replayed = run.replay(&graph)?;
        replayed.judge(&sample)?;
        expect_same_bits(replayed.rows(), run.once()?.rows())?;
    }
    Ok(())
}

/// A kernel may start before the one ahead of it ends, but must wait before it reads Q.
fn each_output_feeds_the_next_run(harness: &Harness) -> Result<()> {
    let mixed = step(&[(1, 300), (100, 100), (2, 70)]);
    for case in [split_case(harness, 0), prefill_case(harness, 0), mixed] {
        // Sharp scores keep each output about as large as V, and sensitive to its query.
        let case = Case { scores: Scores::Peaked, scale: Some(1.0), ..case };
        verify_chain(harness, &case).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn verify_chain(harness: &Harness, case: &Case) -> Result<()> {
    let sample = Sample::new(case)?;
    let (device, layers) = (harness.device(), harness.sized(4, 200));
    let start = || -> Result<Run> {
        let mut run = Run::new(device, &sample)?;
        // Q and the output will trade places, so both need the output's guard.
        let mut buffer = device.zeros(run.buffers.out.buffer.len())?;
        buffer.write_at(0, &sample.q.buffer)?;
        run.buffers.q = Rows::Of16(DeviceTensor { buffer, lead: 0 });
        Ok(run)
    };
    let queue = |run: &mut Run, wait: bool| -> Result<()> {
        for _ in 0..layers {
            run.launch()?;
            let Rows::Of16(q) = &mut run.buffers.q else { bail!("Q is not of the output's type") };
            std::mem::swap(q, &mut run.buffers.out);
            if wait {
                run.stream.synchronize()?;
            }
        }
        Ok(run.launch()?)
    };

    let mut stepwise = start()?;
    queue(&mut stepwise, true)?;
    let expected = stepwise.finish()?;
    let mut values = expected.rows().flat_map(|row| expected.values(row));
    ensure!(values.all(f32::is_finite), "the chain gave a value that is not finite");

    let mut queued = start()?;
    queue(&mut queued, false)?;
    expect_same_bits(expected.rows(), queued.finish()?.rows()).context("back to back")?;

    let mut captured = start()?;
    let graph = Rc::clone(&captured.stream).capture(|| queue(&mut captured, false))?;
    expect_same_bits(expected.rows(), captured.replay(&graph)?.rows()).context("in a graph")
}

/// Samples that lay the workspace out differently.
fn unlike_samples(harness: &Harness) -> Result<Vec<Sample>> {
    let other =
        Case { q_len: 5, splits: Splits::Fixed(5), lengths: vec![30, 700, 400], ..Case::default() };
    let mixed = step(&[(1, 700), (60, 60), (3, 90)]);
    let wide = Case { splits: Splits::Fixed(2), lengths: vec![70], ..Case::mla(4) };
    [split_case(harness, 0), prefill_case(harness, 0), other, mixed, wide]
        .iter()
        .map(Sample::new)
        .collect()
}

fn all_kinds_of_call_share_a_workspace(harness: &Harness) -> Result<()> {
    verify_sharing(harness, 1)
}

/// Nothing but the workspace orders them.
fn two_streams_share_a_workspace(harness: &Harness) -> Result<()> {
    verify_sharing(harness, 2)
}

/// Unlike runs take so many streams in turn.
fn verify_sharing(harness: &Harness, streams: usize) -> Result<()> {
    let (device, samples) = (harness.device(), unlike_samples(harness)?);
    let mut runs =
        samples.iter().map(|sample| Run::new(device, sample)).collect::<Result<Vec<_>>>()?;
    let bytes = runs.iter().map(|run| run.plan.workspace_bytes()).fold(0, usize::max);
    let streams = (0..streams).map(|_| device.stream()).collect::<fmha::Result<Vec<_>>>()?;
    let mut workspace = spoilt_workspace(device, bytes)?;
    for _ in 0..harness.sized(2, 50) {
        for (run, stream) in runs.iter_mut().zip(streams.iter().cycle()) {
            run.plan.run(stream, run.buffers.tensors(), &mut workspace)?;
        }
    }
    workspace.synchronize()?;
    expect_zero_header(&mut workspace)?;
    runs.iter_mut().zip(&samples).try_for_each(|(run, sample)| run.finish()?.judge(sample))
}

/// A plan made, or dropped, while another's runs are queued changes nothing that they read.
fn planning_does_not_race_with_running(harness: &Harness) -> Result<()> {
    let (device, samples) = (harness.device(), unlike_samples(harness)?);
    let stream = device.stream()?;
    let stage = |sample: &Sample| -> Result<_> {
        let bytes = device.plan(&sample.problem)?.workspace_bytes();
        Ok((Buffers::new(device, sample)?, spoilt_workspace(device, bytes)?))
    };
    let mut staged = samples.iter().map(stage).collect::<Result<Vec<_>>>()?;
    for ((buffers, workspace), sample) in staged.iter_mut().zip(&samples) {
        let plan = device.plan(&sample.problem)?;
        for _ in 0..harness.sized(2, 200) {
            plan.run(&stream, buffers.tensors(), workspace)?;
        }
    }
    stream.synchronize()?;
    for ((buffers, _), sample) in staged.iter_mut().zip(&samples) {
        buffers.take_outputs(&sample.problem)?.judge(sample)?;
    }
    Ok(())
}

/// The threads share one plan. Each has its own data, stream and workspace.
fn two_threads_on_two_streams(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let samples = [Sample::new(&split_case(harness, 1))?, Sample::new(&split_case(harness, 2))?];
    let plan = device.plan(&samples[0].problem)?;
    let (rounds, burst) = harness.sized((2, 1), (20, 25));
    let work = |sample: &Sample| -> Result<()> {
        let mut run = Run::new(device, sample)?;
        let first = run.once()?;
        first.judge(sample)?;
        for _ in 0..rounds {
            for _ in 0..burst {
                plan.run(&*run.stream, run.buffers.tensors(), &mut run.workspace)?;
            }
            expect_same_bits(first.rows(), run.finish()?.rows())?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| work(&samples[1]));
        work(&samples[0])?;
        other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
