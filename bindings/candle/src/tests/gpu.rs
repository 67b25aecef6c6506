//! What only a GPU shows: streams, threads, graphs and devices.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::sys::{
    CUgraphInstantiate_flags, CUstreamCaptureMode,
};
use candle_core::{Device, IndexOp, Result, Tensor};

use super::errors::assert_refused;
use super::paged::Step;
use super::plain::Plain;
use super::*;
use crate::flash_attn;

/// Opening a device can wait for the whole context, which would fail another test's capture.
pub(super) fn take_turn() -> MutexGuard<'static, ()> {
    static GPU: Mutex<()> = Mutex::new(());
    GPU.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Queues a step for each of more lengths than there are kept plans, and then checks some. The keys
/// are long enough to be split, which uses the workspace.
fn decode(device: &Device) -> Result<()> {
    let [q, k, v] = &dense_qkv(1, 640, device)?;
    let cache = |len: usize| -> Result<_> { Ok((k.i((.., ..len))?, v.i((.., ..len))?)) };
    let steps = (600..640).map(|len| {
        let (k, v) = &cache(len)?;
        Ok((len, flash_attn(q, k, v, SCALE, true)?))
    });
    for (len, out) in steps.collect::<Result<Vec<_>>>()?.into_iter().step_by(19) {
        let (k, v) = &cache(len)?;
        assert_close(&out, &Plain::causal().dense([q, k, v])?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn threads_share_a_device() -> Result<()> {
    let _turn = take_turn();
    for device in [Device::new_cuda(0)?, Device::new_cuda_with_stream(0)?] {
        thread::scope(|scope| {
            let threads = [(); 2].map(|()| scope.spawn(|| decode(&device)));
            threads.into_iter().try_for_each(|thread| thread.join().unwrap())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn keys_from_another_stream_are_waited_for() -> Result<()> {
    let _turn = take_turn();
    let (ours, theirs) = (Device::new_cuda_with_stream(0)?, Device::new_cuda_with_stream(0)?);
    let ([q, ..], [_, k, v]) = (&dense_qkv(1, 90, &ours)?, &dense_qkv(1, 90, &theirs)?);
    // Loading a kernel or growing the pool would give the other stream time to finish.
    flash_attn(q, &k.neg()?.neg()?, v, SCALE, true)?;
    let backlog = Tensor::zeros(1 << 28, DType::BF16, &theirs)?;
    for _ in 0..50 {
        backlog.neg()?;
    }
    let late_k = &k.neg()?;
    let out = flash_attn(q, late_k, v, SCALE, true)?;
    assert!(out.device().same_device(&ours));
    assert_close(&out, &Plain::causal().dense([q, late_k, v])?)
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_replays_a_paged_step() -> Result<()> {
    let _turn = take_turn();
    let device = Device::new_cuda_with_stream(0)?;
    let cuda = device.as_cuda_device()?;
    // SAFETY: only this device's one stream uses its tensors.
    unsafe { cuda.disable_event_tracking() };
    let (stream, step) = (cuda.cuda_stream(), Step::new(&device)?);
    let out = step.q.zeros_like()?;
    let attend = || out.slice_set(&step.attend(Plain::causal())?, 0, 0);
    // The first call loads the kernels.
    attend()?;

    stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).w()?;
    let captured = attend();
    let graph = stream.end_capture(CUgraphInstantiate_flags(0));
    captured?;
    let graph = graph.w()?.unwrap();

    for seed in [5, 6] {
        step.q.slice_set(&random(seed, step.q.shape(), &device)?, 0, 0)?;
        graph.launch().w()?;
        assert_close(&out, &step.expected(Plain::causal())?)?;
    }
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn tensors_left_on_the_cpu_are_refused() -> Result<()> {
    let _turn = take_turn();
    let device = Device::new_cuda(0)?;
    let (good, host) = (|| Step::new(&device), Step::new(&Device::Cpu)?);
    for (step, message) in [
        (Step { seqlens_k: host.seqlens_k, ..good()? }, "seqlens_k is on Cpu, but q is on Cuda"),
        (Step { table: host.table, ..good()? }, "block_table is on Cpu"),
        (Step { k: host.k, ..good()? }, "device mismatch in flash-attn-varlen"),
    ] {
        assert_refused(step.attend(Plain::causal()), message);
    }
    Ok(())
}
