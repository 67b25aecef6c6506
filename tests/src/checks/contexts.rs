//! A device other than the one that was planned on gives the right result or a typed error.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr;

use anyhow::{Context, Result, ensure};
use fmha::Device;
use libloading::Library;

use super::invalid::expect_refused;
use crate::case::Case;
use crate::harness::{Harness, emulator_like};
use crate::run::Run;
use crate::sample::Sample;

checks! { "contexts":
    another_devices_arguments_are_refused,
    another_context_may_be_current: Gpu,
}

const DRIVER_LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// A new context on the first GPU, current on this thread until it is dropped.
struct SecondContext {
    handle: *mut c_void,
    get_current: unsafe extern "C" fn(*mut *mut c_void) -> c_int,
    destroy: unsafe extern "C" fn(*mut c_void) -> c_int,
    _driver: Library,
}

impl SecondContext {
    fn new() -> Result<Self> {
        type Create = unsafe extern "C" fn(*mut *mut c_void, c_uint, c_int) -> c_int;
        // SAFETY: this is the driver that `fmha` has already loaded and started, each function has
        // the signature that `cuda.h` gives it, and the library is kept as long as they are.
        unsafe {
            let driver = Library::new(DRIVER_LIBRARY)?;
            let get_current = *driver.get(b"cuCtxGetCurrent\0")?;
            let destroy = *driver.get(b"cuCtxDestroy_v2\0")?;
            let mut handle = ptr::null_mut();
            let status = driver.get::<Create>(b"cuCtxCreate_v2\0")?(&mut handle, 0, 0);
            ensure!(status == 0, "cuCtxCreate failed with status {status}");
            Ok(Self { handle, get_current, destroy, _driver: driver })
        }
    }

    fn is_current(&self) -> bool {
        let mut current = ptr::null_mut();
        // SAFETY: the call only writes `current`.
        unsafe { (self.get_current)(&mut current) == 0 && current == self.handle }
    }
}

impl Drop for SecondContext {
    fn drop(&mut self) {
        // SAFETY: this is the context's only owner.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// Swaps in the other device's stream, workspace and Q, one at a time.
fn expect_arguments_refused(device: &Device, other: &Device) -> Result<()> {
    type Swap = fn(&mut Run, &mut Run);
    let swaps: [(&str, Swap); 3] = [
        ("stream", |a, b| std::mem::swap(&mut a.stream, &mut b.stream)),
        ("workspace", |a, b| std::mem::swap(&mut a.workspace, &mut b.workspace)),
        ("q", |a, b| std::mem::swap(&mut a.buffers.q, &mut b.buffers.q)),
    ];
    let sample = Sample::new(&Case::default())?;
    let (mut run, mut foreign) = (Run::new(device, &sample)?, Run::new(other, &sample)?);
    for (argument, swap) in swaps {
        swap(&mut run, &mut foreign);
        expect_refused(run.launch(), argument)?;
        swap(&mut run, &mut foreign);
    }
    run.once()?.judge(&sample)
}

fn another_devices_arguments_are_refused(harness: &Harness) -> Result<()> {
    let device = harness.device();
    expect_arguments_refused(device, &emulator_like(device, 1)?)
}

fn another_context_may_be_current(harness: &Harness) -> Result<()> {
    let (device, sample) = (harness.device(), Sample::new(&Case::default())?);
    let mut planned_before = Run::new(device, &sample)?;
    let context = SecondContext::new()?;

    planned_before.once()?.judge(&sample).context("planned before the context changed")?;
    Run::verified(device, &sample).context("planned after the context changed")?;
    ensure!(context.is_current(), "fmha left the thread's current context changed");

    // SAFETY: `other` is declared after the context, and so is dropped before it.
    let other = unsafe { Device::from_context(context.handle) }?;
    if other.info().supported {
        Run::verified(&other, &sample).context("on the second context")?;
        expect_arguments_refused(device, &other)?;
    }
    Ok(())
}
