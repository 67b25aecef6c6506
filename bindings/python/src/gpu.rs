//! A device, and the workspace of each of its streams.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use fmha::{Device, EmulatorOptions, Workspace};
use pyo3::prelude::*;

use crate::error::Result;

/// Growing waits for the device, so a workspace starts large enough for most calls.
const LEAST_WORKSPACE_BYTES: usize = 4 << 20;

/// What runs the calls on one `torch.device`.
#[pyclass(frozen, module = "fmha._native")]
pub(crate) struct Gpu {
    pub(crate) device: Device,
    /// The `torch.device` that every tensor of a call must be on.
    pub(crate) place: Py<PyAny>,
    pub(crate) is_emulated: bool,
    /// By stream. They come from the driver, because PyTorch's allocator may at any time be serving
    /// from the private pool of a compiled graph, where nothing may outlive the call.
    workspaces: Mutex<HashMap<usize, Workspace>>,
}

#[pymethods]
impl Gpu {
    /// Opens the GPU behind a CUDA device, on the context that PyTorch uses.
    #[staticmethod]
    fn cuda(place: Bound<'_, PyAny>) -> Result<Self> {
        let device = Device::cuda(place.getattr("index")?.extract()?)?;
        Ok(Self::new(device, place.unbind(), false))
    }

    /// For tests: an emulated Hopper that takes CPU tensors.
    #[staticmethod]
    fn emulated(py: Python<'_>) -> Result<Self> {
        let place = py.import("torch")?.call_method1("device", ("cpu",))?;
        Ok(Self::new(Device::emulator(EmulatorOptions::default())?, place.unbind(), true))
    }
}

impl Gpu {
    fn new(device: Device, place: Py<PyAny>, is_emulated: bool) -> Self {
        Self { device, place, is_emulated, workspaces: Mutex::default() }
    }

    /// Lends the stream's workspace to one run. The lock keeps threads that share a stream from
    /// interleaving their launches.
    pub(crate) fn with_workspace(
        &self,
        stream: usize,
        bytes: usize,
        run: impl FnOnce(&Workspace) -> fmha::Result<()>,
    ) -> fmha::Result<()> {
        let mut workspaces = self.workspaces.lock().unwrap_or_else(PoisonError::into_inner);
        if workspaces.get(&stream).is_none_or(|workspace| workspace.bytes() < bytes) {
            let bytes = bytes.next_power_of_two().max(LEAST_WORKSPACE_BYTES);
            // Dropping the old one waits for the runs that use it.
            workspaces.insert(stream, self.device.workspace(bytes)?);
        }
        run(&workspaces[&stream])
    }
}
