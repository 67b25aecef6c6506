//! Translates the arguments of candle-flash-attn into a problem of fmha. Nothing here needs CUDA.

use candle_core::{DType, Error, Result, Shape, Tensor, bail};
use fmha::{Cache, HeadValues, Problem};

use crate::arguments::Argument;
use crate::options::{FlashAttn, Pages, Varlen};
use crate::prefix_mask::PrefixMask;

/// V is as wide as Q and K here, so the library's limit on V is the one that binds.
const MAX_HEAD_SIZE: usize = 512;

/// A valid problem, and its tensors other than Q, K and V. Each is on Q's device, and has from its
/// start offset the type and the elements that the problem needs.
pub(crate) struct Call {
    pub(crate) problem: Problem,
    pub(crate) tensors: Extras,
}

pub(crate) type Extras = Vec<(Role, Tensor)>;

/// The library's name for a tensor.
#[derive(Clone, Copy)]
pub(crate) enum Role {
    AlibiSlopes,
    Sinks,
    KScale,
    VScale,
    CuSeqlensQ,
    CuSeqlensK,
    KvLens,
    PageTable,
    PageOffsets,
    LastPageLens,
    Ranges,
    Mask,
    QPe,
    KPe,
    Indices,
    IndexLens,
    CompressedK,
    CompressedIndices,
    CompressedIndexLens,
}

