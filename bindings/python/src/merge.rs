//! Merges the results of the same queries over different keys.

use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::{Memory, pointer};
use crate::tensor::{Kind, Tensor, rank};

/// Queues the merge of `outs` and `lses` into `out` and `lse`. Outputs are `[batch, tokens, heads, dim]`, or have no
/// batch axis. Each LSE has its heads before its tokens if it is `by_head`, and otherwise after them.
#[pyfunction]
pub(crate) fn merge<'py>(
    gpu: &Gpu,
    stream: usize,
    outs: Vec<Bound<'py, PyAny>>,
    lses: Vec<Bound<'py, PyAny>>,
    out: &Bound<'py, PyAny>,
    lse: Option<&Bound<'py, PyAny>>,
    by_head: bool,
) -> Result<()> {
    const AXES: [&str; 4] = ["batch", "tokens", "heads", "dim"];
    if outs.len() != lses.len() {
        return Err(Error::wrong_value(format_args!(
            "lses has {} tensors, but must have {}",
            lses.len(),
            outs.len()
        )));
    }
    let axes = &AXES.map(|axis| (axis, None))[usize::from(rank(out) == 3)..];
    let out = Tensor::read(gpu, "out", out, &[Kind::Bf16, Kind::F16], axes)?.without_gaps()?;
    let [batch, tokens, heads, dim] = out.shape;
    let out_axes = out.axes_but_for(AXES, Some(dim));
    let mut lse_axes = out_axes[..axes.len() - 1].to_vec();
    let mut merger = gpu.device.merger(out.dtype(), dim)?;
    if by_head {
        lse_axes.swap(axes.len() - 3, axes.len() - 2);
        merger = merger.with_lse_by_head(heads, tokens)?;
    }
    let read_lse = |name, object| Tensor::read_contiguous(gpu, name, object, Kind::F32, &lse_axes);
    let lse = lse.map(|lse| read_lse("lse", lse)).transpose()?;

    let (mut memory, mut parts) = (Memory::new(gpu), Vec::new());
    for (part, part_lse) in outs.iter().zip(&lses) {
        let part = Tensor::read_contiguous(gpu, "outs", part, out.kind, &out_axes)?;
        parts.push((memory.address(&part)?, memory.address(&read_lse("lses", part_lse)?)?));
    }
    let (to, lse_to) = (memory.address(&out)?, memory.address(&lse)?);
    // SAFETY: the stream and the tensors are PyTorch's, on the merger's device, and have these extents. An output
    // that overlaps an input gets only wrong numbers. PyTorch reuses memory in stream order.
    unsafe { merger.run_raw(pointer(stream), batch * tokens * heads, &parts, to, lse_to) }?;
    memory.publish([&out].into_iter().chain(&lse))
}
