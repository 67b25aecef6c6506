//! Combining attention over separate sets of keys.

use std::ffi::c_void;

use fmha::Merger;

use crate::arguments::{address, array, borrow, create, destroy};
use crate::status::{Failure, guard};
use crate::{choices, fmha_device, fmha_dtype, fmha_status};

/// Turns attention over each part of the keys into attention over all of them.
pub struct fmha_merger(Merger);

/// The result of attention over some of the keys. A row is one query in one head.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_part {
    /// `[rows, value_dim]` with no gaps, aligned to 16 bytes.
    pub out: *const c_void,
    /// `[rows]`.
    pub lse: *const f32,
}

/// Loads the kernel that merges outputs of this type. Do so before capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_merger_create(
    device: *const fmha_device,
    dtype: fmha_dtype,
    value_dim: usize,
    merger: *mut *mut fmha_merger,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("merger", merger, || {
            let device = &borrow("device", device)?.0;
            Ok(fmha_merger(device.merger(choices::dtype("dtype", dtype)?, value_dim)?))
        })
    })
}

/// Queues the merge of 1 to 16 parts, listed in host memory. `out` may be one part's output; otherwise
/// it and `lse` overlap nothing. `lse` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_merger_run(
    merger: *const fmha_merger,
    stream: *mut c_void,
    rows: usize,
    parts: *const fmha_part,
    part_count: usize,
    out: *mut c_void,
    lse: *mut f32,
) -> fmha_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let merger = unsafe { &borrow("merger", merger)?.0 };
        if !(1..=Merger::MAX_PARTS).contains(&part_count) {
            let allowed = format_args!("from 1 to {}", Merger::MAX_PARTS);
            return Err(Failure::invalid("part_count", part_count, allowed));
        }
        // SAFETY: the crate's contract.
        let parts = unsafe { array("parts", parts, part_count)?.as_ref() };
        let mut addresses = [(0, 0); Merger::MAX_PARTS];
        for (pair, part) in addresses.iter_mut().zip(parts) {
            *pair = (address(part.out), address(part.lse));
        }
        let parts = &addresses[..part_count];
        // SAFETY: the crate's contract.
        Ok(unsafe { merger.run_raw(stream, rows, parts, address(out), address(lse)) }?)
    })
}

/// Releases a merger, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_merger_destroy(merger: *mut fmha_merger) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(merger) });
}
