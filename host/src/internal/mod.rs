//! For the command line, the conformance suite and the bindings, which depend on this crate's exact
//! version. Anything here may change in any release.

mod accuracy;
mod optional;

use std::sync::Arc;
use std::time::Duration;

use bytemuck::Pod;
use fmha_driver::Driver;

pub use accuracy::{Expected, Report, RowReport, plain_attention};
pub use optional::SetIfSome;

use crate::device::Backend;
pub use crate::plan::Indices;
use crate::problem::Checked;
use crate::{Buffer, Device, Error, Plan, Problem, Result, Stream, Workspace, kernels};

/// A device over any driver, such as one that wraps the emulator.
pub fn device_over(driver: Arc<dyn Driver>) -> Device {
    Device::new(Backend::Custom(driver))
}

/// Changes the order in which an emulated device runs threads. Other devices ignore it.
#[cfg(feature = "emulator")]
pub fn set_emulator_seed(device: &Device, seed: u64) {
    if let Backend::Emulator(emulator) = device.backend() {
        emulator.set_seed(seed);
    }
}

/// How long the device takes over what `work` queues on `stream`, by events. Waits for it.
pub fn time(stream: &Stream, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
    let mut outcome = Ok(());
    let mut queue = || {
        outcome = work();
        Ok(())
    };
    // SAFETY: the stream is borrowed, and this is its own driver.
    let elapsed = unsafe { stream.device().driver().time(stream.handle(), &mut queue) };
    outcome?;
    Ok(elapsed?)
}

/// Copies `len` elements between two buffers of one device.
pub fn copy<T: Pod>(
    to: &mut Buffer<T>,
    to_start: usize,
    from: &Buffer<T>,
    from_start: usize,
    len: usize,
) -> Result<()> {
    to.device().check_owns("from", from.device().origin())?;
    let (destination, bytes) = to.locate(to_start, len)?;
    let (source, _) = from.locate(from_start, len)?;
    if bytes > 0 {
        // SAFETY: each range lies inside its buffer, and the borrows make those two distinct.
        unsafe { to.device().driver().copy(destination, source, bytes) }?;
    }
    Ok(())
}

/// The memory of a workspace, to inspect its header or spoil the rest.
pub fn workspace_buffer(workspace: &mut Workspace) -> &mut Buffer<u8> {
    &mut workspace.buffer
}

/// [`Plan::check`] for lengths, offsets and a page table that are on the host.
pub fn check_indices(problem: &Problem, indices: &Indices<'_>) -> Result<()> {
    indices.check(&Checked::new(problem)?)
}

/// A kernel that ships in this crate.
#[derive(Clone, Debug)]
pub struct KernelInfo {
    /// The name of its entry point.
    pub name: &'static str,
    /// The compute capabilities that it runs on.
    pub capabilities: &'static [(u32, u32)],
    /// Whether it has been run on such a GPU, and not only assembled and emulated.
    pub has_run_on_hardware: bool,
    /// Its type and dims, in a line.
    pub summary: String,
}

/// A kernel as one device compiled it.
#[derive(Clone, Copy, Debug)]
pub struct LoadedKernel {
    /// Registers per thread. Zero on the emulator.
    pub registers: u32,
    /// Local memory per thread. Anything but zero means that the driver's compiler spilled.
    pub local_bytes: u32,
    /// How long it took to unpack and compile.
    pub load_time: Duration,
}

/// Every kernel that ships.
pub fn kernels() -> Vec<KernelInfo> {
    kernels::ALL
        .iter()
        .map(|kernel| KernelInfo {
            name: kernel.spec.name,
            capabilities: kernel.spec.chip.capabilities(),
            has_run_on_hardware: kernel.spec.chip.has_run_on_hardware(),
            summary: kernel.summary(),
        })
        .collect()
}

/// The attention kernels that a plan for `problem` would launch, in order. None is loaded.
pub fn choose_kernels(device: &Device, problem: &Problem) -> Result<Vec<&'static str>> {
    Ok(device.choose(&Checked::new(problem)?)?.kernel_names())
}

/// The attention kernels that a plan launches, in order.
pub fn kernel_names(plan: &Plan) -> Vec<&'static str> {
    plan.kernel_names()
}

/// The last of them.
pub fn kernel_name(plan: &Plan) -> &'static str {
    plan.kernel_names().pop().unwrap_or_default()
}

/// Describes a kernel, if the device has loaded it.
pub fn loaded_kernel(device: &Device, name: &str) -> Option<LoadedKernel> {
    let (kernel, load_time) = device.kernels().get(name)?;
    Some(LoadedKernel { registers: kernel.registers, local_bytes: kernel.local_bytes, load_time })
}

/// Loads one of [`kernels()`], unless the device already has, and describes it.
pub fn load_kernel(device: &Device, name: &str) -> Result<LoadedKernel> {
    let unknown = || Error::invalid("kernel", name, "the name of a kernel that ships");
    let embedded =
        kernels::ALL.iter().find(|kernel| kernel.spec.name == name).ok_or_else(unknown)?;
    device.kernels().load(device.driver(), embedded)?;
    loaded_kernel(device, name).ok_or_else(unknown)
}
