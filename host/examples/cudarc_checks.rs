//! Checks the feature `cudarc` on a GPU: what it refuses, how it orders streams, and graphs.
//!
//! ```sh
//! cargo run --release -p fmha --features cudarc --example cudarc_checks
//! ```

use std::process::ExitCode;
use std::ptr;
use std::sync::Arc;

use cudarc::driver::sys::{self, CUgraphInstantiate_flags, CUstreamCaptureMode};
use cudarc::driver::{CudaContext, CudaSlice, CudaStream};
use fmha::reference::{self, Inputs};
use fmha::{
    Append, Cache, DType, Device, Plan, Problem, StreamRef, Tensors, View, Workspace, bf16, f16,
};

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

const KEYS: usize = 300;
const CAPTURE_MODE: CUstreamCaptureMode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
const GRAPH_FLAGS: CUgraphInstantiate_flags = CUgraphInstantiate_flags(0);

fn main() -> ExitCode {
    let checks = [
        ("wrong type and size", wrong_type_and_size as fn() -> Result),
        ("views", views),
        ("late input from another stream", late_input),
        ("early free on another stream", early_free),
        ("mask packer, merger and appender on another stream", other_runs),
        ("tracked slices in a capture", tracked_capture),
        ("graph", graph),
        ("wrong device", wrong_device),
        ("context kept alive", context_kept_alive),
    ];
    let mut status = ExitCode::SUCCESS;
    for (name, check) in checks {
        match check() {
            Ok(()) => println!("ok: {name}"),
            Err(error) => {
                println!("FAILED: {name}: {error}");
                status = ExitCode::FAILURE;
            }
        }
    }
    status
}

fn wrong_type_and_size() -> Result {
    let mut step = Step::new(&CudaContext::new(0)?)?;
    let (home, q) = (step.home.clone(), step.upload_q()?);
    refused(step.run(&home, &home.alloc_zeros::<f16>(q.len())?), "q is f16")?;
    refused(step.run(&home, &q.slice(8..)), "q holds")?;
    refused(step.run(&step.plan.device().stream()?, &q), "must be a CudaStream")
}

fn views() -> Result {
    let mut step = Step::new(&CudaContext::new(0)?)?;
    let stream = step.home.context().default_stream();
    let padded = stream.clone_htod(&[&[bf16::NAN; 8][..], &step.host_q].concat())?;
    let (q, mut out) = (padded.slice(8..), step.out.as_view_mut());
    let tensors = Tensors::new(&q, &step.k, &step.v, &mut out).kv_lens(&step.kv_lens);
    step.plan.run(&stream, tensors, &mut step.workspace)?;
    step.compare(&stream, KEYS)
}

/// Three streams: one writes Q late, one runs, and the slices' own reads the result.
fn late_input() -> Result {
    let context = CudaContext::new(0)?;
    let mut step = Step::new(&context)?;
    let (writer, runner) = (context.new_stream()?, context.new_stream()?);
    let source = step.upload_q()?;
    let mut q = step.home.alloc_zeros::<bf16>(source.len())?;
    let _ballast = delay(&writer)?;
    writer.memcpy_dtod(&source, &mut q)?;
    step.run(&runner, &q)?;
    step.compare(&step.home, KEYS)
}

/// Q is freed, and its memory offered for reuse, while the run still waits its turn.
fn early_free() -> Result {
    let context = CudaContext::new(0)?;
    let mut step = Step::new(&context)?;
    let (runner, reader) = (context.new_stream()?, context.new_stream()?);
    let q = step.upload_q()?;
    let _ballast = delay(&runner)?;
    step.run(&runner, &q)?;
    drop(q);
    let _reuse = step.home.alloc_zeros::<bf16>(step.host_q.len())?;
    step.compare(&reader, KEYS)
}

fn other_runs() -> Result {
    let context = CudaContext::new(0)?;
    let (home, runner) = (context.new_stream()?, context.new_stream()?);
    let device = Device::from_cudarc(&context)?;
    let (packer, merger) = (device.mask_packer()?, device.merger(DType::Bf16, 8)?);
    let (bools, mut words) = (home.clone_htod(&[1u8, 0, 1])?, home.alloc_zeros::<u32>(1)?);
    let (part, lse) = (home.clone_htod(&[bf16::ONE; 8])?, home.alloc_zeros::<f32>(1)?);
    let mut out = home.alloc_zeros::<bf16>(8)?;

    let _ballast = delay(&runner)?;
    packer.run(&runner, &bools, &mut words, 1, 3)?;
    ensure(home.clone_dtoh(&words)? == [0b101], "the mask was read too soon")?;
    let _ballast = delay(&runner)?;
    merger.run(&runner, 1, &[((&part).into(), (&lse).into())], &mut out, None)?;
    ensure(home.clone_dtoh(&out)? == [bf16::ONE; 8], "the merge was read too soon")?;

    let appender = device.appender(&Problem::new(DType::Bf16, 1, 8, Cache::dense(1)))?;
    let (mut k, mut v) = (home.alloc_zeros::<bf16>(8)?, home.alloc_zeros::<bf16>(8)?);
    let slots = home.clone_htod(&[0])?;
    let _ballast = delay(&runner)?;
    appender.run(&runner, Append::new(1, &part, &part, &slots, &mut k, &mut v))?;
    ensure(home.clone_dtoh(&v)? == [bf16::ONE; 8], "the cache was read too soon")
}

