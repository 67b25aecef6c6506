//! A server's paged cache, and attention over it.

use candle_core::{DType, Error, Result, Tensor, bail};
use fmha::{Cache, HeadValues, Problem, Scale};

use crate::FlashAttn;
use crate::arguments::Argument;
use crate::call::{Call, Extras, Role, element_type, table_width};

const INDICES: &[DType] = &[DType::U32, DType::I32];

/// One layer's keys and values. They may be views of one pool.
#[derive(Clone, Debug)]
pub struct PagedCache {
    /// `(blocks, block_size, kv_heads, head_size)`, of the queries' type or f8e4m3. For blocks that are stored by
    /// head, give `k.transpose(1, 2)?`, which copies nothing.
    pub k: Tensor,
    /// Like `k`.
    pub v: Tensor,
    /// What f8e4m3 keys are multiplied by: one f32, or one for each KV head. `None` is 1.
    pub k_scale: Option<Tensor>,
    /// The same for the values.
    pub v_scale: Option<Tensor>,
}

/// Each sequence's blocks and length, new tokens included. Every tensor is u32 or i32.
#[derive(Clone, Debug)]
pub enum BlockTable {
    /// A row for each sequence, as in vLLM.
    Padded {
        /// `(batch, max_blocks)`. It may have more rows.
        block_table: Tensor,
        /// `(batch)`: the keys of each sequence.
        context_lens: Tensor,
    },
    /// Compressed sparse rows, as in FlashInfer.
    Csr {
        /// `(batch + 1)`: where each sequence's blocks start in `indices`.
        indptr: Tensor,
        /// The blocks.
        indices: Tensor,
        /// `(batch)`: the keys in each sequence's last block.
        last_page_len: Tensor,
    },
}

/// The options of [`PagedCache::attend`].
#[derive(Clone, Debug)]
pub struct PagedAttn {
    /// Multiplies the scores.
    pub softmax_scale: f32,
    /// `(batch + 1)` cumulative counts of queries, u32 or i32. Without them, each sequence has one.
    pub seqlens_q: Option<Tensor>,
    /// How many keys before its own position a query sees, or all.
    pub window_size_left: Option<usize>,
    /// Bounds the scaled scores, if above 0.
    pub softcap: Option<f32>,
    /// f32 `(heads)`: a score for each head that joins the softmax and has no value.
    pub sinks: Option<Tensor>,
    /// f32 `(heads)`.
    pub alibi_slopes: Option<Tensor>,
}

impl PagedAttn {
    /// Plain decode.
    pub fn new(softmax_scale: f32) -> Self {
        Self {
            softmax_scale,
            seqlens_q: None,
            window_size_left: None,
            softcap: None,
            sinks: None,
            alibi_slopes: None,
        }
    }
}

impl PagedCache {
    /// One with no scales.
    pub fn new(k: Tensor, v: Tensor) -> Self {
        Self { k, v, k_scale: None, v_scale: None }
    }

    /// Causal attention of `q`, `(tokens, heads, head_size)`, whose own keys are the last of their sequences.
    pub fn attend(&self, q: &Tensor, blocks: &BlockTable, options: &PagedAttn) -> Result<Tensor> {
        q.apply_op3_no_bwd(&self.k, &self.v, &Paged { cache: self, blocks, options })
    }

    /// The blocks, their size and the KV heads.
    pub(crate) fn extents(&self, dim: usize) -> Result<[usize; 3]> {
        let [k, v] =
            [("k", &self.k), ("v", &self.v)].map(|(name, it)| Argument::of_tensor(name, it));
        let [blocks, size, kv_heads, _] =
            k.dims(["blocks", "block_size", "kv_heads", "head_size"])?;
        for cached in [k, v] {
            cached.beside(k)?.with_dims(&[blocks, size, kv_heads, dim])?;
        }
        Ok([blocks, size, kv_heads])
    }

