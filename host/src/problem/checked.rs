//! From what the caller said to what the kernels may rely on.

use super::limits::{self, POSITION_BITS};
use super::{
    Align, BiasType, Cache, CheckedCompressed, HeadValues, Problem, Sage, Scale, ScoreStrides,
    Sizes, Splits, Strides, TransposedStrides, modes,
};
use crate::{DType, Result};

/// Where the elements of V are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueStrides {
    /// A token's values are contiguous, as in K.
    Rows(Strides),
    /// A dimension's tokens are contiguous. The cache is dense.
    Transposed(TransposedStrides),
}

/// The most queries and keys that a run serves in one sequence. A longer one gets NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

/// A problem within the documented limits, with every default resolved.
///
/// Every count fits in an `i32`. Strides are in elements, and may be zero for an input, for an axis
/// of one element or for an empty tensor. The outer stride of a packed tensor is zero.
#[derive(Clone, Debug)]
pub(crate) struct Checked {
    /// Q's.
    pub(crate) dtype: DType,
    /// The compressed pool's too.
    pub(crate) k_dtype: DType,
    pub(crate) v_dtype: DType,
    /// bf16 or f16, as is a bias of [`BiasType::Output`].
    pub(crate) out_dtype: DType,
    /// Of an e4m3 Q, K and V. None with Sage, and none for V if the values are in the keys.
    pub(crate) scales: [Option<Scale>; 3],
    /// The tokens that share a scale in Q, K and V: powers of two.
    pub(crate) sage: Option<[usize; 3]>,
    /// With int8 queries, the last extent of `q_scale`, `k_scale` and `v_scale`. The first follows the
    /// caller's bound on queries, which may be above `q_len`.
    pub(crate) scale_blocks: Option<[usize; 3]>,
    /// Positive and finite.
    pub(crate) skip_softmax: Option<f32>,
    pub(crate) batch: usize,
    /// Each sequence's queries or, if they are packed, a bound no larger than their number.
    pub(crate) q_len: usize,
    pub(crate) packed_queries: Option<usize>,
    pub(crate) zeroed_padding: bool,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) cache: Cache,
    /// The bound on each sequence's keys.
    pub(crate) max_len: usize,
    /// At least `q_len` and `max_len`, which only guide the choice of kernels and grids.
    pub(crate) limits: Limits,
    pub(crate) q_strides: Strides,
    pub(crate) k_strides: Strides,
    /// K's, if the values are in the keys.
    pub(crate) v_strides: ValueStrides,
    /// Whether V is the first `value_dim` columns of K.
    pub(crate) values_in_keys: bool,
    pub(crate) out_strides: Strides,
    pub(crate) lse_strides: Strides,
    /// Zero unless the cache is paged.
    pub(crate) page_table_stride: usize,
    /// The length of each query's list of keys, below 2^30.
    pub(crate) indices: Option<usize>,
    pub(crate) compressed: Option<CheckedCompressed>,
    /// One if runs give the scale.
    pub(crate) scale: f32,
    pub(crate) device_scale: bool,
    pub(crate) causal: bool,
    pub(crate) align: Align,
    /// Below 2^30: a wider window hides nothing, and becomes `None`.
    pub(crate) window_left: Option<usize>,
    /// Below 2^30, likewise.
    pub(crate) window_right: Option<usize>,
    /// From 1 to 2^30.
    pub(crate) chunk: Option<usize>,
    /// At most the limit on keys.
    pub(crate) prefix: usize,
    pub(crate) softcap: Option<f32>,
    pub(crate) bias: Option<(BiasType, ScoreStrides)>,
    pub(crate) mask: Option<ScoreStrides>,
    pub(crate) sinks: Option<HeadValues>,
    pub(crate) alibi_slopes: Option<HeadValues>,
    pub(crate) splits: Splits,
    pub(crate) sizes: Sizes,
}

impl Checked {
    pub(crate) fn new(problem: &Problem) -> Result<Self> {
        limits::check_shape(problem)?;
        limits::check_cache(problem)?;
        limits::check_values(problem)?;
        modes::check(problem)?;
        limits::check_compressed(problem)?;
        limits::check_options(problem)?;
        let v_strides = match problem.v_transposed_strides() {
            Some(strides) => ValueStrides::Transposed(strides),
            None => ValueStrides::Rows(problem.row_major_v_strides()),
        };
        limits::check_strides(problem, v_strides)?;
        let sizes = Sizes::of(problem, v_strides)?;
        if sizes.out > 0 {
            let (outer, tokens) = problem.query_extents();
            let extents = [outer, tokens, problem.heads];
            limits::check_rows_are_disjoint(
                "out_strides",
                problem.out_strides(),
                extents,
                problem.value_dim,
            )?;
        }

        let (max_len, limits) = (problem.max_kv_len(), problem.limits());
        let binding = |reach: Option<usize>| reach.filter(|&reach| reach < 1 << POSITION_BITS);
        Ok(Self {
            dtype: problem.dtype,
            k_dtype: problem.cache_dtype(),
            v_dtype: problem.v_dtype(),
            out_dtype: problem.out_dtype(),
            scales: problem.scales,
            sage: problem.sage.map(Sage::blocks),
            scale_blocks: problem.scale_blocks(),
            skip_softmax: problem.skip_softmax.filter(|_| problem.skips_tiles()),
            batch: problem.batch,
            q_len: problem.most_queries().max(limits.queries.min(1)),
            zeroed_padding: problem.zeroed_padding,
            packed_queries: problem.packed_queries,
            heads: problem.heads,
            kv_heads: problem.kv_heads,
            head_dim: problem.head_dim,
            value_dim: problem.value_dim,
            cache: problem.cache,
            max_len,
            limits,
            q_strides: problem.q_strides(),
            k_strides: problem.k_strides(),
            v_strides,
            values_in_keys: problem.values_in_keys,
            out_strides: problem.out_strides(),
            lse_strides: problem.lse_strides(),
            page_table_stride: problem.page_table_stride().unwrap_or(0),
            indices: problem.indices,
            compressed: problem.resolved_compressed(),
            scale: if problem.device_scale { 1.0 } else { problem.scale() },
            device_scale: problem.device_scale,
            causal: problem.causal,
            align: problem.align,
            window_left: binding(problem.window.0),
            window_right: binding(problem.window.1),
            chunk: problem.chunk.map(|chunk| chunk.min(1 << POSITION_BITS)),
            prefix: problem.prefix.min(limits.keys),
            softcap: problem.softcap,
            bias: problem.bias,
            mask: problem.mask,
            sinks: problem.sinks,
            alibi_slopes: problem.alibi_slopes,
            splits: problem.splits,
            sizes,
        })
    }

    /// How far past its own position a query sees, if that is bounded.
    pub(crate) fn right_edge(&self) -> Option<usize> {
        if self.causal { Some(0) } else { self.window_right }
    }

    /// The list of one query, out of `lists` of `count` entries each. `token` is its index on the token
    /// axis of Q.
    pub(crate) fn list<'a>(
        &self,
        lists: &'a [i32],
        count: usize,
        sequence: usize,
        token: usize,
    ) -> &'a [i32] {
        let row = if self.packed_queries.is_some() { token } else { sequence * self.q_len + token };
        &lists[row * count..][..count]
    }

    /// The position of a query in a sequence of `q_len` queries and `kv_len` keys. It may be negative.
    pub(crate) fn position(&self, query: usize, q_len: usize, kv_len: usize) -> i64 {
        match self.align {
            Align::BottomRight => query as i64 + kv_len as i64 - q_len as i64,
            Align::TopLeft => query as i64,
        }
    }
}
