//! The contexts, slices, views and streams of `cudarc` as arguments of a run.
//!
//! cudarc frees a slice in the order of the stream that allocated it, its home, and keeps an event
//! for its last read and its last write. A run counts as work on the home of each of its slices:
//!
//! 1. Borrowing a slice makes its home wait for the uses that conflict with this one.
//! 2. The run's stream waits for the home, launches, and is waited for by the home.
//! 3. The slice's event is recorded on the home.
//!
//! The events alone would not keep a slice allocated: a second reader overwrites the first one's
//! event, and cudarc ignores them all once the last stream that it created is dropped.

use std::sync::Arc;

use cudarc::driver::sys::CUstreamCaptureStatus;
use cudarc::driver::{
    CudaContext, CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut,
    DriverError, SyncOnDrop,
};

use crate::device::{ContextId, Origin};
use crate::{Device, Element, Error, Result, StreamRef, View, ViewMut};

impl Device {
    /// Uses a context of `cudarc`, and keeps it alive.
    ///
    /// Runs then take references to its streams, slices and views. While the context tracks events,
    /// as it does by default, a run is ordered after earlier uses of its slices and before later ones
    /// and their frees, on whichever streams those are. It then needs a stream of cudarc's that is
    /// not being captured.
    pub fn from_cudarc(context: &Arc<CudaContext>) -> Result<Self> {
        // SAFETY: the context is borrowed until the device holds a share of it.
        let device = unsafe { Self::from_context(context.cu_ctx().cast()) }?;
        device.keep_alive(context);
        Ok(device)
    }
}

/// What cudarc must learn of a run that uses a view.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tracking<'a> {
    /// Nothing: the memory is not cudarc's, or the application has promised to order its uses.
    Off,
    /// The run counts as work on `home`, and `event` marks its end.
    On { home: &'a CudaStream, event: Option<&'a CudaEvent> },
    /// The home is being captured. Asking for the address would have failed the capture.
    Captured,
    /// The driver would not say whether it is.
    Failed(DriverError),
}

impl Tracking<'_> {
    /// Refuses a view that has no address.
    pub(crate) fn check(self) -> Result<()> {
        match self {
            Self::Off | Self::On { .. } => Ok(()),
            Self::Captured => Err(tracked_in_capture()),
            Self::Failed(error) => Err(failed("cuStreamIsCapturing")(error)),
        }
    }
}

/// Calls `launch`, which queues work on `stream`, as if that were the home of each of `views`.
pub(crate) fn in_order<'a>(
    stream: Option<&CudaStream>,
    views: impl Iterator<Item = View<'a>> + Clone,
    launch: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let tracked = views.filter_map(|view| match view.tracking {
        // An empty slice has no memory, and may be of any context.
        Tracking::On { home, event } if view.address != 0 => Some((home, event)),
        _ => None,
    });
    if tracked.clone().next().is_none() {
        return launch();
    }
    let needed = "a CudaStream, since cudarc tracks the tensors";
    let stream = stream.ok_or_else(|| Error::invalid("stream", "not cudarc's", needed))?;
    if is_capturing(stream).map_err(failed("cuStreamIsCapturing"))? {
        return Err(tracked_in_capture());
    }

    let homes = tracked.clone().map(|(home, _)| home);
    let mut other_homes = homes.clone().enumerate().filter_map(|(index, home)| {
        let is_first = !homes.clone().take(index).any(|earlier| earlier == home);
        (home != stream && is_first).then_some(home)
    });
    let join =
        |later: &CudaStream, earlier| later.join(earlier).map_err(failed("cuStreamWaitEvent"));

    other_homes.clone().try_for_each(|home| join(stream, home))?;
    // A run that fails may have queued its first kernel.
    let launched = launch();
    other_homes.try_for_each(|home| join(home, stream))?;
    for (home, event) in tracked {
        drop(SyncOnDrop::Record(event.map(|event| (event, home))));
        home.context().check_err().map_err(failed("cuEventRecord"))?;
    }
    launched
}

/// `lend` gives the address, and makes `home` wait for earlier uses.
fn borrow<'a, T: Element>(
    home: &'a CudaStream,
    len: usize,
    lend: impl FnOnce() -> (u64, SyncOnDrop<'a>),
) -> View<'a> {
    let is_tracked = home.context().is_event_tracking();
    let (address, tracking) = match is_tracked.then(|| is_capturing(home)) {
        None => (lend().0, Tracking::Off),
        Some(Ok(false)) => {
            let (address, mut guard) = lend();
            // The guard would record the event now, before the run is queued.
            let event = match &mut guard {
                SyncOnDrop::Record(target) => target.take().map(|(event, _)| event),
                SyncOnDrop::Sync(_) => None,
            };
            (address, Tracking::On { home, event })
        }
        Some(Ok(true)) => (0, Tracking::Captured),
        Some(Err(error)) => (0, Tracking::Failed(error)),
    };
    let mut view = View::new::<T>(address, len, origin(home));
    view.tracking = tracking;
    view
}

fn input<T: Element>(memory: &impl DevicePtr<T>) -> View<'_> {
    let home = memory.stream();
    borrow::<T>(home, memory.len(), || memory.device_ptr(home))
}

fn output<T: Element>(memory: &mut impl DevicePtrMut<T>) -> ViewMut<'_> {
    // SAFETY: the stream is in an allocation of its own, of which the slice holds a share, and the
    // slice stays borrowed for as long as the view.
    let home = unsafe { &*Arc::as_ptr(memory.stream()) };
    ViewMut(borrow::<T>(home, memory.len(), move || memory.device_ptr_mut(home)))
}

macro_rules! conversions {
    ($convert:ident: $($memory:ty),* => $view:ty) => {$(
        impl<'a, T: Element> From<$memory> for $view {
            fn from(memory: $memory) -> Self {
                $convert(memory)
            }
        }
    )*};
}
conversions!(input: &'a CudaSlice<T>, &'a CudaView<'_, T>, &'a CudaViewMut<'_, T> => View<'a>);
conversions!(output: &'a mut CudaSlice<T>, &'a mut CudaViewMut<'_, T> => ViewMut<'a>);

impl<'a> From<&'a CudaStream> for StreamRef<'a> {
    fn from(stream: &'a CudaStream) -> Self {
        let handle = fmha_driver::Stream(stream.cu_stream().expose_provenance());
        let mut borrowed = Self::new(handle, origin(stream));
        borrowed.cudarc = Some(stream);
        borrowed
    }
}

impl<'a> From<&'a Arc<CudaStream>> for StreamRef<'a> {
    fn from(stream: &'a Arc<CudaStream>) -> Self {
        Self::from(&**stream)
    }
}

fn origin(stream: &CudaStream) -> Origin {
    Origin::Context(ContextId(stream.context().cu_ctx().addr()))
}

fn is_capturing(stream: &CudaStream) -> Result<bool, DriverError> {
    Ok(stream.capture_status()? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
}

/// A graph's replays cannot wait for a slice's events, nor record them.
fn tracked_in_capture() -> Error {
    let needed = "off during a capture: see CudaContext::disable_event_tracking";
    Error::invalid("cudarc's event tracking", "on", needed)
}

fn failed(call: &'static str) -> impl Fn(DriverError) -> Error {
    move |error| Error::Driver { call, message: error.to_string() }
}
