//! A workspace for each stream.

use std::cell::RefCell;
use std::sync::Arc;

use candle_core::Result;
use candle_core::cuda_backend::WrapErr;
use candle_core::cuda_backend::cudarc::driver::sys::CUstreamCaptureStatus;
use candle_core::cuda_backend::cudarc::driver::{CudaSlice, CudaStream};
use fmha::Workspace;

use crate::recent::Recent;

const KEPT_STREAMS: usize = 16;

thread_local! {
    /// Each thread has its own: candle's default stream is one handle that names another stream in
    /// every thread, and threads that share a stream could interleave the launches of their runs.
    static WORKSPACES: RefCell<Recent<Arc<CudaStream>, CudaSlice<u8>, KEPT_STREAMS>> =
        const { RefCell::new(Recent::new()) };
}

/// Lends `work` at least `bytes` with a header of zeros, for runs on `stream`.
pub(super) fn with(
    stream: &Arc<CudaStream>,
    bytes: usize,
    work: impl FnOnce(&mut CudaSlice<u8>) -> Result<()>,
) -> Result<()> {
    if stream.capture_status().w()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE {
        // A graph may outlive the kept workspace or replay on another stream, so it gets its own.
        return work(&mut allocate(stream, bytes)?);
    }
    let kept = WORKSPACES.with_borrow_mut(|workspaces| workspaces.take(stream));
    let mut workspace = match kept.filter(|workspace| workspace.len() >= bytes) {
        Some(workspace) => workspace,
        None => allocate(stream, bytes)?,
    };
    // A run that fails between its launches may not clear the header, so its workspace is dropped.
    work(&mut workspace)?;
    WORKSPACES.with_borrow_mut(|workspaces| workspaces.put(stream.clone(), workspace));
    Ok(())
}

/// Allocates in stream order, which unlike [`fmha::Device::workspace`] waits for nothing.
fn allocate(stream: &Arc<CudaStream>, bytes: usize) -> Result<CudaSlice<u8>> {
    // SAFETY: only the header is read before it is written.
    let mut workspace = unsafe { stream.alloc(bytes.max(Workspace::HEADER_BYTES)) }.w()?;
    stream.memset_zeros(&mut workspace.slice_mut(..Workspace::HEADER_BYTES)).w()?;
    Ok(workspace)
}
