//! The launches of a run, and the ways to join split keys that only some shapes take. Each check
//! of a way also makes sure that its cases take it.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fmha::{DType, Device, HeadValues, Splits};
use fmha_driver::{Launch, Pdl};

use super::lists::at_each_width;
use super::mixed::step;
use crate::case::{Case, Mask, MaskPattern, Rules, Sinks, Statistics, Storage};
use crate::harness::{Harness, describe, is_portable};
use crate::run::Run;
use crate::sample::Sample;
use crate::spy::{Call, Spy};

checks! { "launches":
    a_batch_of_few_rows_takes_one,
    clusters_join_ragged_sequences: NotPortable,
    a_second_joins_many_rows,
    a_second_joins_ragged_and_empty_sequences,
    a_second_adds_sinks_once,
    a_second_writes_narrow_values,
    a_prompt_takes_one,
    a_mixed_step_takes_two,
    wide_and_sparse_runs_only_launch,
    pdl_can_be_turned_off,
    clusters_are_no_larger_than_the_driver_allows: NotPortable,
    a_workspace_waits_for_its_last_stream,
    a_graph_has_a_header_of_its_own: Capture,
}

const DTYPES: [DType; 2] = [DType::Bf16, DType::F16];

/// What a plan's first run launches on a device like this one. Any allocation, copy, wait or load
/// is an error, since it would break a capture.
fn launches(device: &Device, sample: &Sample) -> Result<Vec<Launch>> {
    launches_under(Spy::like(device), true, sample)
}

fn launches_under(spy: Spy, pdl: bool, sample: &Sample) -> Result<Vec<Launch>> {
    let spy = Arc::new(spy);
    let mut run = Run::new(&spy.device().with_pdl(pdl), sample)?;
    spy.take_calls();
    // Captured, so that nothing has to be emulated.
    let _graph = run.capture()?;
    let mut launches = Vec::new();
    for call in spy.take_calls() {
        match call {
            Call::Launch(launch) => launches.push(launch),
            Call::Other("begin_capture" | "end_capture" | "encode_tensor_map") => {}
            Call::Other(name) => bail!("a run called {name}"),
        }
    }
    Ok(launches)
}

/// Holds a case to the accuracy rule on a whole GPU, where its launches must be as `expected`.
fn verify(harness: &Harness, case: &Case, expected: impl Fn(&[Launch]) -> bool) -> Result<()> {
    let verify = || {
        let (device, sample) = (harness.widest_device(), Sample::new(case)?);
        let launches = launches(device, &sample)?;
        ensure!(expected(&launches), "a run made the launches {launches:?}");
        Run::verified(device, &sample).map(drop)
    };
    verify().with_context(|| describe(case))
}

fn a_batch_of_few_rows_takes_one(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        for splits in [Splits::Balanced, Splits::Fixed(3), Splits::BatchInvariant] {
            let case = Case { storage, splits, lengths: vec![400, 9], ..Case::default() };
            verify(harness, &case, |launches| launches.len() == 1)?;
        }
    }
    Ok(())
}

/// Some blocks of a cluster get no tile, and with three rows, some have no row to join.
fn clusters_join_ragged_sequences(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        for (dtype, dim, group) in [(DType::Bf16, 128, 3), (DType::F16, 64, 16)] {
            let case = Case {
                dtype,
                storage,
                group,
                sinks: Some(Sinks::Random(HeadValues::PerHead)),
                lengths: vec![1000, 0, 1, 129, 513],
                ..Case::of_dim(dim)
            };
            verify(harness, &case, |launches| matches!(launches, [only] if only.cluster > 1))?;
        }
    }
    Ok(())
}

/// Few sequences of many rows, with room for so many keys that each is planned in many pieces.
fn many_rows(dim: usize) -> Case {
    Case {
        q_len: 3,
        group: 16,
        rules: Rules::causal(),
        min_capacity: 4096,
        lengths: vec![1100],
        ..Case::of_dim(dim)
    }
}

fn verify_in_two_launches(harness: &Harness, case: Case) -> Result<()> {
    DTYPES.into_iter().try_for_each(|dtype| {
        verify(harness, &Case { dtype, ..case.clone() }, |launches| launches.len() == 2)
    })
}

fn a_second_joins_many_rows(harness: &Harness) -> Result<()> {
    let in_two_blocks = Case { q_len: 5, kv_heads: 2, wants: Statistics::NONE, ..many_rows(64) };
    let in_a_narrow_block = Case { q_len: 1, min_capacity: 32_768, ..many_rows(128) };
    let cases = [64, 128, 192, 256].map(many_rows).into_iter();
    cases
        .chain([in_two_blocks, in_a_narrow_block])
        .try_for_each(|case| verify_in_two_launches(harness, case))
}

/// A sequence of one tile is never cut, and one shorter than `q_len` has queries that see no key.
fn a_second_joins_ragged_and_empty_sequences(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        for lengths in [vec![0, 900, 2], vec![257, 0], vec![0, 0]] {
            verify_in_two_launches(harness, Case { storage, lengths, ..many_rows(64) })?;
        }
    }
    Ok(())
}

