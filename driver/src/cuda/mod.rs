//! [`Driver`] on a real GPU.

mod api;
mod context;
mod graph_memory;
mod kernel;
mod sys;
mod turns;

use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;
use std::{mem, ptr};

use crate::{
    DeviceInfo, DevicePtr, Driver, DriverError, Graph, Kernel, Launch, OpenError, Result, Stream,
    TensorMap, TensorMapSpec,
};
use api::{Api, call};
use context::Context;
use graph_memory::GraphMemory;
use kernel::Module;
use sys::*;
use turns::Activity;

/// One CUDA context.
pub struct Cuda {
    context: Context,
    info: DeviceInfo,
    modules: Mutex<Vec<Module>>,
    graph_memory: Mutex<GraphMemory>,
}

impl Cuda {
    /// How many GPUs the driver sees.
    pub fn device_count() -> std::result::Result<usize, OpenError> {
        Ok(Api::get()?.device_count)
    }

    /// Opens a GPU on its primary context.
    pub fn primary(ordinal: usize) -> std::result::Result<Self, OpenError> {
        Ok(Self::new(Context::primary(ordinal)?)?)
    }

    /// Uses the caller's `CUcontext`.
    ///
    /// # Safety
    /// `context` is live, and outlives the result.
    pub unsafe fn from_context(context: *mut c_void) -> std::result::Result<Self, OpenError> {
        // SAFETY: the caller's promise.
        Ok(Self::new(unsafe { Context::borrowed(context) }?)?)
    }

    /// The `CUcontext`.
    pub fn context(&self) -> *mut c_void {
        self.context.raw
    }

    /// Whether `address` is memory of this context.
    pub fn owns_memory(&self, address: DevicePtr) -> Result<bool> {
        let mut context: CUcontext = ptr::null_mut();
        let mut ordinal: c_int = -1;
        let mut attributes = [CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL];
        let mut values = [(&raw mut context).cast(), (&raw mut ordinal).cast()];
        let _current = self.context.enter()?;
        // SAFETY: each value has its attribute's type, and any address may be asked about.
        unsafe {
            let (attributes, values) = (attributes.as_mut_ptr(), values.as_mut_ptr());
            call!(self.api(), cuPointerGetAttributes(2, attributes, values, address))
        }?;
        // Memory from a stream-ordered pool belongs to a device, not to any one context.
        Ok(context == self.context.raw || (context.is_null() && ordinal == self.context.device))
    }

    /// Whether `stream` belongs to this context.
    ///
    /// # Safety
    /// `stream` is a live stream of some context.
    pub unsafe fn owns_stream(&self, stream: Stream) -> Result<bool> {
        let mut context = ptr::null_mut();
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.api(), cuStreamGetCtx(from_handle(stream.0), &mut context)) }?;
        Ok(context == self.context.raw)
    }

    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            info: context.describe()?,
            context,
            modules: Mutex::default(),
            graph_memory: Mutex::default(),
        })
    }

    fn api(&self) -> &'static Api {
        self.context.api
    }

    /// Runs a copy or a fill with nothing else in flight. The driver queues those on the default
    /// stream and may return early, and non-blocking streams neither wait for that nor hold it up.
    fn alone(&self, transfer: impl FnOnce() -> Result<()>) -> Result<()> {
        self.context.when_idle(|| {
            transfer()?;
            // SAFETY: the default stream is always live.
            unsafe { self.synchronize(Stream::default()) }
        })
    }
}

impl Driver for Cuda {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn alloc(&self, bytes: usize) -> Result<DevicePtr> {
        let _current = self.context.enter()?;
        let mut address = 0;
        // SAFETY: it writes one address.
        match unsafe { (self.api().functions.cuMemAlloc_v2)(&mut address, bytes) } {
            CUDA_ERROR_OUT_OF_MEMORY => Err(DriverError::OutOfMemory { bytes }),
            status => self.api().check("cuMemAlloc_v2", status).map(|()| address),
        }
    }

    unsafe fn free(&self, address: DevicePtr) -> Result<()> {
        // SAFETY: no work is in flight, and the caller gives the allocation up.
        self.context.when_idle(|| unsafe { call!(self.api(), cuMemFree_v2(address)) })
    }

    unsafe fn write(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        // SAFETY: the source is a slice, and the caller vouches for the destination.
        self.alone(|| unsafe {
            call!(self.api(), cuMemcpyHtoD_v2(to, from.as_ptr().cast(), from.len()))
        })
    }

