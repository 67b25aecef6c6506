//! Bad arguments on the host: each gets a typed error that names it, and nothing panics.

use anyhow::{Context, Result, bail, ensure};
use fmha::{
    Buffer, Cache, DType, Device, Element, Error, HeadValues, Problem, Splits, Strides, Tensors,
    TransposedStrides, f16,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use crate::buffers::Buffers;
use crate::case::{Case, Sinks, Storage};
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::{POISON, Sample};

checks! { "invalid":
    bad_problems_are_refused_by_name,
    extreme_problems_are_refused_or_run,
    bad_tensors_are_refused_by_name,
    wrong_element_type_is_refused,
    small_workspace_is_refused,
}

/// Problems with tensors up to this many elements are run as well as planned.
const MAX_ELEMENTS_TO_RUN: usize = 1 << 16;
const MAX_WORKSPACE_TO_RUN: usize = 64 << 20;

/// Checks that a call failed with an error that names `argument`.
pub fn expect_refused<T>(result: fmha::Result<T>, argument: &str) -> Result<()> {
    let Err(error) = result else { bail!("a bad {argument} was accepted") };
    ensure!(blamed(&error) == Some(argument), "a bad {argument} gave: {error}");
    Ok(())
}

fn blamed(error: &Error) -> Option<&'static str> {
    match *error {
        Error::InvalidArgument { argument, .. }
        | Error::Unsupported { argument, .. }
        | Error::TooSmall { argument, .. }
        | Error::WrongDevice { argument, .. } => Some(argument),
        _ => None,
    }
}

fn bad_problems_are_refused_by_name(harness: &Harness) -> Result<()> {
    let with_cache = |cache| Problem::new(DType::Bf16, 8, 64, cache).with_batch(2);
    let good = || with_cache(Cache::dense(100));
    let unaligned = Strides::new(1 << 20, 1028, 64);
    let problems = [
        ("heads", Problem::new(DType::Bf16, 0, 64, Cache::dense(100))),
        ("head_dim", Problem::new(DType::Bf16, 8, 60, Cache::dense(100))),
        ("value_dim", good().with_value_dim(264)),
        ("kv_heads", good().with_kv_heads(3)),
        ("kv_heads", good().with_kv_heads(0)),
        ("batch", good().with_batch(usize::MAX)),
        ("max_len", with_cache(Cache::dense(1 << 30))),
        ("page_size", with_cache(Cache::paged(4, 0, 2))),
        ("v_transposed", with_cache(Cache::paged(4, 16, 2)).with_v_transposed(true)),
        ("q_strides", good().with_q_strides(unaligned)),
        ("k_strides", good().with_k_strides(unaligned)),
        ("v_strides", good().with_v_strides(unaligned)),
        ("out_strides", good().with_out_strides(Strides::new(512, 512, 8))),
        ("scale", good().with_scale(f32::NAN)),
        ("softcap", good().with_softcap(-1.0)),
        ("chunk", good().with_chunk(0)),
        ("splits", good().with_splits(Splits::Fixed(0))),
    ];
    let device = harness.device();
    device.supports(&good())?;
    for (argument, problem) in problems {
        expect_refused(device.supports(&problem), argument)?;
        expect_refused(device.plan(&problem), argument)?;
    }
    Ok(())
}

/// A sound problem with a few of its numbers at the edges of their types.
fn extreme_problem() -> impl Strategy<Value = Problem> {
    let setters: Vec<fn(Problem, usize) -> Problem> = vec![
        Problem::with_batch,
        Problem::with_q_len,
        Problem::with_kv_heads,
        Problem::with_value_dim,
        Problem::with_chunk,
        Problem::with_prefix,
        Problem::with_page_table_stride,
        |problem, n| problem.with_window(Some(n), Some(n)),
        |problem, n| problem.with_splits(Splits::Fixed(n)),
        |problem, _| problem.with_splits(Splits::BatchInvariant),
        |problem, n| problem.with_scale(f32::from_bits(n as u32)),
        |problem, n| problem.with_softcap(f32::from_bits(n as u32)),
        |problem, n| problem.with_q_strides(Strides::new(n, n, n)),
        |problem, n| problem.with_k_strides(Strides::new(n, 0, n)),
        |problem, n| problem.with_v_strides(Strides::new(0, n, 0)),
        |problem, n| problem.with_out_strides(Strides::new(n, 4096, 256)),
        |problem, n| problem.with_v_transposed_strides(TransposedStrides::new(n, 0, n)),
    ];
    let extreme = || {
        let power = select(&[0, 3, 8, 16, 29, 30, 31, 32, 38, 39, 63][..]);
        let near_power = (power, 0..3usize).prop_map(|(power, step)| (1 << power) - 1 + step);
        prop_oneof![8 => near_power, 1 => Just(usize::MAX)]
    };
    let mostly = |sound: usize| prop_oneof![4 => Just(sound), 1 => extreme()];
    let cache = prop_oneof![
        mostly(40).prop_map(Cache::dense),
        [mostly(4), mostly(16), mostly(3)]
            .prop_map(|[n, size, width]| Cache::paged(n, size, width)),
    ];
    (mostly(2), mostly(16), cache, vec((select(setters), extreme()), 0..3)).prop_map(
        |(heads, head_dim, cache, changes)| {
            let problem = Problem::new(DType::F16, heads, head_dim, cache);
            changes.into_iter().fold(problem, |problem, (set, value)| set(problem, value))
        },
    )
}

