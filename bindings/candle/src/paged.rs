//! A server's paged cache, and attention over it.

use candle_core::{DType, Result, Tensor, bail};
use fmha::{Cache, HeadValues, Problem, Scale, Strides};

use crate::FlashAttn;
use crate::arguments::Argument;
use crate::call::{Call, Extras, Role, element_type, table_width};

pub(crate) const INDICES: &[DType] = &[DType::U32, DType::I32];

/// One layer's keys and values. They may be views of one pool.
#[derive(Clone, Debug)]
pub struct PagedCache {
    /// `(blocks, block_size, kv_heads, head_size)`, of the queries' type or f8e4m3. For blocks that are stored by
    /// head, give `k.transpose(1, 2)?`, which copies nothing.
    pub k: Tensor,
    /// Like `k`.
    pub v: Tensor,
    /// What f8e4m3 keys are multiplied by: one f32, or one for each KV head. `None` is 1. If this and `v_scale` are
    /// contiguous `(blocks, block_size, kv_heads)`, each token has its own, which an append finds.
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

/// The options of attention over a cache.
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
                _ if scale.rank() == 3 => argument
                    .as_block(&[DType::F32], &self.k.dims()[..3])
                    .and(Ok(Scale::PerTokenAndHead)),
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
        let (batch, mut tensors) = (options.batch(tokens), Extras::new());
        let pool = blocks.describe([pages, page_size], batch, k, &mut tensors)?;
        let problem = Problem::new(element_type(qkv)?, heads, dim, pool).with_kv_heads(kv_heads);
        let problem = options.add_queries(blocks.add_stride(problem), q, &mut tensors)?;
        let scales = [(Role::KScale, &cache.k_scale), (Role::VScale, &cache.v_scale)];
        tensors.extend(scales.into_iter().filter_map(|(role, scale)| Some((role, scale.clone()?))));
        let mut call =
            Call::new(cache.declare_scales(problem)?, tensors, &options.scores(Some(0)), qkv)?;
        call.problem = call.problem.with_q_strides(options.query_strides(q)?);
        Ok(call)
    }
}

/// Adds a tensor of `len` elements that lies beside `other`.
pub(crate) fn add_list(
    tensors: &mut Extras,
    (name, role, tensor): (&'static str, Role, &Tensor),
    other: Argument<'_>,
    allowed: &[DType],
    len: usize,
) -> Result<()> {
    tensors.push((role, tensor.clone()));
    Argument::of_tensor(name, tensor).beside(other)?.as_list(allowed, len).map(drop)
}

impl BlockTable {
    /// The cache that it makes of `k`'s blocks. Its `tensors` are added.
    pub(crate) fn describe(
        &self,
        [blocks, size]: [usize; 2],
        batch: usize,
        k: Argument<'_>,
        tensors: &mut Extras,
    ) -> Result<Cache> {
        match self {
            Self::Padded { block_table, context_lens } => {
                add_list(tensors, ("context_lens", Role::KvLens, context_lens), k, INDICES, batch)?;
                tensors.push((Role::PageTable, block_table.clone()));
                Ok(Cache::paged(blocks, size, table_width(block_table, k, batch)?))
            }
            Self::Csr { indptr, indices, last_page_len } => {
                add_list(tensors, ("indptr", Role::PageOffsets, indptr), k, INDICES, batch + 1)?;
                add_list(
                    tensors,
                    ("indices", Role::PageTable, indices),
                    k,
                    INDICES,
                    indices.elem_count(),
                )?;
                add_list(
                    tensors,
                    ("last_page_len", Role::LastPageLens, last_page_len),
                    k,
                    INDICES,
                    batch,
                )?;
                Ok(Cache::csr(blocks, size, indices.elem_count()))
            }
        }
    }

    pub(crate) fn add_stride(&self, problem: Problem) -> Problem {
        match self {
            Self::Padded { block_table, .. } => {
                problem.with_page_table_stride(block_table.stride()[0])
            }
            Self::Csr { .. } => problem,
        }
    }
}

impl PagedAttn {
    /// The sequences that so many `tokens` belong to.
    pub(crate) fn batch(&self, tokens: usize) -> usize {
        self.seqlens_q.as_ref().map_or(tokens, |it| it.elem_count().saturating_sub(1))
    }

    /// Says where the sequences of `q` are, and adds the sinks.
    pub(crate) fn add_queries(
        &self,
        problem: Problem,
        q: Argument<'_>,
        tensors: &mut Extras,
    ) -> Result<Problem> {
        let [tokens, heads, _] = q.dims(["tokens", "heads", "head_size"])?;
        let mut problem = problem.with_batch(self.batch(tokens));
        if let Some(seqlens_q) = &self.seqlens_q {
            add_list(
                tensors,
                ("seqlens_q", Role::CuSeqlensQ, seqlens_q),
                q,
                INDICES,
                problem.batch() + 1,
            )?;
            if problem.batch() == 0 {
                bail!("seqlens_q has 1 element, but must have at least 2")
            }
            problem = problem.with_packed_queries(tokens).with_zeroed_padding(true);
        }
        if let Some(sinks) = &self.sinks {
            add_list(tensors, ("sinks", Role::Sinks, sinks), q, &[DType::F32], heads)?;
            problem = problem.with_sinks(HeadValues::PerHead);
        }
        Ok(problem)
    }

    /// Those of `q`, whose first axis is the batch unless the queries are packed.
    pub(crate) fn query_strides(&self, q: Argument<'_>) -> Result<Strides> {
        let strides = q.strides()?;
        Ok(if self.seqlens_q.is_some() {
            strides
        } else {
            Strides::new(strides.token, 0, strides.head)
        })
    }

    pub(crate) fn scores(&self, window_size_right: Option<usize>) -> FlashAttn {
        let Self { softmax_scale, window_size_left, softcap, .. } = *self;
        let alibi_slopes = self.alibi_slopes.clone();
        FlashAttn { softmax_scale, alibi_slopes, window_size_left, window_size_right, softcap }
    }
}
