//! One plan for all of a server's steps: smaller buffers, fewer SMs, and the helper that lays a step out.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fmha::{Append, Cache, Copies, DType, Step, StepLimits, Tensors, f16};
use proptest::prelude::*;

use super::invalid::expect_refused;
use crate::SetIfSome;
use crate::buffers::{Buffers, GUARD};
use crate::case::{Case, Rules, Storage};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;
use crate::spy::{Call, Spy};
use crate::strategies::{
    masked, prefill_storage, scored, some_of_them_long, sometimes_biased_or_masked,
    sometimes_packed,
};

checks! { "steps":
    a_plan_serves_smaller_buffers,
    a_step_larger_than_its_plan_is_refused,
    an_sm_budget_plans_as_for_a_smaller_gpu,
    one_graph_serves_prompts_trees_and_tokens: Capture,
    the_helper_refuses_what_passes_its_limits,
}

fn a_plan_serves_smaller_buffers(harness: &Harness) -> Result<()> {
    let cases = some_of_them_long(&[
        sometimes_packed,
        prefill_storage,
        masked,
        scored,
        sometimes_biased_or_masked,
    ]);
    let more = || prop_oneof![1 => Just(0), 3 => 1..40usize, 1 => 40..400usize];
    harness.for_all(
        (cases, [more(), more(), more()], any::<bool>()),
        |(case, [sequences, tokens, keys], is_csr)| {
            let mut sample = Sample::new(case)?;
            if *is_csr && matches!(case.storage, Storage::Paged(_)) {
                sample = sample.into_csr(case, None)?;
            }
            let (problem, mut width) = (&sample.problem, None);
            let cache = match problem.cache() {
                // A table with gaps has its stride in the plan, and cannot be wider than that.
                Cache::Paged { pages, page_size, table_width, .. }
                    if problem.page_table_stride() == Some(table_width) =>
                {
                    width = Some(table_width);
                    Cache::paged(pages, page_size, table_width + keys)
                }
                Cache::Csr { pages, page_size, entries, .. } => {
                    Cache::csr(pages, page_size, entries + keys)
                }
                Cache::Packed { tokens, .. } => Cache::packed(tokens + keys),
                cache => cache,
            };
            let larger = (case.problem_over(cache).with_batch(problem.batch() + sequences))
                .with_max_kv_len(problem.max_kv_len())
                .set(
                    problem.packed_queries().map(|packed| packed + tokens),
                    fmha::Problem::with_packed_queries,
                );

            let device = harness.device_for(case.seed);
            let mut run = Run::with_buffers(device, &larger, Buffers::new(device, &sample)?)?;
            let out = run.buffers.out.buffer.to_vec()?;
            run.buffers.out.buffer = device.upload(&out[GUARD..])?;
            let tensors = run.buffers.tensors().set(width, Tensors::table_width);
            run.plan.check(&tensors)?;
            run.plan.run(&*run.stream, tensors, &mut run.workspace)?;
            run.buffers.take_outputs(problem)?.judge(&sample)?;
            crate::run::expect_zero_header(&mut run.workspace)
        },
    )
}

fn a_step_larger_than_its_plan_is_refused(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![40, 20], ..Case::default() };
    let mut run = Run::new(harness.device(), &Sample::new(&case)?)?;
    let tensors = run.buffers.tensors().table_width(4);
    expect_refused(run.plan.run(&*run.stream, tensors, &mut run.workspace), "table_width")?;
    let mut pointers = run.pointers();
    pointers.step.batch = Some(3);
    // SAFETY: the run is refused, and its tensors are alive.
    expect_refused(unsafe { run.plan.run_raw(run.stream.as_raw(), &pointers) }, "batch")
}

fn an_sm_budget_plans_as_for_a_smaller_gpu(harness: &Harness) -> Result<()> {
    let whole = harness.widest_device();
    expect_refused(whole.with_sm_budget(0), "sm_budget")?;
    expect_refused(whole.with_sm_budget(whole.info().sm_count + 1), "sm_budget")?;
    let base = Case {
        storage: Storage::paged(16),
        rules: Rules::causal(),
        kv_heads: 2,
        ..Case::default()
    };
    let mixed = base.clone().with_packed(&[(1, 900), (100, 300), (3, 70)]);
    for case in [Case { lengths: vec![2000, 300], ..base }, mixed, Case::mla(16)] {
        let sample = Sample::new(&case)?;
        Run::verified(&whole.with_sm_budget(5)?, &sample).with_context(|| describe(&case))?;
        let launches = |like: &fmha::Device| -> Result<Vec<Call>> {
            let spy = Arc::new(Spy::like(like));
            let mut run = Run::new(&spy.device().with_sm_budget(5)?, &sample)?;
            spy.take_calls();
            run.launch()?;
            Ok(spy
                .take_calls()
                .into_iter()
                .filter(|call| matches!(call, Call::Launch(_)))
                .collect())
        };
        let (found, expected) =
            (launches(whole)?, launches(&crate::harness::emulator_like(whole, 5)?)?);
        ensure!(found == expected, "it launched {found:?}, not {expected:?}");
    }
    Ok(())
}

