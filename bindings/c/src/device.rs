//! Opening devices, and asking what they are and what they support.

use std::ffi::{c_char, c_void};

use fmha::{Device, DeviceInfo, EmulatorOptions};

use crate::arguments::{borrow, create, destroy, store};
use crate::growable::Growable;
use crate::status::guard;
use crate::{choices, fmha_chip, fmha_problem, fmha_status};

/// A CUDA context on one GPU, or an emulated GPU. It keeps the kernels that it has loaded.
pub struct fmha_device(pub(crate) Device);

/// What a device is.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_device_info {
    /// `sizeof(fmha_device_info)`, set by the caller.
    pub size: usize,
    /// The product name, ending in a zero.
    pub name: [c_char; 256],
    /// The major compute capability.
    pub capability_major: u32,
    /// The minor compute capability.
    pub capability_minor: u32,
    /// Flag: there are kernels for that capability.
    pub supported: u32,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// The size of device memory.
    pub memory_bytes: usize,
    /// The major CUDA version that the driver serves. 0 when emulated.
    pub cuda_major: u32,
    /// The minor CUDA version.
    pub cuda_minor: u32,
}

// SAFETY: it begins with its size, and the rest is numbers with no padding.
unsafe impl Growable for fmha_device_info {}

impl From<&DeviceInfo> for fmha_device_info {
    fn from(info: &DeviceInfo) -> Self {
        let mut name = [0; 256];
        let [letters @ .., _final_zero] = &mut name;
        for (letter, byte) in letters.iter_mut().zip(info.name.bytes()) {
            *letter = byte as c_char;
        }
        let (cuda_major, cuda_minor) = info.cuda_version.unwrap_or_default();
        Self {
            size: size_of::<Self>(),
            name,
            capability_major: info.capability.0,
            capability_minor: info.capability.1,
            supported: info.supported.into(),
            sm_count: info.sm_count,
            l2_bytes: info.l2_bytes,
            memory_bytes: info.memory_bytes,
            cuda_major,
            cuda_minor,
        }
    }
}

/// Says how many GPUs the driver sees.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_count(count: *mut usize) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        store("count", count, 0)?;
        store("count", count, Device::cuda_count()?)
    })
}

/// Opens a GPU on its primary context, which is the one that the CUDA runtime uses.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_open(
    ordinal: usize,
    device: *mut *mut fmha_device,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { create("device", device, || Ok(fmha_device(Device::cuda(ordinal)?))) })
}

/// Uses a `CUcontext`, which must outlive the device and everything made from it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_from_context(
    context: *mut c_void,
    device: *mut *mut fmha_device,
) -> fmha_status {
    // SAFETY: the crate's contract, and the caller keeps the context alive.
    guard(|| unsafe {
        create("device", device, || Ok(fmha_device(Device::from_context(context)?)))
    })
}

/// Opens a device that runs the same kernels on the CPU, slowly, for tests. Its memory comes from
/// `fmha_buffer_create`, and its stream is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_open_emulator(
    chip: fmha_chip,
    device: *mut *mut fmha_device,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("device", device, || {
            let options = EmulatorOptions::default().with_chip(choices::chip(chip)?);
            Ok(fmha_device(Device::emulator(options)?))
        })
    })
}

/// Describes the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_describe(
    device: *const fmha_device,
    info: *mut fmha_device_info,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        fmha_device_info::from(borrow("device", device)?.0.info()).write("info", info)
    })
}

/// Fails as `fmha_plan_create` would refuse the problem, but loads nothing.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_supports(
    device: *const fmha_device,
    problem: *const fmha_problem,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { Ok(borrow("device", device)?.0.supports(&fmha_problem::parse(problem)?)?) })
}

/// Releases a device, or does nothing with NULL. What was made from it keeps working.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_device_destroy(device: *mut fmha_device) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(device) });
}