impl Call {
    pub(crate) fn dense(options: &FlashAttn, qkv @ [q, k, v]: [Argument<'_>; 3]) -> Result<Self> {
        let [batch, q_len, heads, dim] = q.dims(["batch", "tokens", "heads", "head_size"])?;
        let [_, kv_len, kv_heads, _] = k.dims(["batch", "tokens", "heads", "head_size"])?;
        for cached in [k, v] {
            cached.with_dims(&[batch, kv_len, kv_heads, dim])?;
        }
        let problem = Problem::new(element_type(qkv)?, heads, dim, Cache::dense(kv_len))
            .with_batch(batch)
            .with_q_len(q_len)
            .with_kv_heads(kv_heads);
        Self::new(problem, Extras::default(), options, qkv)
    }

    pub(crate) fn varlen(op: &Varlen, qkv @ [q, k, v]: [Argument<'_>; 3]) -> Result<Self> {
        let [tokens, heads, dim] = q.dims(["tokens", "heads", "head_size"])?;
        let batch = count_sequences(op, q)?;
        let (cache, kv_heads) = match &op.pages {
            None => packed_cache([k, v], dim)?,
            Some(pages) => paged_cache(pages, [k, v], batch, dim)?,
        };
        let problem = Problem::new(element_type(qkv)?, heads, dim, cache)
            .with_batch(batch)
            .with_kv_heads(kv_heads)
            .with_packed_queries(tokens)
            .with_zeroed_padding(true)
            .with_q_len(op.max_seqlen_q.min(tokens))
            .with_max_kv_len(op.max_seqlen_k.min(cache.max_len()));
        let mut tensors = vec![(Role::CuSeqlensQ, op.seqlens_q.clone())];
        let Some(pages) = &op.pages else {
            tensors.push((Role::CuSeqlensK, op.seqlens_k.clone()));
            return Self::new(problem, tensors, &op.options, qkv);
        };

        // A paged cache takes lengths, not offsets. Subtracting on the device needs no wait.
        let (starts, ends) = (op.seqlens_k.narrow(0, 0, batch)?, op.seqlens_k.narrow(0, 1, batch)?);
        tensors.extend([
            (Role::KvLens, (ends - starts)?),
            (Role::PageTable, pages.block_table.clone()),
        ]);
        let problem = problem.with_page_table_stride(pages.block_table.stride()[0]);
        let call = Self::new(problem, tensors, &op.options, qkv)?;
        match &pages.mm_prefix_ranges {
            None => Ok(call),
            Some(ranges) => call.with_prefix_ranges(op, ranges, q),
        }
    }

    /// Adds what every call over a K and a V has: their strides, and the options.
    pub(crate) fn new(
        problem: Problem,
        tensors: Extras,
        options: &FlashAttn,
        [q, k, v]: [Argument<'_>; 3],
    ) -> Result<Self> {
        let head_size = problem.head_dim();
        if !(8..=MAX_HEAD_SIZE).contains(&head_size) || !head_size.is_multiple_of(8) {
            bail!(
                "head_size is {head_size}, but must be a multiple of 8 from 8 to {MAX_HEAD_SIZE}"
            );
        }
        let cache_dtype = cache_type(k, &problem);
        let problem = problem.with_cache_dtype(cache_dtype).with_q_strides(q.strides()?);
        Self::with_options(
            problem.with_k_strides(k.strides()?).with_v_strides(v.strides()?),
            tensors,
            options,
            q,
        )
    }

    /// The same for a problem that has its strides.
    pub(crate) fn with_options(
        problem: Problem,
        mut tensors: Extras,
        options: &FlashAttn,
        q: Argument<'_>,
    ) -> Result<Self> {
        let causal = options.window_size_right == Some(0);
        let mut problem = problem
            .with_scale(options.softmax_scale)
            .with_causal(causal)
            .with_window(options.window_size_left, options.window_size_right.filter(|_| !causal));
        // Callers turn the cap off with 0. NaN goes on, to be refused.
        if let Some(softcap) = options.softcap.filter(|&cap| cap > 0.0 || cap.is_nan()) {
            problem = problem.with_softcap(softcap);
        }
        if let Some(slopes) = &options.alibi_slopes {
            Argument::of_tensor("alibi_slopes", slopes)
                .beside(q)?
                .as_list(&[DType::F32], problem.heads())?;
            problem = problem.with_alibi_slopes(HeadValues::PerHead);
            tensors.push((Role::AlibiSlopes, slopes.clone()));
        }
        problem.sizes().map_err(Error::wrap)?;
        Ok(Self { problem, tensors })
    }

    /// The output's, for queries of this `shape`.
    pub(crate) fn out_shape(&self, shape: &Shape) -> Shape {
        [&shape.dims()[..shape.rank() - 1], &[self.problem.value_dim()]].concat().into()
    }

    /// The library's ranges do not lift a window's left edge, as these do. Where they would, a mask replaces both.
    fn with_prefix_ranges(mut self, op: &Varlen, ranges: &Tensor, q: Argument<'_>) -> Result<Self> {
        let argument =
            Argument::of_tensor("mm_prefix_ranges", ranges).beside(q)?.with_dtype(&[DType::I32])?;
        let [_, count, _] = argument.dims(["batch", "ranges", "2"])?;
        argument.with_dims(&[self.problem.batch(), count, 2])?;

        if op.options.window_size_left.is_none() && ranges.is_contiguous() {
            self.problem = self.problem.with_ranges(count);
            self.tensors.extend((count > 0).then(|| (Role::Ranges, ranges.clone())));
        } else if let Some(mask) = PrefixMask::new(&self.problem, op, ranges)? {
            self.problem = (self.problem.with_causal(false).with_window(None, None))
                .with_q_len(mask.queries)
                .with_max_kv_len(mask.keys)
                .with_mask(mask.strides);
            self.tensors.push((Role::Mask, mask.words));
        }
        Ok(self)
    }
}

/// Q's type, if K and V have the same or are both e4m3.
pub(crate) fn element_type([q, k, v]: [Argument<'_>; 3]) -> Result<fmha::DType> {
    let dtype = q.with_dtype(&[DType::F16, DType::BF16])?.dtype();
    v.with_dtype(&[k.with_dtype(&[dtype, DType::F8E4M3])?.dtype()])?;
    Ok(if dtype == DType::F16 { fmha::DType::F16 } else { fmha::DType::Bf16 })
}

pub(crate) fn cache_type(k: Argument<'_>, problem: &Problem) -> fmha::DType {
    if k.dtype() == DType::F8E4M3 { fmha::DType::E4m3 } else { problem.dtype() }
}

fn count_sequences(op: &Varlen, q: Argument<'_>) -> Result<usize> {
    let seqlens_q = Argument::of_tensor("seqlens_q", &op.seqlens_q);
    let seqlens_k = Argument::of_tensor("seqlens_k", &op.seqlens_k);
    let [offsets] = seqlens_q.dims(["batch + 1"])?;
    if offsets < 2 {
        bail!("seqlens_q has {offsets} elements, but must have at least 2")
    }
    for seqlens in [seqlens_q, seqlens_k] {
        seqlens.beside(q)?.as_list(&[DType::U32], offsets)?;
    }
    Ok(offsets - 1)
}

/// The cache, and its number of heads.
fn packed_cache([k, v]: [Argument<'_>; 2], dim: usize) -> Result<(Cache, usize)> {
    let [tokens, kv_heads, _] = k.dims(["tokens", "heads", "head_size"])?;
    for cached in [k, v] {
        cached.with_dims(&[tokens, kv_heads, dim])?;
    }
    Ok((Cache::packed(tokens), kv_heads))
}

/// The cache, and its number of heads.
fn paged_cache(
    pages: &Pages,
    [k, v]: [Argument<'_>; 2],
    batch: usize,
    dim: usize,
) -> Result<(Cache, usize)> {
    let [blocks, size, kv_heads, _] =
        k.dims(["blocks", "page_block_size", "heads", "head_size"])?;
    if size != pages.block_size {
        bail!("page_block_size is {}, but the blocks of k hold {size} tokens", pages.block_size)
    }
    for cached in [k, v] {
        cached.with_dims(&[blocks, size, kv_heads, dim])?;
    }
    Ok((Cache::paged(blocks, size, table_width(&pages.block_table, k, batch)?), kv_heads))
}

pub(crate) fn table_width(block_table: &Tensor, k: Argument<'_>, batch: usize) -> Result<usize> {
    let table = Argument::of_tensor("block_table", block_table).beside(k)?;
    let [_, width] = table.dims(["batch", "max_blocks"])?;
    table.with_dtype(&[DType::U32, DType::I32])?.with_contiguous_rows()?;
    // A table that is allocated for the largest batch serves smaller ones.
    if block_table.dim(0)? < batch {
        table.with_dims(&[batch, width])?;
    }
    Ok(width)
}