fn tracked_capture() -> Result {
    let context = CudaContext::new(0)?;
    let mut step = Step::new(&context)?;
    let q = step.upload_q()?;
    for stream in [step.home.clone(), context.new_stream()?] {
        stream.begin_capture(CAPTURE_MODE)?;
        let outcome = step.run(&stream, &q);
        // This fails if the refusal has spoilt the capture.
        stream.end_capture(GRAPH_FLAGS)?;
        refused(outcome, "disable_event_tracking")?;
    }
    Ok(())
}

fn graph() -> Result {
    let context = CudaContext::new(0)?;
    // SAFETY: every slice is allocated, used and freed on one stream.
    unsafe { context.disable_event_tracking() };
    let mut step = Step::new(&context)?;
    let (stream, q) = (step.home.clone(), step.upload_q()?);
    stream.begin_capture(CAPTURE_MODE)?;
    let outcome = step.run(&stream, &q);
    let graph = stream.end_capture(GRAPH_FLAGS)?.ok_or("nothing was captured")?;
    outcome?;
    for keys in [KEYS, 41] {
        stream.memcpy_htod(&[keys as i32], &mut step.kv_lens)?;
        graph.launch()?;
        step.compare(&stream, keys)?;
    }
    Ok(())
}

fn wrong_device() -> Result {
    let mut step = Step::new(&CudaContext::new(0)?)?;
    let (home, q) = (step.home.clone(), step.upload_q()?);
    let stranger = second_context()?.default_stream();
    refused(step.run(&stranger, &q), "stream belongs to another")?;
    refused(step.run(&home, &stranger.alloc_zeros::<bf16>(q.len())?), "q belongs to another")
}

fn context_kept_alive() -> Result {
    let context = second_context()?;
    let (device, weak) = (Device::from_cudarc(&context)?, Arc::downgrade(&context));
    drop(context);
    ensure(device.upload(&[7])?.to_vec()? == [7], "the context is unusable")?;
    drop(device);
    ensure(weak.upgrade().is_none(), "the context has leaked")
}

/// A decode step, with all its slices but Q allocated on `home`.
struct Step {
    home: Arc<CudaStream>,
    plan: Plan,
    workspace: Workspace,
    host_q: Vec<bf16>,
    host_k: Vec<bf16>,
    host_v: Vec<bf16>,
    k: CudaSlice<bf16>,
    v: CudaSlice<bf16>,
    kv_lens: CudaSlice<i32>,
    out: CudaSlice<bf16>,
}

impl Step {
    fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let (home, device) = (context.new_stream()?, Device::from_cudarc(context)?);
        let problem = Problem::new(DType::Bf16, 8, 128, Cache::dense(KEYS)).with_kv_heads(2);
        let (plan, sizes) = (device.plan(&problem)?, problem.sizes()?);
        let (host_k, host_v) = (wave(sizes.k, 0.71), wave(sizes.v, 0.71));
        Ok(Self {
            workspace: device.workspace(plan.workspace_bytes())?,
            k: home.clone_htod(&host_k)?,
            v: home.clone_htod(&host_v)?,
            kv_lens: home.clone_htod(&[KEYS as i32])?,
            out: home.alloc_zeros(sizes.out)?,
            host_q: wave(sizes.q, 0.7),
            host_k,
            host_v,
            plan,
            home,
        })
    }

    fn upload_q(&self) -> Result<CudaSlice<bf16>> {
        Ok(self.home.clone_htod(&self.host_q)?)
    }

    fn run<'a>(&'a mut self, stream: impl Into<StreamRef<'a>>, q: impl Into<View<'a>>) -> Result {
        let tensors = Tensors::new(q, &self.k, &self.v, &mut self.out).kv_lens(&self.kv_lens);
        Ok(self.plan.run(stream, tensors, &mut self.workspace)?)
    }

    fn compare(&self, reader: &Arc<CudaStream>, keys: usize) -> Result {
        let (found, kv_lens) = (reader.clone_dtoh(&self.out)?, [keys as i32]);
        let inputs = Inputs::new(&self.host_q, &self.host_k, &self.host_v).kv_lens(&kv_lens);
        let exact = reference::attention(self.plan.problem(), &inputs)?.out;
        let allowed = 0.01 * exact.iter().fold(0.0, |largest, x| x.abs().max(largest));
        let agrees = found.iter().zip(exact).all(|(a, b)| (a.to_f64() - b).abs() <= allowed);
        ensure(agrees, "the output differs from the reference")
    }
}

/// Keeps a stream busy for far longer than the host takes to queue a check.
fn delay(stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> {
    let mut ballast = stream.alloc_zeros::<u8>(1 << 30)?;
    (0..100).try_for_each(|_| stream.memset_zeros(&mut ballast))?;
    Ok(ballast)
}

/// A context besides the primary one, which one GPU is enough for.
fn second_context() -> Result<Arc<CudaContext>> {
    let (device, mut raw) = (CudaContext::new(0)?.cu_device(), ptr::null_mut());
    // SAFETY: the driver writes one new context, of which cudarc becomes the only owner.
    unsafe {
        sys::cuCtxCreate_v4(&mut raw, ptr::null_mut(), 0, device).result()?;
        Ok(CudaContext::from_raw_context(0, device, raw)?)
    }
}

fn refused(outcome: Result, words: &str) -> Result {
    let message = outcome.map_or_else(|error| error.to_string(), |()| "success".into());
    ensure(message.contains(words), &format!("expected \"{words}\", but got \"{message}\""))
}

fn ensure(holds: bool, otherwise: &str) -> Result {
    if holds { Ok(()) } else { Err(otherwise.into()) }
}

fn wave(len: usize, frequency: f32) -> Vec<bf16> {
    (0..len).map(|index| bf16::from_f32((index as f32 * frequency).sin())).collect()
}
