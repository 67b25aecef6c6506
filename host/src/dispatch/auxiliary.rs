//! Launches of the kernels that are not attention.
//!
//! # Safety
//! For every function here: `kernel` is the one that it is named for, the stream is live, and each
//! address is memory of its context, as large as the sizes imply.

use bytemuck::{Zeroable, bytes_of};
use fmha_abi::{
    AUXILIARY_THREADS, AppendParams, CacheFormat, Divisor, MergeParams, PackMaskParams, Part,
    RowCopy, Tensor,
};
use fmha_driver::{Kernel, Launch, Pdl, Stream};

use super::layout::tensor;
use crate::problem::{Checked, ScaleLayout};
use crate::{AppendPointers, DType, Device, Result, Strides};

/// Their CTAs that fill an SM.
const AUXILIARY_CTAS_PER_SM: u32 = 16;

/// A launch of such CTAs, with at least so many threads.
pub(super) fn auxiliary_launch(threads: u64) -> Launch {
    let blocks = threads.div_ceil(AUXILIARY_THREADS.into()) as u32;
    Launch { blocks, cluster: 1, threads: AUXILIARY_THREADS, shared_bytes: 0, pdl: Pdl::Off }
}

unsafe fn run(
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

/// Merges `parts`, each the addresses of an output and its LSE.
#[expect(clippy::too_many_arguments, reason = "they are the kernel's")]
pub(crate) unsafe fn merge(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    parts: &[(u64, u64)],
    out: u64,
    lse: u64,
    rows: usize,
    value_dim: usize,
) -> Result<()> {
    let mut params = MergeParams {
        whole: Part { out, lse },
        count: parts.len() as u32,
        rows: rows as u32,
        vectors: value_dim as u64 / 8,
        ..Zeroable::zeroed()
    };
    for (part, &(out, lse)) in params.parts.iter_mut().zip(parts) {
        *part = Part { out, lse };
    }
    let launch = auxiliary_launch(rows as u64 * params.vectors);
    // SAFETY: the caller's promises.
    unsafe { run(device, kernel, launch, stream, &[bytes_of(&params)]) }
}

/// Appends to the cache. For K and for V, `strides` are those of the new rows and of the cache.
pub(crate) unsafe fn append(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    problem: &Checked,
    pointers: &AppendPointers,
    strides: [[Strides; 2]; 2],
) -> Result<()> {
    let bytes = problem.dtype.bytes();
    let cache_bytes = problem.format.element_bytes();
    let value_dim = if problem.values_in_keys() { 0 } else { problem.shape.value_dim };
    let copy = |index: usize, [from, to, scale]: [u64; 3], dim| RowCopy {
        from: Tensor { address: from, ..tensor(strides[index][0], bytes) },
        to: Tensor { address: to, ..tensor(strides[index][1], cache_bytes) },
        row_bytes: (dim * bytes) as u64,
        scale,
        scale_stride: if problem.format.scales()[index] == ScaleLayout::PerKvHead { 4 } else { 0 },
    };
    let (pages, page_size) = problem.cache.extents(problem.shape.batch);
    let params = AppendParams {
        slots: pointers.slots,
        tokens: pointers.tokens as u32,
        heads: Divisor::new(problem.shape.kv_heads as u32),
        pages: pages as u32,
        page_size: Divisor::new(page_size as u32),
        copies: [
            copy(0, [pointers.new_k, pointers.k, pointers.k_scale], problem.shape.head_dim),
            copy(1, [pointers.new_v, pointers.v, pointers.v_scale], value_dim),
        ],
        format: if cache_bytes == bytes { CacheFormat::Half } else { problem.format.code() } as u32,
        from_f16: (problem.dtype == DType::F16).into(),
    };
    let launch = auxiliary_launch((pointers.tokens * problem.shape.kv_heads) as u64 * 32);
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
