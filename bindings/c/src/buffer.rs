//! Device memory, for the emulator and for programs with no other CUDA binding.

use std::ffi::c_void;
use std::ptr;

use fmha::Buffer;

use crate::arguments::{array, borrow, create, destroy, non_null, store};
use crate::status::guard;
use crate::{fmha_device, fmha_status};

/// Device memory, for the emulator or a program with no other way to get it. Reading, writing and
/// destroying it wait for all work on the device, so keep them away from a graph capture.
pub struct fmha_buffer(Buffer<u8>);

/// Allocates `bytes` of zeros, aligned to 256 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_buffer_create(
    device: *const fmha_device,
    bytes: usize,
    buffer: *mut *mut fmha_buffer,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("buffer", buffer, || Ok(fmha_buffer(borrow("device", device)?.0.zeros(bytes)?)))
    })
}

/// Gives the device address of the first byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_buffer_address(
    buffer: *const fmha_buffer,
    address: *mut *mut c_void,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let start = borrow("buffer", buffer)?.0.address() as usize;
        store("address", address, ptr::without_provenance_mut(start))
    })
}

/// Copies `bytes` from the host into the buffer at `offset`. No other call may use it meanwhile.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_buffer_write(
    buffer: *mut fmha_buffer,
    offset: usize,
    data: *const c_void,
    bytes: usize,
) -> fmha_status {
    // SAFETY: the crate's contract, and the caller has the buffer to itself.
    guard(|| unsafe {
        let buffer = &mut non_null("buffer", buffer)?.as_mut().0;
        Ok(buffer.write_at(offset, array("data", data.cast(), bytes)?.as_ref())?)
    })
}

/// Copies `bytes` from the buffer at `offset` to the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_buffer_read(
    buffer: *const fmha_buffer,
    offset: usize,
    data: *mut c_void,
    bytes: usize,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let buffer = &borrow("buffer", buffer)?.0;
        Ok(buffer.read_at(offset, array("data", data.cast(), bytes)?.as_mut())?)
    })
}

/// Frees a buffer, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_buffer_destroy(buffer: *mut fmha_buffer) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(buffer) });
}
