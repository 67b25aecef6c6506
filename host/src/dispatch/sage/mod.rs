//! Sage on 16-bit tensors: two or three launches quantise them into the workspace, and attention then runs as
//! if the caller had given int8.

#[cfg(all(test, feature = "emulator"))]
mod tests;

use bytemuck::{Zeroable, bytes_of};
use fmha_abi::{
    CtaRange, Divisor, Job, KernelSpec, MEAN_PARTS, QUANTISE_THREADS, QUANTISE_TOKENS,
    QuantiseParams, QuantiseStep, Quantised, Tensor,
};
use fmha_driver::{DeviceInfo, Driver, Kernel, Launch, Pdl, Stream};

use super::Target;
use super::layout::{bias, keys_at, lengths, main_paging, mask, rules, tensor};
use crate::element::Kind;
use crate::problem::{
    BlockScales, CacheFormat, Checked, CheckedStrides, Mode, ScaleLayout, Sizes, Values, span,
};
use crate::{Cache, DType, Error, Pointers, Result, Strides};

/// Each tensor in the workspace starts at a multiple of this.
const ALIGNMENT: usize = 256;
/// With more tiles than this for each SM, a CTA takes several. Lengths may be far below their bounds,
/// and a CTA that finds no work still takes time.
const CTAS_PER_SM: usize = 32;
/// The CTAs for each head even so, lest one long sequence in a large batch leave the GPU idle.
const LEAST_PARTS: usize = 4;

/// The launches that quantise.
pub(super) struct Quantising {
    pub(super) kernel: &'static KernelSpec,
    pdl: bool,
    /// With no addresses of input yet, and offsets in the workspace for what is written.
    params: QuantiseParams,
    workspace_end: usize,
}

/// Q, K or V, as it lies in the workspace: `[outer, heads, tokens, dim]`.
#[derive(Clone, Copy)]
struct Shape {
    batch: usize,
    /// The tokens of a packed tensor, which has no outer axis.
    packed: Option<usize>,
    /// The bound on a sequence's tokens.
    length: usize,
    heads: usize,
    dim: usize,
    /// Tokens to a scale.
    block: usize,
}

impl Shape {
    fn all(problem: &Checked) -> [Self; 3] {
        let &Checked { q_len, max_len, .. } = problem;
        let crate::problem::Shape { batch, heads, kv_heads, head_dim, value_dim, .. } =
            problem.shape;
        let [q_block, k_block, v_block] =
            if let Mode::Sage(sage) = problem.mode { sage.blocks() } else { [1; 3] };
        let packed = match problem.cache {
            Cache::Packed { tokens } => Some(tokens),
            _ => None,
        };
        let k =
            Self { batch, packed, length: max_len, heads: kv_heads, dim: head_dim, block: k_block };
        let q = Self {
            packed: problem.shape.packed_queries,
            length: q_len,
            heads,
            block: q_block,
            ..k
        };
        let all = [q, k, Self { dim: value_dim, block: v_block, ..k }];
        // Nothing runs then, so nothing needs room.
        let emptied = |shape| Self { batch: 0, packed: None, length: 0, ..shape };
        if problem.is_empty() { all.map(emptied) } else { all }
    }

    /// They saturate, and [`Self::bytes`] then refuses the tensor.
    fn strides(self) -> Strides {
        let head = self.packed.unwrap_or(self.length) * self.dim;
        let outer = if self.packed.is_some() { 0 } else { head.saturating_mul(self.heads) };
        Strides::new(outer, self.dim, head)
    }

    fn bytes(self) -> Result<usize> {
        let Strides { outer, head, .. } = self.strides();
        span("workspace", Kind::U8, &[(self.batch, outer), (self.heads, head)], head)
    }

    /// Scales for each sequence and head.
    fn blocks(self) -> usize {
        self.length.div_ceil(self.block)
    }

    fn scales(self) -> Result<usize> {
        span("workspace", Kind::F32, &[(self.batch * self.heads, self.blocks())], self.blocks())
    }

