//! Copying slots or pages within a cache.

use std::ffi::c_void;

use fmha::{Copier, CopyPointers};

use crate::arguments::{address, borrow, create, destroy};
use crate::choices::flag;
use crate::growable::Growable;
use crate::status::guard;
use crate::{fmha_device, fmha_problem, fmha_status};

/// Copies keys and values within a cache: accepted drafts, or pages that are shared and about to be written.
pub struct fmha_copier(Copier);

/// The device memory of some copies, which are made in order.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_copies {
    /// `sizeof(fmha_copies)`.
    pub size: usize,
    /// The number of copies.
    pub count: usize,
    /// `[count, 2]`: a source and a destination. One whose destination is outside the cache, such as -1, is skipped.
    /// If only its source is, the destination becomes NaN.
    pub pairs: *const c_void,
    /// Flag: they are `int64_t`. Otherwise they have 32 bits.
    pub pairs_are_64: u32,
    /// Flag: they name pages. Otherwise they name slots, as an append's do.
    pub are_pages: u32,
    /// The cache's keys.
    pub k: *mut c_void,
    /// The cache's values. NULL with `values_in_keys`.
    pub v: *mut c_void,
    /// The last 64 columns of the cache's keys, if they are apart.
    pub k_pe: *mut c_void,
    /// With `FMHA_SCALE_PER_TOKEN_AND_HEAD`, what a plan reads as `k_scale`.
    pub k_token_scales: *mut f32,
    /// Likewise `v_scale`.
    pub v_token_scales: *mut f32,
}

// SAFETY: it begins with its size, and the rest is addresses and numbers with no padding.
unsafe impl Growable for fmha_copies {}

/// Loads the kernel that copies within the cache of a problem. Do so before capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_copier_create(
    device: *const fmha_device,
    problem: *const fmha_problem,
    copier: *mut *mut fmha_copier,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("copier", copier, || {
            Ok(fmha_copier(borrow("device", device)?.0.copier(&fmha_problem::parse(problem)?)?))
        })
    })
}

/// Queues the copies on a stream. It only launches a kernel, so a graph can capture it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_copier_run(
    copier: *const fmha_copier,
    stream: *mut c_void,
    copies: *const fmha_copies,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let (copier, copies) = (&borrow("copier", copier)?.0, fmha_copies::read("copies", copies)?);
        let mut pointers = CopyPointers::new(
            copies.count,
            address(copies.pairs),
            address(copies.k),
            address(copies.v),
        );
        pointers.pairs_are_i64 = flag("pairs_are_64", copies.pairs_are_64)?;
        pointers.are_pages = flag("are_pages", copies.are_pages)?;
        pointers.k_pe = address(copies.k_pe);
        pointers.k_token_scales = address(copies.k_token_scales);
        pointers.v_token_scales = address(copies.v_token_scales);
        Ok(copier.run_raw(stream, &pointers)?)
    })
}

/// Releases a copier, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_copier_destroy(copier: *mut fmha_copier) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(copier) });
}
