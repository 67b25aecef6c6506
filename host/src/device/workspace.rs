//! Scratch memory, and keeping its runs apart.

use std::ffi::c_void;
use std::sync::Arc;

use super::stream::OwnedStream;
use super::{Buffer, Device};
use crate::{Error, Result, StreamRef};

/// Scratch memory for runs, made by [`Device::workspace`].
///
/// Any number of plans may share one. Its runs never overlap: a run on another stream than the last
/// waits for that one on the device, so give each stream its own workspace if they should.
///
/// Only a [`Stream`](crate::Stream) of this crate can be waited for. After a run on another binding's
/// stream, a run on any other is refused until [`Workspace::synchronize`] is called.
#[derive(Debug)]
pub struct Workspace {
    buffer: Buffer<u8>,
    last_user: Option<User>,
}

/// The stream of a run.
#[derive(Debug)]
enum User {
    Own(Arc<OwnedStream>),
    /// By the driver's id for it. Its handle may have been freed, and given to another stream.
    Foreign(u64),
}

impl Workspace {
    /// How many bytes at the start of a workspace must be zero before its first run. Every run
    /// leaves them zero. This matters only to callers of [`Plan::run_raw`](crate::Plan::run_raw)
    /// who allocate their own.
    pub const HEADER_BYTES: usize = fmha_abi::WORKSPACE_HEADER_BYTES;

    pub(super) fn new(device: &Device, bytes: usize) -> Result<Self> {
        let mut buffer = Buffer::uninitialised(device, bytes)?;
        buffer.fill(..bytes.min(Self::HEADER_BYTES), 0)?;
        Ok(Self { buffer, last_user: None })
    }

    /// Its size.
    pub fn bytes(&self) -> usize {
        self.buffer.len()
    }

    /// Its `CUdeviceptr`, for [`Pointers`](crate::Pointers).
    pub fn address(&self) -> u64 {
        self.buffer.address()
    }

    /// Its memory.
    pub fn buffer(&self) -> &Buffer<u8> {
        &self.buffer
    }

    /// Its memory, to use for something else between runs.
    ///
    /// # Safety
    /// When the next run starts, its first [`Workspace::HEADER_BYTES`] are zero.
    pub unsafe fn buffer_mut(&mut self) -> &mut Buffer<u8> {
        &mut self.buffer
    }

    /// Waits for all the work launched on its context, after which any stream may use it.
    pub fn synchronize(&mut self) -> Result<()> {
        self.buffer.device().driver().synchronize_context()?;
        self.last_user = None;
        Ok(())
    }

    /// Puts the next run on `stream`, which is of this context, after all earlier runs.
    pub(crate) fn claim(&mut self, stream: StreamRef<'_>) -> Result<()> {
        match (&self.last_user, stream.owner) {
            (Some(User::Own(last)), Some(own)) if Arc::ptr_eq(last, own) => return Ok(()),
            (None, Some(own)) => {
                self.last_user = Some(User::Own(Arc::clone(own)));
                return Ok(());
            }
            _ => {}
        }
        let driver = self.buffer.device().driver();
        // SAFETY: the stream is borrowed.
        let Some(id) = unsafe { driver.stream_id(stream.handle) }? else {
            // A captured run does not run yet, and whoever replays it answers for the order.
            return Ok(());
        };
        match &self.last_user {
            None => {}
            Some(User::Foreign(last)) if *last == id => return Ok(()),
            // SAFETY: this workspace keeps the one stream alive, and the other is borrowed.
            Some(User::Own(last)) if unsafe { driver.stream_id(last.handle) }?.is_some() => unsafe {
                driver.order_streams(last.handle, stream.handle)?;
            },
            Some(_) => {
                let allowed = "used on one stream, or freed by Workspace::synchronize";
                return Err(Error::invalid("workspace", "in use on another stream", allowed));
            }
        }
        self.last_user =
            Some(stream.owner.map_or(User::Foreign(id), |own| User::Own(Arc::clone(own))));
        Ok(())
    }
}

impl Device {
    /// A [`workspace_header`](crate::Pointers::workspace_header) for the runs that are being captured on
    /// this `CUstream`, or `None` if it is not capturing. It belongs to the graph. So the workspace can come
    /// from a graph's memory pool, and no replay has to zero it.
    ///
    /// # Safety
    /// `stream` is a live stream of this context, and only runs on it use the header. The device outlives
    /// the graph's replays.
    pub unsafe fn graph_header(&self, stream: *mut c_void) -> Result<Option<u64>> {
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promise, and every run leaves its header zero.
        Ok(unsafe { self.driver().graph_memory(stream, Workspace::HEADER_BYTES) }?)
    }
}

#[cfg(all(test, feature = "emulator"))]
mod tests {
    use super::*;
    use crate::{EmulatorOptions, Stream};

    /// As another binding would lend it.
    fn foreign(stream: &Stream) -> StreamRef<'_> {
        StreamRef::new(stream.handle(), stream.device().origin())
    }

    #[test]
    fn only_synchronising_frees_it_from_a_foreign_stream() -> Result<()> {
        let device = Device::emulator(EmulatorOptions::default())?;
        let (first, second, mut workspace) =
            (device.stream()?, device.stream()?, device.workspace(0)?);
        workspace.claim(foreign(&first))?;
        workspace.claim(foreign(&first))?;
        for other in [foreign(&second), (&second).into()] {
            let refusal = workspace.claim(other).unwrap_err().to_string();
            assert!(refusal.starts_with("workspace is in use on another stream"), "{refusal}");
        }
        second.capture(|| workspace.claim(foreign(&second)))?;
        workspace.synchronize()?;
        workspace.claim(foreign(&second))
    }
}
