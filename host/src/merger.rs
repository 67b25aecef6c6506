//! Combines attention over separate sets of keys, on the device.

use std::ffi::c_void;

use fmha_abi::{Job, MAX_MERGED_PARTS};
use fmha_driver::Kernel;

use crate::element::Kind;
use crate::problem::{INDEX_BITS, Operand, below, check_value_dim};
use crate::{DType, Device, Error, Result, StreamRef, View, ViewMut, dispatch};

/// Turns the `(out, lse)` of attention over each part of the keys into attention over all of them.
/// Made by [`Device::merger`].
///
/// ```text
/// lse = ln(sum over parts i of exp(lse[i]))
/// out = sum over parts i of exp(lse[i] - lse) * out[i]
/// ```
///
/// The parts may be a prefix that a batch shares and each sequence's own keys, or keys sharded across
/// GPUs. Give a sink to one part only, or it counts once for each. Where a part's LSE is `-inf` it
/// counts for nothing, whatever its output holds.
///
/// A run is one launch and needs no workspace, so a CUDA graph can capture it.
///
/// ```no_run
/// # use fmha::{DType, Device, bf16};
/// # let (device, rows) = (Device::cuda(0)?, 32);
/// # let (stream, mut out) = (device.stream()?, device.zeros::<bf16>(rows * 128)?);
/// # let (near, near_lse) = (device.zeros::<bf16>(rows * 128)?, device.zeros::<f32>(rows)?);
/// # let (far, far_lse) = (device.zeros::<bf16>(rows * 128)?, device.zeros::<f32>(rows)?);
/// let merger = device.merger(DType::Bf16, 128)?;
/// let parts = [(near.view(), near_lse.view()), (far.view(), far_lse.view())];
/// merger.run(&stream, rows, &parts, &mut out, None)?;
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Debug)]
pub struct Merger {
    device: Device,
    dtype: DType,
    value_dim: usize,
    /// The heads and the tokens of an LSE that is by head. With one of each, it is in the order of the rows.
    lse_axes: [usize; 2],
    kernel: Kernel,
}

/// What a run asks of its tensors.
struct Operands {
    rows: usize,
    part_out: Operand,
    part_lse: Operand,
    out: Operand,
    lse: Operand,
}

impl Merger {
    /// The most parts that one run combines. For more, merge the results of several runs.
    pub const MAX_PARTS: usize = MAX_MERGED_PARTS;

    pub(crate) fn new(device: &Device, dtype: DType, value_dim: usize) -> Result<Self> {
        if dtype.is_8_bit() {
            return Err(Error::invalid("dtype", dtype, "bf16 or f16, the type of the outputs"));
        }
        check_value_dim(value_dim)?;
        let kernel = device.load(Job::Merge(dtype.element()))?;
        Ok(Self { device: device.clone(), dtype, value_dim, lse_axes: [1; 2], kernel })
    }

    /// Takes outputs as `[batch, tokens, heads, value_dim]` and each LSE as `[batch, heads, tokens]`, as
    /// FlashAttention gives them. Packed tokens are a batch of one.
    pub fn with_lse_by_head(self, heads: usize, tokens: usize) -> Result<Self> {
        below("heads * tokens", heads.max(1).saturating_mul(tokens.max(1)), INDEX_BITS)?;
        Ok(Self { lse_axes: [heads, tokens], ..self })
    }