fn extreme_problems_are_refused_or_run(harness: &Harness) -> Result<()> {
    let device = harness.device();
    // Planning is cheap, so each case holds many problems.
    harness.for_all(vec(extreme_problem(), 1..40), |problems| {
        problems.iter().try_for_each(|problem| {
            let (supported, planned) = (device.supports(problem), device.plan(problem).map(drop));
            ensure!(supported == planned, "supports gave {supported:?}, but plan {planned:?}");
            match planned {
                Ok(()) => run_if_small(device, problem).with_context(|| format!("{problem:?}")),
                Err(error) if blamed(&error).is_some() => Ok(()),
                Err(error) => Err(error).context("the error names no argument"),
            }
        })
    })
}

/// Runs on tensors of zeros, which must give zeros.
fn run_if_small(device: &Device, problem: &Problem) -> Result<()> {
    let (plan, sizes) = (device.plan(problem)?, problem.sizes()?);
    let lengths = [sizes.q, sizes.k, sizes.v, sizes.out, sizes.page_table, sizes.kv_lens];
    if lengths.into_iter().any(|len| len > MAX_ELEMENTS_TO_RUN)
        || plan.workspace_bytes() > MAX_WORKSPACE_TO_RUN
    {
        return Ok(());
    }
    let [q, k, v] = [sizes.q, sizes.k, sizes.v].map(|len| device.zeros::<u16>(len));
    let (q, k, v) = (q?, k?, v?);
    let mut out = device.upload(&vec![POISON; sizes.out])?;
    let kv_lens = device.upload(&vec![20; sizes.kv_lens])?;
    let page_table = device.zeros::<i32>(sizes.page_table)?;
    let mut tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens);
    if problem.page_table_stride().is_some() {
        tensors = tensors.page_table(&page_table);
    }
    let stream = device.stream()?;
    plan.run(&stream, tensors, &mut device.workspace(plan.workspace_bytes())?)?;
    stream.synchronize()?;

    let zeros = out.to_vec()?.into_iter().filter(|&bits| f16::from_bits(bits) == f16::ZERO).count();
    let expected = sizes.lse * problem.value_dim();
    ensure!(zeros == expected, "{zeros} of {expected} output elements are zero");
    Ok(())
}

/// A sample that has every tensor.
fn full_sample() -> Result<Sample> {
    Sample::new(&Case {
        storage: Storage::paged(16),
        sinks: Some(Sinks::Constant(0.0)),
        slopes: Some(HeadValues::PerHead),
        lengths: vec![40, 20],
        ..Case::default()
    })
}

fn shorten<T: Element>(buffer: &mut Buffer<T>, len: usize) {
    *buffer = buffer.device().zeros(len - 1).expect("a smaller buffer fits");
}

fn bad_tensors_are_refused_by_name(harness: &Harness) -> Result<()> {
    let sample = full_sample()?;
    let sizes = sample.problem.sizes()?;
    type Spoil<'a> = &'a dyn Fn(&mut Buffers);
    let defects: [(&str, Spoil<'_>); 14] = [
        ("q", &|all| shorten(&mut all.q.buffer, sizes.q)),
        ("k", &|all| shorten(&mut all.k.buffer, sizes.k)),
        ("v", &|all| all.v.iter_mut().for_each(|v| shorten(&mut v.buffer, sizes.v))),
        ("out", &|all| all.out.lead = all.out.buffer.len() - sizes.out + 8),
        ("lse", &|all| all.statistics.lse.iter_mut().for_each(|lse| shorten(lse, sizes.lse))),
        ("kv_lens", &|all| all.kv_lens.iter_mut().for_each(|b| shorten(b, sizes.kv_lens))),
        ("page_table", &|all| all.page_table.iter_mut().for_each(|b| shorten(b, sizes.page_table))),
        ("sinks", &|all| all.sinks.iter_mut().for_each(|b| shorten(b, sizes.sinks))),
        ("alibi_slopes", &|all| all.slopes.iter_mut().for_each(|b| shorten(b, sizes.alibi_slopes))),
        // Long enough, but not aligned.
        ("out", &|all| all.out.lead = 4),
        ("kv_lens", &|all| all.kv_lens = None),
        ("page_table", &|all| all.page_table = None),
        ("sinks", &|all| all.sinks = None),
        ("alibi_slopes", &|all| all.slopes = None),
    ];
    let device = harness.device();
    for (argument, spoil) in defects {
        let mut run = Run::new(device, &sample)?;
        spoil(&mut run.buffers);
        expect_refused(run.launch(), argument)?;
        let untouched = run.finish()?.is_untouched();
        ensure!(untouched, "a run that was refused for its {argument} wrote output");
    }

    // A tensor that the problem does not declare is refused, not ignored.
    let mut run = Run::new(device, &Sample::new(&Case::default())?)?;
    run.buffers.sinks = Some(device.zeros(sizes.sinks)?);
    expect_refused(run.launch(), "sinks")
}

fn wrong_element_type_is_refused(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&Case { dtype: DType::Bf16, ..Case::default() })?;
    let device = harness.device();
    let Run { plan, stream, mut buffers, mut workspace } = Run::new(device, &sample)?;
    let (q, v) = (&buffers.q.buffer, &buffers.k.buffer);
    let k = device.zeros::<f16>(v.len())?;
    let tensors = Tensors::new(q, &k, v, &mut buffers.out.buffer);
    expect_refused(plan.run(&*stream, tensors, &mut workspace), "k")
}

fn small_workspace_is_refused(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let mut run = Run::new(device, &full_sample()?)?;
    run.workspace = device.workspace(run.plan.workspace_bytes() - 1)?;
    expect_refused(run.launch(), "workspace")
}
