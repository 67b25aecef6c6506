//! Streams, and graphs captured from them.

use std::ffi::c_void;
use std::sync::Arc;
use std::time::Duration;

use super::{Device, Origin};
use crate::{Error, Result, View};

/// A queue of work on a device, made by [`Device::stream`].
#[derive(Debug)]
pub struct Stream(Arc<OwnedStream>);

/// A stream's handle. A workspace shares it, to wait for the stream even after the caller has dropped it.
#[derive(Debug)]
pub(crate) struct OwnedStream {
    device: Device,
    pub(super) handle: fmha_driver::Stream,
}

impl Stream {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let handle = device.driver().create_stream()?;
        Ok(Self(Arc::new(OwnedStream { device: device.clone(), handle })))
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// Its `CUstream`, for [`Plan::run_raw`](crate::Plan::run_raw) and for other libraries.
    pub fn as_raw(&self) -> *mut c_void {
        StreamRef::from(self).as_raw()
    }

    /// Waits for all its work, and reports any fault in it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        Ok(unsafe { self.device().driver().synchronize(self.handle()) }?)
    }

    /// How long the device takes over what `work` queues on this stream, by CUDA events. Waits for it.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        let mut outcome = Ok(());
        let mut queue = || {
            outcome = work();
            Ok(())
        };
        // SAFETY: the stream lives as long as `self`.
        let elapsed = unsafe { self.device().driver().time(self.handle(), &mut queue) };
        outcome.and(elapsed.map_err(Error::from))
    }

    /// Records the runs that `record` queues on this stream, in place of running them.
    ///
    /// `record` must not read, write or drop a [`Buffer`](crate::Buffer): those wait for the
    /// device, which CUDA answers by failing the capture. Other threads that do so on this context
    /// block until the capture ends.
    pub fn capture<E: From<Error>>(
        &self,
        record: impl FnOnce() -> Result<(), E>,
    ) -> Result<Graph, E> {
        // SAFETY: the stream lives as long as `self`.
        unsafe { self.device().driver().begin_capture(self.handle()) }.map_err(Error::from)?;
        let capture = Capture(self);
        record()?;
        std::mem::forget(capture);
        Ok(self.end_capture()?)
    }

    fn end_capture(&self) -> Result<Graph> {
        // SAFETY: the stream lives as long as `self`.
        let handle = unsafe { self.device().driver().end_capture(self.handle()) }?;
        Ok(Graph { device: self.device().clone(), handle })
    }

    pub(crate) fn handle(&self) -> fmha_driver::Stream {
        self.0.handle
    }
}

impl Drop for OwnedStream {
    fn drop(&mut self) {
        // SAFETY: this is the stream's only owner. A failure means that the context is already
        // broken, which the next call on it reports.
        let _ = unsafe { self.device.driver().destroy_stream(self.handle) };
    }
}

/// Ends a capture whose recording failed or panicked, so that the stream stays usable.
struct Capture<'a>(&'a Stream);

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let _ = self.0.end_capture();
    }
}

/// A borrowed stream. A reference to any supported stream converts into one.
#[derive(Clone, Copy, Debug)]
pub struct StreamRef<'a> {
    pub(crate) handle: fmha_driver::Stream,
    pub(crate) origin: Origin,
    #[cfg(feature = "cudarc")]
    pub(crate) cudarc: Option<&'a cudarc::driver::CudaStream>,
    /// Set for a [`Stream`].
    pub(super) owner: Option<&'a Arc<OwnedStream>>,
}

impl StreamRef<'_> {
    /// The caller ties the lifetime to the stream's owner.
    pub(crate) fn new(handle: fmha_driver::Stream, origin: Origin) -> Self {
        Self {
            handle,
            origin,
            #[cfg(feature = "cudarc")]
            cudarc: None,
            owner: None,
        }
    }

    /// Calls `launch`, which queues work on this stream that uses `views`. Every safe run goes
    /// through here, so that a binding which frees in stream order learns of the work.
    pub(crate) fn launch_using<'v>(
        self,
        #[cfg_attr(not(feature = "cudarc"), expect(unused_variables))] views: impl IntoIterator<
            Item = View<'v>,
            IntoIter: Clone,
        >,
        launch: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        #[cfg(feature = "cudarc")]
        let launch = || crate::cudarc_adapter::in_order(self.cudarc, views.into_iter(), launch);
        launch()
    }

    pub(crate) fn as_raw(self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.handle.0)
    }
}

impl<'a> From<&'a Stream> for StreamRef<'a> {
    fn from(stream: &'a Stream) -> Self {
        Self { owner: Some(&stream.0), ..Self::new(stream.handle(), stream.device().origin()) }
    }
}

/// Recorded runs, made by [`Stream::capture`].
///
/// A graph holds addresses, not data. Each replay sees what the buffers hold at the time, lengths
/// and page tables included.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    handle: fmha_driver::Graph,
}

impl Graph {
    /// Queues the recorded runs on `stream`.
    ///
    /// # Safety
    /// Every plan, buffer and workspace that the recorded runs used is still alive. Until the replay
    /// ends, nothing on another stream uses those workspaces.
    pub unsafe fn replay<'a>(&self, stream: impl Into<StreamRef<'a>>) -> Result<()> {
        let stream = stream.into();
        self.device.check_owns("stream", stream.origin)?;
        // SAFETY: graph and stream are borrowed, and the caller vouches for the rest.
        Ok(unsafe { self.device.driver().replay(self.handle, stream.handle) }?)
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: this is the graph's only owner. A failure means that the context is already
        // broken, which the next call on it reports.
        let _ = unsafe { self.device.driver().destroy_graph(self.handle) };
    }
}