fn a_second_adds_sinks_once(harness: &Harness) -> Result<()> {
    for shape in [HeadValues::PerHead, HeadValues::PerSequenceAndHead] {
        let (sinks, lengths) = (Some(Sinks::Random(shape)), vec![700, 0, 30]);
        verify_in_two_launches(harness, Case { sinks, lengths, ..many_rows(64) })?;
    }
    Ok(())
}

/// The partial results are as wide as the kernel's tiles, and the output is not.
fn a_second_writes_narrow_values(harness: &Harness) -> Result<()> {
    for (head_dim, value_dim) in [(64, 8), (72, 72), (192, 128)] {
        verify_in_two_launches(harness, Case { value_dim, ..many_rows(head_dim) })?;
    }
    Ok(())
}

fn a_prompt_takes_one(harness: &Harness) -> Result<()> {
    Storage::EACH_FOR_PREFILL.into_iter().try_for_each(|storage| {
        verify(harness, &Case { storage, ..Case::prefill(150, 150) }, |launches| {
            launches.len() == 1
        })
    })
}

/// One serves its short sequences, and one the long ones. With PDL they run side by side.
fn a_mixed_step_takes_two(harness: &Harness) -> Result<()> {
    let case = step(&[(1, 300), (100, 100), (1, 20)]);
    let pdl = if is_portable(harness.device()) { Pdl::Off } else { Pdl::Independent };
    verify(harness, &Case { splits: Splits::Fixed(1), ..case }, |launches| {
        launches.iter().map(|launch| launch.pdl).eq([Pdl::Off, pdl])
    })
}

fn wide_and_sparse_runs_only_launch(harness: &Harness) -> Result<()> {
    let cases = [Case::mla(4), Case::sparse_mla(4, 20), Case::deepseek_v4(4, 4, Some(20))];
    (cases.into_iter().flat_map(at_each_width))
        .try_for_each(|case| verify(harness, &case, |launches| matches!(launches.len(), 1 | 2)))
}

fn pdl_can_be_turned_off(harness: &Harness) -> Result<()> {
    let mixed = Case { splits: Splits::Fixed(1), ..step(&[(1, 300), (100, 100)]) };
    let masked = Case { mask: Some(Mask::new(MaskPattern::OneIn(2))), ..Case::prefill(70, 200) };
    for case in [mixed, masked, many_rows(64)] {
        let (device, sample) = (harness.widest_device().with_pdl(false), Sample::new(&case)?);
        let launches = launches_under(Spy::like(&device), device.pdl(), &sample)?;
        let is_off = launches.len() == 2 && launches.iter().all(|launch| launch.pdl == Pdl::Off);
        ensure!(is_off, "a run made the launches {launches:?}");
        Run::verified(&device, &sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// As in a green context.
fn clusters_are_no_larger_than_the_driver_allows(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&Case { lengths: vec![1000], ..Case::of_dim(128) })?;
    for max_cluster in [8, 2, 1] {
        let mut spy = Spy::like(harness.widest_device());
        spy.max_cluster = max_cluster;
        let largest = launches_under(spy, true, &sample)?[0].cluster;
        ensure!(
            largest <= max_cluster && (largest > 2) == (max_cluster == 8),
            "clusters of {largest}"
        );
    }
    Ok(())
}

/// Even for one that the caller has dropped. Runs on one stream need no wait.
fn a_workspace_waits_for_its_last_stream(harness: &Harness) -> Result<()> {
    let spy = Arc::new(Spy::like(harness.narrow_device()));
    let device = spy.device();
    let mut run = Run::new(&device, &Sample::new(&Case::default())?)?;
    let waits =
        || spy.take_calls().iter().filter(|&&call| call == Call::Other("order_streams")).count();
    run.launch().and_then(|()| run.launch())?;
    ensure!(waits() == 0, "runs on one stream waited");
    run.stream = device.stream()?.into();
    run.launch().and_then(|()| run.launch())?;
    ensure!(waits() == 1, "a change of stream did not wait once");
    Ok(())
}

/// The whole workspace is spoilt then, as a graph's memory pool may leave it.
fn a_graph_has_a_header_of_its_own(harness: &Harness) -> Result<()> {
    let split = Case { splits: Splits::Fixed(3), lengths: vec![700], ..Case::default() };
    for case in [split, Case::prefill(700, 70)] {
        let (device, sample) = (harness.narrow_device(), Sample::new(&case)?);
        let mut run = Run::new(device, &sample)?;
        // SAFETY: the stream is live, and the device outlives the graph.
        let header = || unsafe { device.graph_header(run.stream.as_raw()) };
        ensure!(header()?.is_none(), "a stream that does not capture got a header");
        let graph = run.stream.capture(|| {
            let mut pointers = run.pointers();
            pointers.workspace_header = header()?.unwrap_or(1);
            assert_eq!(header()?, Some(pointers.workspace_header));
            // SAFETY: the run owns all this memory.
            unsafe { run.plan.run_raw(run.stream.as_raw(), &pointers) }
        })?;
        for _ in 0..2 {
            // SAFETY: no run uses the workspace's own header, and the graph uses what the run owns.
            unsafe {
                run.workspace.buffer_mut().fill(.., 0xff)?;
                graph.replay(&*run.stream)?;
            }
            run.stream.synchronize()?;
            run.buffers.take_outputs(run.plan.problem())?.judge(&sample)?;
        }
    }
    Ok(())
}
