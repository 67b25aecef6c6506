//! Packs a mask of bools into the bits that the kernels read.

use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::memory::{Memory, pointer};
use crate::tensor::{Kind, Tensor};

/// Queues the packing of `[rows, keys]` bools into `[rows, ceil(keys / 32)]` words.
#[pyfunction]
pub(crate) fn pack_mask<'py>(
    gpu: &Gpu,
    stream: usize,
    mask: &Bound<'py, PyAny>,
    words: &Bound<'py, PyAny>,
) -> Result<()> {
    let axes = [("rows", None), ("keys", None)];
    let mask = Tensor::read_contiguous(gpu, "mask", mask, Kind::Bool, &axes)?;
    let [.., rows, keys] = mask.shape;
    let axes = [("rows", Some(rows)), ("words", Some(keys.div_ceil(32)))];
    let words = Tensor::read_contiguous(gpu, "words", words, Kind::I32, &axes)?;

    let mut memory = Memory::new(gpu);
    let (from, to) = (memory.address(&mask)?, memory.address(&words)?);
    let packer = gpu.device.mask_packer()?;
    // SAFETY: the stream and both tensors are PyTorch's, on the packer's device, and have these
    // extents. The words are new. PyTorch reuses memory in stream order.
    unsafe { packer.run_raw(pointer(stream), from, to, rows, keys) }?;
    memory.publish([&words])
}