const LIMITS: StepLimits =
    StepLimits { pages: 9, page_size: 4, sequences: 3, tokens: 24, max_kv_len: 30, tree: 5 };

/// With equal scores, each token's output is the mean of the values that it sees.
fn one_graph_serves_prompts_trees_and_tokens(harness: &Harness) -> Result<()> {
    const DIM: usize = 32;
    const PAGES: [&[u32]; 2] = [&[7, 2, 5], &[0, 8, 3, 1, 6]];
    let (device, problem) = (harness.device(), LIMITS.problem(DType::F16, 1, DIM));
    let (plan, appender, copier) =
        (device.plan(&problem)?, device.appender(&problem)?, device.copier(&problem)?);
    let (stream, mut workspace) = (device.stream()?, device.workspace(plan.workspace_bytes())?);
    let half = problem.sizes()?.k;
    let (mut pool, zeros) =
        (device.upload(&vec![f16::NAN; 2 * half])?, device.zeros::<f16>(LIMITS.tokens * DIM)?);
    let (mut values, mut out) =
        (device.zeros::<f16>(zeros.len())?, device.zeros::<f16>(zeros.len())?);
    let (mut words, mut pairs) = (device.zeros::<i32>(LIMITS.words())?, device.zeros::<i64>(4)?);
    let graph = stream.capture(|| {
        let index = LIMITS.index(&words);
        copier.run(&stream, Copies::of_slots(2, &pairs).pool(&mut pool, half))?;
        appender.run(
            &stream,
            Append::of(LIMITS.tokens)
                .new_k(&zeros)
                .new_v(&values)
                .pool(&mut pool, half)
                .step(index),
        )?;
        let tensors = Tensors::new(&zeros, &pool, pool.view().offset(half), &mut out).step(index);
        plan.run(&stream, tensors.tail_mask(index.tail_mask), &mut workspace)
    })?;
    let mut run = |step: &Step, copies: &[[i64; 2]], new: &[f32], means: &[f32]| -> Result<()> {
        words.write_at(0, step.words())?;
        pairs.fill(.., -1)?;
        pairs.write_at(0, copies.as_flattened())?;
        values.write_at(
            0,
            new.iter().map(|&value| [f16::from_f32(value); DIM]).collect::<Vec<_>>().as_flattened(),
        )?;
        // SAFETY: all that the graph uses is still alive.
        unsafe { graph.replay(&stream) }?;
        let found: Vec<_> =
            out.to_vec()?.iter().step_by(DIM).take(means.len()).map(|it| it.to_f32()).collect();
        ensure!(found == means, "a step gave {found:?}, not {means:?}");
        Ok(())
    };

    let mut step = Step::new(LIMITS)?;
    step.push(PAGES[0], 0..3)?;
    step.push(PAGES[1], 0..17)?;
    run(
        &step,
        &[],
        &[[0.0, 2.0, 4.0].as_slice(), &[5.0; 17]].concat(),
        &[[0.0, 1.0, 2.0].as_slice(), &[5.0; 17]].concat(),
    )?;

    step.clear();
    step.push(PAGES[1], 17..18)?;
    step.push_tree(PAGES[0], 3, &[None, Some(0), Some(0), Some(2)])?;
    run(&step, &[], &[23.0, 6.0, 8.0, 13.0, 11.0], &[6.0, 3.0, 4.0, 5.0, 6.0])?;
    let positions = &step.words()[3 * LIMITS.sequences + 2..][..5];
    ensure!(positions == [17, 3, 4, 4, 5], "the positions are {positions:?}");

    let accepted = step.accept(1, &[0, 2, 3])?;
    step.clear();
    step.push(PAGES[0], 6..7)?;
    run(&step, &accepted, &[13.0], &[7.0])
}

fn the_helper_refuses_what_passes_its_limits(_: &Harness) -> Result<()> {
    let mut step = Step::new(LIMITS)?;
    step.push(&[0; 5], 0..20)?;
    let before = step.words().to_vec();
    expect_refused(step.push(&[1], 3..5), "the end of positions")?;
    expect_refused(step.push(&[1; 9], 30..31), "the end of positions")?;
    expect_refused(step.push(&[1, 2], 0..5), "the step's count of tokens")?;
    expect_refused(step.push(&[9], 0..1), "a page")?;
    expect_refused(step.push_tree(&[1, 2], 0, &[None; 6]), "parents")?;
    expect_refused(step.push_tree(&[1], 0, &[None, Some(1)]), "parents")?;
    expect_refused(step.accept(0, &[2, 1]), "drafts")?;
    expect_refused(step.accept(1, &[0]), "sequence")?;
    ensure!(step.words() == before, "a refusal changed the step");
    step.push(&[], 0..0)?;
    step.push(&[], 0..0)?;
    expect_refused(step.push(&[], 0..0), "the step's count of sequences")
}