    /// Declares its scales in a problem over it.
    pub(crate) fn declare_scales(&self, mut problem: Problem) -> Result<Problem> {
        let sides = [("k_scale", &self.k_scale), ("v_scale", &self.v_scale)];
        for ((name, scale), declare) in
            sides.into_iter().zip([Problem::with_k_scale, Problem::with_v_scale])
        {
            let Some(scale) = scale else { continue };
            let argument =
                Argument::of_tensor(name, scale).beside(Argument::of_tensor("k", &self.k))?;
            let shape = match scale.elem_count() {
                1 => argument.with_dtype(&[DType::F32]).and(Ok(Scale::PerTensor)),
                _ => argument.as_list(&[DType::F32], problem.kv_heads()).and(Ok(Scale::PerHead)),
            };
            problem = declare(problem, shape?);
        }
        Ok(problem)
    }
}

/// One call of [`PagedCache::attend`].
pub(crate) struct Paged<'a> {
    cache: &'a PagedCache,
    blocks: &'a BlockTable,
    options: &'a PagedAttn,
}

impl Paged<'_> {
    pub(crate) fn call(&self, qkv @ [q, k, _]: [Argument<'_>; 3]) -> Result<Call> {
        let Self { cache, blocks, options } = *self;
        let [tokens, heads, dim] = q.dims(["tokens", "heads", "head_size"])?;
        let [pages, page_size, kv_heads] = cache.extents(dim)?;
        let batch =
            options.seqlens_q.as_ref().map_or(tokens, |it| it.elem_count().saturating_sub(1));
        let mut tensors = Extras::new();
        let mut list = |name, role, tensor: &Tensor, allowed: &[DType], len| {
            tensors.push((role, tensor.clone()));
            Argument::of_tensor(name, tensor).beside(q)?.as_list(allowed, len).map(drop)
        };

        let (dtype, mut more) = (element_type(qkv)?, Extras::new());
        let over = |cache| {
            Problem::new(dtype, heads, dim, cache).with_batch(batch).with_kv_heads(kv_heads)
        };
        let mut problem = match blocks {
            BlockTable::Padded { block_table, context_lens } => {
                list("context_lens", Role::KvLens, context_lens, INDICES, batch)?;
                more.push((Role::PageTable, block_table.clone()));
                over(Cache::paged(pages, page_size, table_width(block_table, k, batch)?))
                    .with_page_table_stride(block_table.stride()[0])
            }
            BlockTable::Csr { indptr, indices, last_page_len } => {
                list("indptr", Role::PageOffsets, indptr, INDICES, batch + 1)?;
                list("indices", Role::PageTable, indices, INDICES, indices.elem_count())?;
                list("last_page_len", Role::LastPageLens, last_page_len, INDICES, batch)?;
                over(Cache::csr(pages, page_size, indices.elem_count()))
            }
        };
        if let Some(seqlens_q) = &options.seqlens_q {
            list("seqlens_q", Role::CuSeqlensQ, seqlens_q, INDICES, batch + 1)?;
            if batch == 0 {
                bail!("seqlens_q has 1 element, but must have at least 2")
            }
            problem = problem.with_packed_queries(tokens).with_zeroed_padding(true);
        }
        if let Some(sinks) = &options.sinks {
            list("sinks", Role::Sinks, sinks, &[DType::F32], heads)?;
            problem = problem.with_sinks(HeadValues::PerHead);
        }
        let scales = [(Role::KScale, &cache.k_scale), (Role::VScale, &cache.v_scale)];
        more.extend(scales.into_iter().filter_map(|(role, scale)| Some((role, scale.clone()?))));

        let PagedAttn { softmax_scale, window_size_left, softcap, .. } = *options;
        let alibi_slopes = options.alibi_slopes.clone();
        let rest = FlashAttn {
            softmax_scale,
            alibi_slopes,
            window_size_left,
            window_size_right: Some(0),
            softcap,
        };
        let mut call =
            Call::new(cache.declare_scales(problem)?, [tensors, more].concat(), &rest, qkv)?;
        if options.seqlens_q.is_none() {
            // The first axis of the queries is then the batch.
            let strides = q.strides()?;
            call.problem =
                call.problem.with_q_strides(fmha::Strides::new(strides.token, 0, strides.head));
            call.problem.sizes().map_err(Error::wrap)?;
        }
        Ok(call)
    }
}
