//! From what the caller said to what the kernels may rely on.

use super::{
    BiasType, Cache, CacheFormat, CheckedCompressed, Counting, HeadValues, ListLens, MaskRules,
    Problem, Sage, ScaleLayout, ScoreMods, Shape, Sizes, Splits, Strides, TransposedStrides,
    latent, limits, modes,
};
use crate::{DType, Result};

/// Where the elements of V are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Values {
    /// A token's values are contiguous, as in K.
    Rows(Strides),
    /// A dimension's tokens are contiguous. The cache is dense.
    Transposed(TransposedStrides),
    /// In the first `value_dim` columns of K.
    InKeys,
}

/// In elements. One may be zero for an input, for an axis of one element or for an empty tensor. The
/// outer stride of a packed tensor is zero.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CheckedStrides {
    pub(crate) q: Strides,
    pub(crate) k: Strides,
    pub(crate) v: Values,
    /// If it is apart.
    pub(crate) q_pe: Option<Strides>,
    /// Likewise.
    pub(crate) k_pe: Option<Strides>,
    /// Those that scales for each token and head would have.
    pub(crate) token_scales: Strides,
    pub(crate) out: Strides,
    pub(crate) lse: Strides,
    /// Those of an output with no gaps, in rows.
    pub(crate) rows: Strides,
    /// Zero unless the page table has rows.
    pub(crate) page_table: usize,
}

impl CheckedStrides {
    /// The strides of V's rows, which are K's if it is part of K. `None` if it is transposed.
    pub(crate) fn v_rows(&self) -> Option<Strides> {
        match self.v {
            Values::Rows(strides) => Some(strides),
            Values::InKeys => Some(self.k),
            Values::Transposed(_) => None,
        }
    }
}

/// How attention is approximated, beyond the precision of its tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mode {
    Exact,
    Sage(Sage),
    /// With a positive, finite factor.
    SkipSoftmax(f32),
}

/// The most queries and keys that a run serves in one sequence. A longer one gets NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Limits {
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

/// A problem within the documented limits, with every default resolved.
/// Every count fits in an `i32`.
#[derive(Clone, Debug)]
pub(crate) struct Checked {
    pub(crate) shape: Shape,
    /// Each sequence's queries or, if they are packed, a bound no larger than their number.
    pub(crate) q_len: usize,
    /// The bound on each sequence's keys.
    pub(crate) max_len: usize,
    /// At least `q_len` and `max_len`, which only guide the choice of kernels and grids.
    pub(crate) limits: Limits,
    /// Q's.
    pub(crate) dtype: DType,
    pub(crate) q_scales: ScaleLayout,
    /// bf16 or f16, as is a bias of [`BiasType::Output`].
    pub(crate) out_dtype: DType,
    pub(crate) cache: Cache,
    pub(crate) counting: Counting,
    pub(crate) format: CacheFormat,
    /// The length of each query's list of keys, below 2^30.
    pub(crate) indices: Option<usize>,
    pub(crate) index_lens: Option<ListLens>,
    /// The elements in a row of the tensors `q` and `k`.
    pub(crate) widths: [usize; 2],
    pub(crate) compressed: Option<CheckedCompressed>,
    pub(crate) strides: CheckedStrides,
    /// [Clamped](MaskRules::clamped) to the limit on keys.
    pub(crate) rules: MaskRules,
    /// One if runs give the scale.
    pub(crate) scale: f32,
    pub(crate) scores: ScoreMods,
    pub(crate) sinks: Option<HeadValues>,
    pub(crate) sink_type: BiasType,
    pub(crate) splits: Splits,
    pub(crate) mode: Mode,
    pub(crate) sizes: Sizes,
}