    unsafe fn read(&self, from: DevicePtr, to: &mut [u8]) -> Result<()> {
        // SAFETY: the destination is a slice, and the caller vouches for the source.
        self.alone(|| unsafe {
            call!(self.api(), cuMemcpyDtoH_v2(to.as_mut_ptr().cast(), from, to.len()))
        })
    }

    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.alone(|| unsafe { call!(self.api(), cuMemcpyDtoD_v2(to, from, bytes)) })
    }

    unsafe fn fill(&self, to: DevicePtr, value: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        self.alone(|| unsafe { call!(self.api(), cuMemsetD8_v2(to, value, bytes)) })
    }

    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel> {
        let module = self.context.compile(ptx)?;
        let kernel = self.context.kernel(&module, entry, &self.info);
        self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(module);
        kernel
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        Ok(self.context.encode_tensor_map(spec)?.mended(spec, self.info.capability))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.context.launch(kernel, launch, stream, params) }
    }

    fn create_stream(&self) -> Result<Stream> {
        let _current = self.context.enter()?;
        let mut stream = ptr::null_mut();
        // SAFETY: it writes one stream.
        unsafe { call!(self.api(), cuStreamCreate(&mut stream, CU_STREAM_NON_BLOCKING)) }?;
        Ok(Stream(to_handle(stream)))
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.api(), cuStreamDestroy_v2(from_handle(stream.0))) }
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.api(), cuStreamSynchronize(from_handle(stream.0))) }
    }

    fn synchronize_context(&self) -> Result<()> {
        self.context.when_idle(|| Ok(()))
    }

    unsafe fn stream_id(&self, stream: Stream) -> Result<Option<u64>> {
        let _current = self.context.enter()?;
        let (stream, mut status, mut id) = (from_handle(stream.0), 0, 0);
        // SAFETY: the caller's promise, and each call writes one value.
        unsafe {
            call!(self.api(), cuStreamIsCapturing(stream, &mut status))?;
            if status != CU_STREAM_CAPTURE_STATUS_NONE {
                return Ok(None);
            }
            call!(self.api(), cuStreamGetId(stream, &mut id))?;
        }
        Ok(Some(id))
    }

    unsafe fn graph_memory(&self, stream: Stream, bytes: usize) -> Result<Option<DevicePtr>> {
        let mut memory = self.graph_memory.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the caller's promise.
        unsafe { memory.lend(&self.context, stream, bytes) }
    }

    unsafe fn order_streams(&self, earlier: Stream, later: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        let event = Event::new(self.api())?;
        // SAFETY: the caller's promise. The driver keeps an event for as long as a stream waits for it.
        unsafe {
            call!(self.api(), cuEventRecord(event.raw, from_handle(earlier.0)))?;
            call!(self.api(), cuStreamWaitEvent(from_handle(later.0), event.raw, 0))
        }
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // The global mode would forbid every other thread to allocate until the capture ends.
        let mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        turns::begin(self.context().addr(), Activity::Capture);
        // SAFETY: the caller's promise.
        unsafe { call!(self.api(), cuStreamBeginCapture_v2(from_handle(stream.0), mode)) }
            .inspect_err(|_| turns::end(self.context().addr(), Activity::Capture))
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let (mut graph, mut executable) = (ptr::null_mut(), ptr::null_mut());
        let ended = self.context.enter().and_then(|current| {
            // SAFETY: the caller's promise.
            unsafe { call!(self.api(), cuStreamEndCapture(from_handle(stream.0), &mut graph)) }?;
            Ok(current)
        });
        turns::end(self.context().addr(), Activity::Capture);
        let _current = ended?;
        // SAFETY: the graph is live, and an executable graph does not need it afterwards.
        unsafe {
            let made = call!(self.api(), cuGraphInstantiateWithFlags(&mut executable, graph, 0));
            made.and(call!(self.api(), cuGraphDestroy(graph)))?;
        }
        Ok(Graph(to_handle(executable)))
    }

    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise.
        unsafe { call!(self.api(), cuGraphLaunch(from_handle(graph.0), from_handle(stream.0))) }
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        let _current = self.context.enter()?;
        // SAFETY: the caller's promise. The driver lets a replay in flight finish.
        unsafe { call!(self.api(), cuGraphExecDestroy(from_handle(graph.0))) }
    }

    unsafe fn time(
        &self,
        stream: Stream,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        let _current = self.context.enter()?;
        let (start, end) = (Event::new(self.api())?, Event::new(self.api())?);
        let (stream, mut milliseconds) = (from_handle(stream.0), 0.0);
        // SAFETY: the events are live, and the caller vouches for the stream.
        unsafe {
            call!(self.api(), cuEventRecord(start.raw, stream))?;
            work()?;
            call!(self.api(), cuEventRecord(end.raw, stream))?;
            call!(self.api(), cuEventSynchronize(end.raw))?;
            call!(self.api(), cuEventElapsedTime(&mut milliseconds, start.raw, end.raw))?;
        }
        Ok(Duration::from_secs_f64(f64::from(milliseconds.max(0.0)) / 1e3))
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        for module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..) {
            // SAFETY: only this driver launches its kernels. If unloading fails the context is
            // broken, and the module goes with it.
            let _ = unsafe { self.context.unload(module) };
        }
        let lent = mem::take(self.graph_memory.get_mut().unwrap_or_else(PoisonError::into_inner));
        for address in lent.addresses() {
            // SAFETY: the graphs that used it ran this driver's kernels, which are gone.
            let _ = unsafe { self.free(address) };
        }
    }
}

/// An event in the current context.
struct Event {
    api: &'static Api,
    raw: CUevent,
}

impl Event {
    fn new(api: &'static Api) -> Result<Self> {
        let mut raw = ptr::null_mut();
        // SAFETY: it writes one event.
        unsafe { call!(api, cuEventCreate(&mut raw, CU_EVENT_DEFAULT)) }?;
        Ok(Self { api, raw })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: this is the event's only owner.
        unsafe { (self.api.functions.cuEventDestroy_v2)(self.raw) };
    }
}

fn to_handle(object: *mut c_void) -> usize {
    object.expose_provenance()
}

fn from_handle(handle: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(handle)
}
