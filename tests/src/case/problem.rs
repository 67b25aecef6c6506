//! From a case to the problem that the library is given.

use fmha::{Cache, DType, Problem, ScoreStrides, Strides, TransposedStrides};

use super::{
    Bias, Blocks, Case, Mask, Pages, Part, Placement, Placements, ROW_ALIGNMENT, Rules, Scaling,
    Sinks, Storage, ValueSource,
};
use crate::SetIfSome;

impl Case {
    pub fn problem(&self) -> Problem {
        self.problem_over(self.cache())
    }

    /// The problem with a cache of another size.
    pub fn problem_over(&self, cache: Cache) -> Problem {
        let Rules { causal, align, left, right, chunk, prefix } = self.rules;
        let max_kv_len = self.kv_headroom.map(|_| self.max_kv_len());
        let [q_scale, k_scale, v_scale] = self.scales.map(|scaling| scaling.map(Scaling::shape));
        let problem = Problem::new(self.dtype, self.heads(), self.head_dim, cache)
            .set(self.e4m3_cache.then_some(DType::E4m3), Problem::with_cache_dtype)
            .set(q_scale, Problem::with_q_scale)
            .set(k_scale, Problem::with_k_scale)
            .set(v_scale, Problem::with_v_scale)
            .set(self.sage.map(Blocks::declare), Problem::with_sage)
            .set(self.skip_softmax, Problem::with_skip_softmax)
            .with_batch(self.lengths.len())
            .with_q_len(self.q_len)
            .set(self.packed_queries(), Problem::with_packed_queries)
            .set(max_kv_len, Problem::with_max_kv_len)
            .with_kv_heads(self.kv_heads)
            .with_value_dim(self.value_dim)
            .with_layout(self.layout)
            .with_v_transposed(self.storage == Storage::TransposedV)
            .with_causal(causal)
            .with_align(align)
            .with_window(left, right)
            .with_prefix(prefix)
            .set(chunk, Problem::with_chunk)
            .set(self.lists.map(|lists| lists.count), Problem::with_indices)
            .set(self.pool.map(|pool| pool.declare(self)), Problem::with_compressed)
            .set(self.bias, |problem, bias| problem.with_bias(bias.kind, self.bias_strides(bias)))
            .set(self.mask.map(|mask| self.mask_strides(mask)), Problem::with_mask)
            .set(self.softcap, Problem::with_softcap)
            .set(self.sinks.map(Sinks::shape), Problem::with_sinks)
            .set(self.slopes, Problem::with_alibi_slopes)
            .with_splits(self.splits);
        self.with_strides(match self.device_scale {
            true => problem.with_device_scale(),
            false => problem.set(self.scale, Problem::with_scale),
        })
    }

    /// The plan's bound on the keys of a sequence.
    pub fn max_kv_len(&self) -> usize {
        let room = self.cache().max_len();
        self.kv_headroom.map_or(room, |headroom| room.min(self.longest() + headroom))
    }

    pub fn bias_strides(&self, bias: Bias) -> ScoreStrides {
        bias.layout.strides(self.query_extents(), self.max_kv_len(), bias.bytes())
    }

    pub fn mask_strides(&self, mask: Mask) -> ScoreStrides {
        let words = self.max_kv_len().div_ceil(u32::BITS as usize);
        mask.layout.strides(self.query_extents(), words, size_of::<u32>())
    }

    /// The sequences, the heads and the bound on the queries.
    pub fn query_extents(&self) -> [usize; 3] {
        [self.lengths.len(), self.heads(), self.q_len]
    }

    fn packed_queries(&self) -> Option<usize> {
        self.packing.as_ref().map(|packing| packing.padding.tokens(self.query_counts()))
    }

    fn cache(&self) -> Cache {
        let capacity = self.capacity();
        match self.storage {
            Storage::Dense | Storage::TransposedV => Cache::dense(capacity),
            Storage::Paged(Pages { size, .. }) => {
                let width = capacity.div_ceil(size);
                Cache::paged(self.lengths.len() * width, size, width)
            }
            Storage::Packed(padding) => Cache::packed(padding.tokens(self.lengths.iter().copied())),
        }
    }

    /// A tensor with no placement is left to the library's default strides, which tests those.
    fn with_strides(&self, mut problem: Problem) -> Problem {
        let (batch, capacity) = (self.lengths.len(), problem.cache().max_len());
        let queries = match self.packed_queries() {
            Some(tokens) => [1, tokens, self.heads()],
            None => [batch, self.q_len, self.heads()],
        };
        let keys = match (problem.cache(), self.storage) {
            (Cache::Paged { pages, table_width, .. }, Storage::Paged(paging)) => {
                let stride = (paging.table_gap > 0).then_some(table_width + paging.table_gap);
                problem = problem.set(stride, Problem::with_page_table_stride);
                [pages, paging.size, self.kv_heads]
            }
            (Cache::Csr { pages, page_size, .. }, _) => [pages, page_size, self.kv_heads],
            (_, Storage::Packed(_)) => [1, capacity, self.kv_heads],
            _ => [batch, capacity, self.kv_heads],
        };
        let rows = |placement: Option<Placement>, extents, dim, alignment| {
            let [outer, token, head] = placement?.strides(extents, dim, alignment);
            Some(Strides::new(outer, token, head))
        };

        let Placements { q, k, v, out } = self.placements;
        let problem = problem
            .set(rows(q, queries, self.head_dim, self.alignment(Part::Q)), Problem::with_q_strides)
            .set(rows(k, keys, self.head_dim, self.alignment(Part::K)), Problem::with_k_strides)
            .set(rows(out, queries, self.value_dim, ROW_ALIGNMENT), Problem::with_out_strides);
        if self.value_source == ValueSource::InKeys {
            problem.with_values_in_keys()
        } else if self.value_source == ValueSource::KeysAgain {
            let strides = problem.k_strides();
            problem.with_v_strides(strides)
        } else if self.storage == Storage::TransposedV {
            let strides = v.map(|v| v.strides([batch, self.value_dim, self.kv_heads], capacity, 1));
            let strides =
                strides.map(|[batch, dim, head]| TransposedStrides::new(batch, head, dim));
            problem.set(strides, Problem::with_v_transposed_strides)
        } else {
            problem.set(
                rows(v, keys, self.value_dim, self.alignment(Part::V)),
                Problem::with_v_strides,
            )
        }
    }
}
