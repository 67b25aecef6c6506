//! Making the inputs that change scores: masks and ALiBi slopes.

use std::ffi::c_void;

use fmha::MaskPacker;

use crate::arguments::{address, array, borrow, create, destroy};
use crate::status::{Failure, guard};
use crate::{fmha_device, fmha_status};

/// The slopes pass through a vector, and failing to allocate one would abort the process.
const MAX_ALIBI_HEADS: usize = 1 << 20;

/// Turns a mask with a byte for each key into the words that a run takes.
pub struct fmha_mask_packer(MaskPacker);

/// Loads the kernel that packs masks. Do so before capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_mask_packer_create(
    device: *const fmha_device,
    packer: *mut *mut fmha_mask_packer,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("packer", packer, || {
            Ok(fmha_mask_packer(borrow("device", device)?.0.mask_packer()?))
        })
    })
}

/// Queues the packing of `bools`, `[rows, keys]` in which anything but 0 is visible, into `words`,
/// `[rows, ceil(keys / 32)]`. Both are device memory with no gaps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_mask_packer_run(
    packer: *const fmha_mask_packer,
    stream: *mut c_void,
    bools: *const u8,
    words: *mut u32,
    rows: usize,
    keys: usize,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let packer = &borrow("packer", packer)?.0;
        Ok(packer.run_raw(stream, address(bools), address(words), rows, keys)?)
    })
}

/// Releases a packer, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_mask_packer_destroy(packer: *mut fmha_mask_packer) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(packer) });
}

/// Writes the standard ALiBi slope of each of `heads` heads, at most 2^20, into host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_alibi_slopes(heads: usize, slopes: *mut f32) -> fmha_status {
    guard(|| {
        if heads > MAX_ALIBI_HEADS {
            return Err(Failure::invalid(
                "heads",
                heads,
                format_args!("at most {MAX_ALIBI_HEADS}"),
            ));
        }
        // SAFETY: the crate's contract.
        let slopes = unsafe { array("slopes", slopes, heads)?.as_mut() };
        slopes.copy_from_slice(&fmha::alibi_slopes(heads));
        Ok(())
    })
}
