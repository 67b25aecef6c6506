//! Memory that lives as long as a graph that someone else is capturing.
//!
//! The graph holds a CUDA *user object*, whose destructor may make no CUDA call. So it only marks the
//! memory as free, and a later graph gets it.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use super::api::call;
use super::context::Context;
use super::sys::*;
use crate::{DevicePtr, Result, Stream};

/// All that one context has lent.
#[derive(Default)]
pub struct GraphMemory(Vec<Loan>);

struct Loan {
    address: DevicePtr,
    bytes: usize,
    /// The id of the capture that it was last lent to, and the stream.
    holder: (u64, Stream),
    /// The graph has a clone.
    lease: Arc<()>,
}

impl GraphMemory {
    /// # Safety
    /// As for [`Driver::graph_memory`](crate::Driver::graph_memory).
    pub unsafe fn lend(
        &mut self,
        context: &Context,
        stream: Stream,
        bytes: usize,
    ) -> Result<Option<DevicePtr>> {
        let (_current, api) = (context.enter()?, context.api);
        let (mut status, mut id, mut graph) = (0, 0, ptr::null_mut());
        // SAFETY: the caller's promise, and it writes one value for each pointer that is not null.
        unsafe {
            let (stream, edges, count) =
                (super::from_handle(stream.0), ptr::null_mut(), ptr::null_mut());
            call!(
                api,
                cuStreamGetCaptureInfo_v2(stream, &mut status, &mut id, &mut graph, edges, count)
            )
        }?;
        if status != CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Ok(None);
        }
        let holder = (id, stream);
        if let Some(loan) = self.0.iter().find(|it| (it.holder, it.bytes) == (holder, bytes)) {
            return Ok(Some(loan.address));
        }
        let free =
            self.0.iter().position(|it| it.bytes == bytes && Arc::strong_count(&it.lease) == 1);
        let address = match free {
            Some(index) => self.0.swap_remove(index).address,
            None => allocate_zeroed(context, bytes)?,
        };
        let (lease, mut object) = (Arc::new(()), ptr::null_mut());
        let held = Arc::into_raw(Arc::clone(&lease)).cast_mut().cast();
        self.0.push(Loan { address, bytes, holder, lease });
        // SAFETY: the destructor runs once, and the capture keeps its graph alive.
        unsafe {
            let flags = CU_USER_OBJECT_NO_DESTRUCTOR_SYNC;
            call!(api, cuUserObjectCreate(&mut object, held, end_lease, 1, flags))?;
            call!(api, cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE))?;
        }
        Ok(Some(address))
    }

    /// The addresses, for their owner to free.
    pub fn addresses(&self) -> impl Iterator<Item = DevicePtr> {
        self.0.iter().map(|loan| loan.address)
    }
}

/// # Safety
/// `lease` came from `Arc::<()>::into_raw`, and is not used again.
unsafe extern "system" fn end_lease(lease: *mut c_void) {
    // SAFETY: the caller's promise.
    drop(unsafe { Arc::<()>::from_raw(lease.cast()) });
}

/// Works beside a capture: in relaxed mode, and on a stream of its own. The context is current.
fn allocate_zeroed(context: &Context, bytes: usize) -> Result<DevicePtr> {
    let (api, mut mode) = (context.api, CU_STREAM_CAPTURE_MODE_RELAXED);
    let (mut address, mut stream) = (0, ptr::null_mut());
    // SAFETY: each call writes one value or uses what the calls before it made.
    unsafe {
        call!(api, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        let result =
            call!(api, cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)).and_then(|()| {
                let zeroed = call!(api, cuMemAlloc_v2(&mut address, bytes))
                    .and_then(|()| call!(api, cuMemsetD8Async(address, 0, bytes, stream)))
                    .and_then(|()| call!(api, cuStreamSynchronize(stream)));
                zeroed.and(call!(api, cuStreamDestroy_v2(stream)))
            });
        call!(api, cuThreadExchangeStreamCaptureMode(&mut mode))?;
        result.map(|()| address)
    }
}
