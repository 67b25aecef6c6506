//! Chooses a kernel for a problem, and launches it.

use fmha_driver::{DeviceInfo, Driver, Kernel, Stream};

use crate::kernels::{self, Embedded};
use crate::problem::Checked;
use crate::{Error, Pointers, Result};

/// A decode kernel and how to launch it.
pub(crate) struct Decode;

impl Decode {
    pub(crate) fn choose(_device: &DeviceInfo, problem: &Checked) -> Result<Self> {
        Err(Error::unsupported("dtype", problem.dtype, "none"))
    }

    pub(crate) fn kernel(&self) -> &'static Embedded {
        &kernels::READ
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        fmha_abi::WORKSPACE_HEADER_BYTES
    }

    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw).
    pub(crate) unsafe fn launch(
        &self,
        _driver: &dyn Driver,
        _kernel: Kernel,
        _stream: Stream,
        _pointers: &Pointers,
    ) -> Result<()> {
        Err(Error::unsupported("kernel", "decode", "none"))
    }
}

/// # Safety
/// The stream is live, and the range is memory of its context.
pub(crate) unsafe fn read_only(
    _driver: &dyn Driver,
    _kernel: Kernel,
    _stream: Stream,
    _address: u64,
    _bytes: usize,
) -> Result<()> {
    Err(Error::unsupported("kernel", "read_only", "none"))
}