    /// As many CTAs for each head as keep the GPU busy.
    fn ctas(self, device: &DeviceInfo) -> Result<CtaRange> {
        let runs = self.length.div_ceil(self.block.max(QUANTISE_TOKENS as usize));
        let all_runs = self.batch * self.heads * runs;
        let runs_per_part = all_runs.div_ceil(device.sm_count as usize * CTAS_PER_SM).max(1);
        self.ctas_of(runs.div_ceil(runs_per_part).max(runs.min(LEAST_PARTS)))
    }

    fn ctas_of(self, parts: usize) -> Result<CtaRange> {
        let blocks = self.batch * self.heads * parts;
        // Two such ranges share a launch.
        if blocks >= 1 << 30 {
            let what = "the batch's count of blocks for sage to quantise";
            return Err(Error::unsupported(what, blocks, "fewer than 2^30"));
        }
        let (heads, parts) = (Divisor::new(self.heads as u32), Divisor::new(parts.max(1) as u32));
        Ok(CtaRange { count: blocks as u32, heads, parts })
    }
}

/// The problem that attention runs on what [`Quantising`] writes. A paged cache becomes dense.
pub(super) fn int8_problem(problem: &Checked) -> Result<Checked> {
    let [q, k, v] = Shape::all(problem);
    let blocks = |shape: Shape| BlockScales::covering(shape.length, shape.block);
    Ok(Checked {
        dtype: DType::Int8,
        q_scales: ScaleLayout::PerBlock(blocks(q)),
        format: CacheFormat::Sage { k: blocks(k), v: blocks(v) },
        cache: k.packed.map_or(Cache::dense(problem.max_len), |_| problem.cache),
        strides: CheckedStrides {
            q: q.strides(),
            k: k.strides(),
            v: Values::Rows(v.strides()),
            page_table: 0,
            ..problem.strides
        },
        sizes: Sizes {
            q: q.bytes()?,
            k: k.bytes()?,
            v: v.bytes()?,
            page_table: 0,
            q_scale: q.scales()?,
            k_scale: k.scales()?,
            v_scale: v.scales()?,
            score_offsets: problem.sizes.lse,
            ..problem.sizes
        },
        ..problem.clone()
    })
}

impl Quantising {
    /// For a 16-bit `problem` with Sage. It uses the workspace from `workspace_offset` on.
    pub(super) fn new(
        target: Target<'_>,
        problem: &Checked,
        workspace_offset: usize,
    ) -> Result<Self> {
        let Target { device, pdl, .. } = target;
        let (Some(kernel), Values::Rows(v_strides)) = (kernel(target, problem), problem.strides.v)
        else {
            return Err(Error::unsupported("sage", "set", "only attention without it"));
        };
        let mut workspace_end = workspace_offset;
        let mut place = |strides, element_bytes, elements: usize| {
            let offset = workspace_end.next_multiple_of(ALIGNMENT);
            workspace_end = offset + elements * element_bytes;
            Tensor { address: offset as u64, ..tensor(strides, element_bytes) }
        };
        let [q, k, v] = Shape::all(problem);
        // Each part of the mean is a row of f32, and a sequence has no more of them than tiles.
        let mean_parts = k.length.div_ceil(QUANTISE_TOKENS as usize).min(MEAN_PARTS as usize);
        let means = Shape { packed: None, length: mean_parts, ..k };
        // A bit for each key, in words that a warp finds one at a time.
        let words = if problem.scores.has_bias_or_mask() { k.length.div_ceil(32) } else { 0 };
        let live = Shape { packed: None, length: words, dim: 1, ..k };
        let [queries, keys] = lengths(problem);
        let mut params = QuantiseParams {
            batch: problem.shape.batch as u32,
            queries,
            keys,
            rules: rules(problem),
            group: Divisor::new(problem.shape.group_size() as u32),
            summing: k.ctas_of(mean_parts)?,
            finding: k.ctas_of(words.div_ceil(QUANTISE_THREADS as usize / 32))?,
            paging: main_paging(problem),
            mask: mask(problem),
            bias: bias(problem),
            live: place(live.strides(), size_of::<u32>(), live.bytes()?),
            mean_parts: place(means.strides(), size_of::<f32>(), means.bytes()?),
            offsets: place(problem.strides.lse, size_of::<f32>(), problem.sizes.lse),
            ..Zeroable::zeroed()
        };
        let mut quantised = |shape: Shape, strides| -> Result<_> {
            let scale_strides = Strides::new(shape.heads * shape.blocks(), 1, shape.blocks());
            Ok(Quantised {
                from: tensor(strides, problem.dtype.bytes()),
                to: place(shape.strides(), 1, shape.bytes()?),
                scales: place(scale_strides, size_of::<f32>(), shape.scales()?),
                dim: shape.dim as u32,
                block_log2: shape.block.ilog2(),
                ctas: shape.ctas(device)?,
                padding: 0,
            })
        };
        params.q = quantised(q, problem.strides.q)?;
        params.k = quantised(k, problem.strides.k)?;
        params.v = quantised(v, v_strides)?;
        Ok(Self { kernel, pdl, params, workspace_end })
    }

