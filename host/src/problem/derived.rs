//! What follows from a [`Problem`]'s settings, for the crate's own use.

use super::{Cache, CheckedCompressed, Limits, POSITION_BITS, Problem, Strides};
use crate::DType;

impl Problem {
    pub(super) fn v_dtype(&self) -> DType {
        if self.dtype == DType::Int8 { DType::E4m3 } else { self.cache_dtype() }
    }

    pub(super) fn skips_tiles(&self) -> bool {
        self.skip_softmax.is_some_and(|factor| factor > 0.0)
    }

    /// How many scales Q, K and V have for one head of one sequence, if runs give block scales.
    pub(super) fn scale_blocks(&self) -> Option<[usize; 3]> {
        let [q, k, v] = self.sage.filter(|_| self.dtype == DType::Int8)?.blocks();
        let keys = self.max_kv_len();
        Some([self.q_len().div_ceil(q), keys.div_ceil(k), keys.div_ceil(v)])
    }

    /// The most queries that a sequence can have: packed, no more than there are.
    pub(super) fn most_queries(&self) -> usize {
        self.q_len().min(self.packed_queries.unwrap_or(usize::MAX))
    }

    /// Whether some tensor has the bounds on queries and keys for its extents.
    pub(super) fn is_sized_by_bounds(&self) -> bool {
        self.bias.is_some() || self.mask.is_some() || self.sage.is_some()
    }

    /// The most queries and keys of one sequence that the buffers hold.
    pub(super) fn limits(&self) -> Limits {
        let (queries, keys) = (self.most_queries(), self.max_kv_len());
        if self.is_sized_by_bounds() {
            return Limits { queries, keys };
        }
        let positions = |count: usize| count.min((1 << POSITION_BITS) - 1);
        Limits {
            queries: self.packed_queries.map_or(queries, positions),
            keys: positions(self.cache.max_len()),
        }
    }

    /// The extents of the batch axis and the token axis of Q.
    pub(super) fn query_extents(&self) -> (usize, usize) {
        self.packed_queries.map_or((self.batch, self.q_len()), |tokens| (1, tokens))
    }

    pub(super) fn row_major_v_strides(&self) -> Strides {
        if self.values_in_keys {
            self.k_strides()
        } else {
            self.cache_strides(self.v_strides, self.value_dim)
        }
    }

    pub(super) fn resolved_compressed(&self) -> Option<CheckedCompressed> {
        self.compressed.map(|pool| pool.resolve(self.layout, self.kv_heads, self.head_dim))
    }

    pub(super) fn query_strides(&self, given: Option<Strides>, dim: usize) -> Strides {
        match self.packed_queries {
            Some(_) => Strides::of_packed(given, self.heads, dim),
            None => given.unwrap_or(self.layout.gapless(self.q_len(), self.heads, dim)),
        }
    }

    pub(super) fn cache_strides(&self, given: Option<Strides>, dim: usize) -> Strides {
        match self.cache {
            Cache::Packed { .. } => Strides::of_packed(given, self.kv_heads, dim),
            Cache::Dense { max_len: tokens } | Cache::Paged { page_size: tokens, .. } => {
                given.unwrap_or(self.layout.gapless(tokens, self.kv_heads, dim))
            }
        }
    }
}