impl Checked {
    pub(crate) fn new(problem: &Problem) -> Result<Self> {
        limits::check_shape(problem)?;
        limits::check_cache(problem)?;
        limits::check_counting(problem)?;
        limits::check_values(problem)?;
        latent::check(problem)?;
        modes::check(problem)?;
        limits::check_compressed(problem)?;
        limits::check_options(problem)?;
        limits::check_tail_mask_and_ranges(problem)?;
        let (shape, strides) = (problem.shape, problem.resolved_strides());
        limits::check_strides(problem, &strides)?;
        let sizes = Sizes::of(problem, &strides)?;
        if sizes.out > 0 {
            let (outer, tokens) = problem.query_extents();
            let extents = [outer, tokens, shape.heads];
            limits::check_rows_are_disjoint("out_strides", strides.out, extents, shape.value_dim)?;
        }

        let limits = problem.limits();
        Ok(Self {
            shape,
            q_len: problem.most_queries().max(limits.queries.min(1)),
            max_len: problem.max_kv_len(),
            limits,
            dtype: problem.dtype(),
            q_scales: problem.q_scales(),
            out_dtype: problem.out_dtype(),
            cache: problem.cache(),
            counting: problem.counting,
            format: problem.format(),
            indices: problem.indices(),
            index_lens: problem.index_lens(),
            widths: [problem.q_width(), problem.k_width()],
            compressed: problem.resolved_compressed(),
            strides,
            rules: problem.rules.clamped(limits.keys),
            scale: if problem.device_scale() { 1.0 } else { problem.scale() },
            scores: problem.scores,
            sinks: problem.sinks,
            sink_type: problem.sink_type(),
            splits: problem.splits(),
            mode: match (problem.sage(), problem.skip_softmax()) {
                (Some(sage), _) => Mode::Sage(sage),
                (None, Some(factor)) if problem.skips_tiles() => Mode::SkipSoftmax(factor),
                (None, _) => Mode::Exact,
            },
            sizes,
        })
    }

    /// Whether there is no row of output. Then nothing runs, and the other extents may be of any size.
    pub(crate) fn is_empty(&self) -> bool {
        self.sizes.out == 0 || self.shape.batch == 0 || self.q_len == 0
    }

    /// Whether each query token has keys or compressed entries of its own.
    pub(crate) fn has_lists(&self) -> bool {
        self.indices.is_some() || self.compressed.is_some_and(|pool| pool.indices.is_some())
    }

    pub(crate) fn values_in_keys(&self) -> bool {
        self.strides.v == Values::InKeys
    }

    pub(crate) fn is_sage(&self) -> bool {
        matches!(self.mode, Mode::Sage(_))
    }

    /// The factor of Skip-Softmax, if tiles may be skipped.
    pub(crate) fn skip_factor(&self) -> Option<f32> {
        if let Mode::SkipSoftmax(factor) = self.mode { Some(factor) } else { None }
    }

    /// Where the scales of Q, K and V lie.
    pub(crate) fn scales(&self) -> [ScaleLayout; 3] {
        let [k, v] = self.format.scales();
        [self.q_scales, k, if self.values_in_keys() { ScaleLayout::Absent } else { v }]
    }

    /// Whether one multiply-add can apply the scale and subtract the row max.
    pub(crate) fn scale_folds_into_exp(&self) -> bool {
        (1e-30..1e30).contains(&self.scale)
    }

    /// The polynomial for its soft cap, if there is one, and the scale that goes with that.
    pub(crate) fn cap_series(&self) -> Option<(fmha_abi::CapSeries, f32)> {
        fmha_abi::CapSeries::new(self.scale, self.scores.softcap?)
    }

    /// Whether a row max may be kept until it proves too low. ALiBi raises it with every tile.
    pub(crate) fn allows_lazy_rescale(&self) -> bool {
        self.scores.alibi_slopes.is_none() && self.scale_folds_into_exp()
    }

    /// Whether a kernel for plain scores, or for capped ones, would leave out nothing but a soft cap.
    pub(crate) fn is_at_most_capped(&self) -> bool {
        self.scores.are_at_most_capped() && self.rules.ranges == 0
    }

    /// The list of one query, out of `lists` of `count` entries each. `token` is its index on the token
    /// axis of Q.
    pub(crate) fn list<'a, T>(
        &self,
        lists: &'a [T],
        count: usize,
        sequence: usize,
        token: usize,
    ) -> &'a [T] {
        &lists[self.query_number(sequence, token) * count..][..count]
    }

    /// Where that query's list has its length, among lengths of this `shape`.
    pub(crate) fn list_len_entry(&self, shape: ListLens, sequence: usize, token: usize) -> usize {
        match shape {
            ListLens::PerSequence => sequence,
            ListLens::PerQuery => self.query_number(sequence, token),
        }
    }

    fn query_number(&self, sequence: usize, token: usize) -> usize {
        if self.shape.packed_queries.is_some() { token } else { sequence * self.q_len + token }
    }
}