    /// Queues the merge on `stream`, after checking each tensor's type, size and device.
    ///
    /// Each part is an output, `[rows, value_dim]` with no gaps and aligned to 16 bytes, and its f32
    /// LSE, `[rows]`. A row is one query in one head, in any order that all the parts share. `out`,
    /// and `lse` if it is wanted, are laid out likewise.
    pub fn run<'a, 'b>(
        &self,
        stream: impl Into<StreamRef<'a>>,
        rows: usize,
        parts: &[(View<'_>, View<'_>)],
        out: impl Into<ViewMut<'b>>,
        lse: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let (device, stream) = (&self.device, stream.into());
        device.check_owns("stream", stream.origin)?;
        let wanted = self.operands(rows, parts.len())?;
        let mut addresses = [(0, 0); Self::MAX_PARTS];
        for (address, (out, lse)) in addresses.iter_mut().zip(parts) {
            *address = (
                out.checked_address(device, &wanted.part_out)?,
                lse.checked_address(device, &wanted.part_lse)?,
            );
        }
        let (out, lse) = (out.into().0, lse.map(|lse| lse.0));
        let views = parts.iter().flat_map(|&(out, lse)| [out, lse]).chain([out]).chain(lse);
        let out = out.checked_address(device, &wanted.out)?;
        let lse = lse.map_or(Ok(0), |lse| lse.checked_address(device, &wanted.lse))?;
        // SAFETY: the stream and all the memory belong to this context, each tensor is large enough,
        // and the outputs are borrowed exclusively. Freeing a buffer waits for the work that uses it.
        stream.launch_using(views, || unsafe {
            self.launch(stream.handle, &wanted, &addresses[..parts.len()], out, lse)
        })
    }

    /// [`Merger::run`] for a `CUstream` and device addresses. An `lse` of zero is not written.
    ///
    /// # Safety
    /// - `stream` is a live stream of the device's context.
    /// - Each address is memory of that context that holds `rows` rows, and stays allocated until the
    ///   work is done.
    /// - `out` may be the very address of one part's output. Otherwise it and `lse` overlap neither
    ///   each other nor any part.
    pub unsafe fn run_raw(
        &self,
        stream: *mut c_void,
        rows: usize,
        parts: &[(u64, u64)],
        out: u64,
        lse: u64,
    ) -> Result<()> {
        let wanted = self.operands(rows, parts.len())?;
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promises.
        unsafe { self.launch(stream, &wanted, parts, out, lse) }
    }

    /// # Safety
    /// As for [`Merger::run_raw`], and `wanted` was worked out for this many parts.
    unsafe fn launch(
        &self,
        stream: fmha_driver::Stream,
        wanted: &Operands,
        parts: &[(u64, u64)],
        out: u64,
        lse: u64,
    ) -> Result<()> {
        for &(out, lse) in parts {
            wanted.part_out.check_address(out)?;
            wanted.part_lse.check_address(lse)?;
        }
        wanted.out.check_address(out)?;
        wanted.lse.check_address(lse)?;
        if wanted.rows == 0 {
            return Ok(());
        }
        if parts.iter().any(|&(_, part_lse)| part_lse == lse) {
            return Err(Error::invalid("lse", "a part's lse", "separate memory"));
        }
        let (device, shape) = (&self.device, [wanted.rows, self.value_dim]);
        // SAFETY: the caller's promises. The kernel is this type's merge, and the counts are in range.
        unsafe {
            dispatch::merge(device, self.kernel, stream, parts, out, lse, shape, self.lse_axes)
        }
    }

    fn operands(&self, rows: usize, parts: usize) -> Result<Operands> {
        if !(1..=Self::MAX_PARTS).contains(&parts) {
            let allowed = format_args!("from 1 to {} long", Self::MAX_PARTS);
            return Err(Error::invalid("parts", format_args!("{parts} long"), allowed));
        }
        below("rows", rows, INDEX_BITS)?;
        let period = self.lse_axes[0] * self.lse_axes[1];
        if !rows.is_multiple_of(period) {
            return Err(Error::invalid(
                "rows",
                rows,
                format_args!("a multiple of heads * tokens ({period})"),
            ));
        }
        let output = |name| Operand::rows(name, self.dtype.kind(), rows * self.value_dim);
        Ok(Operands {
            rows,
            part_out: output("a part's out"),
            part_lse: Operand::required("a part's lse", Kind::F32, rows),
            out: output("out"),
            lse: Operand::optional("lse", Kind::F32, rows),
        })
    }
}