    pub(super) fn workspace_end(&self) -> usize {
        self.workspace_end
    }

    /// Quantises, and gives the pointers of the [`int8_problem`].
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and `kernel` is this one's.
    pub(super) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        kernel: Kernel,
        stream: Stream,
        pointers: &Pointers,
    ) -> Result<Pointers> {
        let mut params = self.with_addresses(pointers);
        let QuantiseParams { finding, summing, q, k, v, offsets, .. } = params;
        let KernelSpec { threads, shared_bytes, .. } = *self.kernel;
        for (step, blocks) in [
            (QuantiseStep::FindLiveKeys, finding.count),
            (QuantiseStep::SumKeys, summing.count + v.ctas.count),
            (QuantiseStep::ApplyMean, k.ctas.count + q.ctas.count),
        ] {
            if blocks != 0 {
                params.step = step as u32;
                let launch = Launch {
                    blocks,
                    cluster: 1,
                    threads,
                    shared_bytes,
                    pdl: Pdl::dependent_if(self.pdl),
                };
                // SAFETY: the caller's promises.
                unsafe { driver.launch(kernel, &launch, stream, &[bytes_of(&params)]) }?;
            }
        }
        Ok(Pointers {
            q: q.to.address,
            k: k.to.address,
            v: v.to.address,
            q_scale: q.scales.address,
            k_scale: k.scales.address,
            v_scale: v.scales.address,
            score_offsets: offsets.address,
            page_table: 0,
            ..*pointers
        })
    }

    fn with_addresses(&self, pointers: &Pointers) -> QuantiseParams {
        let mut params = self.params;
        params.queries.offsets = pointers.cu_seqlens_q;
        params.keys = keys_at(params.keys, pointers);
        params.paging.table = pointers.page_table;
        params.mask.address = pointers.mask;
        params.bias.tensor.address = pointers.bias;
        params.live.address =
            if params.finding.count == 0 { 0 } else { params.live.address + pointers.workspace };
        params.mean_parts.address += pointers.workspace;
        params.offsets.address += pointers.workspace;
        let tensors = [&mut params.q, &mut params.k, &mut params.v];
        for (tensor, from) in tensors.into_iter().zip([pointers.q, pointers.k, pointers.v]) {
            tensor.from.address = from;
            tensor.to.address += pointers.workspace;
            tensor.scales.address += pointers.workspace;
        }
        params
    }
}

/// The narrowest kernel that holds the rows.
fn kernel(target: Target<'_>, problem: &Checked) -> Option<&'static KernelSpec> {
    let widest = problem.shape.head_dim.max(problem.shape.value_dim) as u32;
    let fitting = crate::kernels::of(target.chip).filter_map(|kernel| {
        let Job::Quantise(element, dim) = kernel.job else { return None };
        let fits = element == problem.dtype.element() && dim >= widest;
        fits.then_some((dim, kernel))
    });
    fitting.min_by_key(|&(dim, _)| dim).map(|(_, kernel)| kernel)
}
