//! Launches of the kernels that are not attention.
//!
//! # Safety
//! For every function here: `kernel` is the one that it is named for, the stream is live, and each
//! address is memory of its context, as large as the sizes imply.

use bytemuck::{Zeroable, bytes_of};
use fmha_abi::{AUXILIARY_THREADS, Divisor, MergeParams, PackMaskParams, Part};
use fmha_driver::{Kernel, Launch, Pdl, Stream};

use crate::{Device, Result};

/// Their CTAs that fill an SM.
const AUXILIARY_CTAS_PER_SM: u32 = 16;

/// A launch of such CTAs, with at least so many threads.
pub(super) fn auxiliary_launch(threads: u64) -> Launch {
    let blocks = threads.div_ceil(AUXILIARY_THREADS.into()) as u32;
    Launch { blocks, cluster: 1, threads: AUXILIARY_THREADS, shared_bytes: 0, pdl: Pdl::Off }
}

pub(super) unsafe fn run(
    device: &Device,
    kernel: Kernel,
    launch: Launch,
    stream: Stream,
    arguments: &[&[u8]],
) -> Result<()> {
    let launch = Launch { pdl: Pdl::dependent_if(device.pdl()), ..launch };
    // SAFETY: the caller's promises.
    Ok(unsafe { device.driver().launch(kernel, &launch, stream, arguments) }?)
}

/// Merges `parts`, each the addresses of an output and its LSE, which has so many `tokens` for each of `heads` in turn.
#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
pub(crate) unsafe fn merge(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    parts: &[(u64, u64)],
    out: u64,
    lse: u64,
    [rows, value_dim]: [usize; 2],
    [heads, tokens]: [usize; 2],
) -> Result<()> {
    let mut params = MergeParams {
        whole: Part { out, lse },
        count: parts.len() as u32,
        rows: rows as u32,
        vectors: value_dim as u64 / 8,
        heads: Divisor::new(heads as u32),
        tokens: Divisor::new(tokens as u32),
        ..Zeroable::zeroed()
    };
    for (part, &(out, lse)) in params.parts.iter_mut().zip(parts) {
        *part = Part { out, lse };
    }
    let launch = auxiliary_launch(rows as u64 * params.vectors);
    // SAFETY: the caller's promises.
    unsafe { run(device, kernel, launch, stream, &[bytes_of(&params)]) }
}

/// Packs rows of bytes into rows of bits.
pub(crate) unsafe fn pack_mask(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    bools: u64,
    words: u64,
    rows: usize,
    keys: usize,
) -> Result<()> {
    let params = PackMaskParams { bools, words, rows: rows as u64, keys: keys as u64 };
    let whole_gpu = device.info().sm_count * AUXILIARY_CTAS_PER_SM * AUXILIARY_THREADS;
    let launch = auxiliary_launch((params.rows * params.keys.div_ceil(32)).min(whole_gpu.into()));
    // SAFETY: the caller's promises.
    unsafe { run(device, kernel, launch, stream, &[bytes_of(&params)]) }
}
