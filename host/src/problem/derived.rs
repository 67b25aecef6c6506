//! What follows from a [`Problem`]'s settings, for the crate's own use.

use super::{
    BlockScales, Cache, CacheFormat, CheckedCompressed, CheckedStrides, DeepSeek, LATENT_DIM,
    Limits, POSITION_BITS, Problem, Scale, ScaleLayout, Strides, Values,
};
use crate::DType;

impl Problem {
    /// Only for types and modes that have been checked.
    pub(super) fn format(&self) -> CacheFormat {
        let (k, v) = (self.k_scale(), self.v_scale());
        if let Some(format) = DeepSeek::of(self.types.row_format) {
            return CacheFormat::DeepSeek(format);
        }
        match (self.cache_dtype(), self.modes.sage) {
            (DType::Int8, Some(sage)) => {
                let [_, k, v] =
                    sage.blocks().map(|it| BlockScales::covering(self.max_kv_len(), it));
                CacheFormat::Sage { k, v }
            }
            (DType::E4m3, _) if k == Some(Scale::PerTokenAndHead) => CacheFormat::PerToken,
            (DType::E4m3, _) => CacheFormat::E4m3 { k, v },
            (dtype, _) if self.kv.k_pe_apart => CacheFormat::TwoParts(dtype),
            (dtype, _) => CacheFormat::Float16(dtype),
        }
    }

    /// Likewise. Blocks follow the caller's bound on queries, which may be above [`Self::most_queries`].
    pub(super) fn q_scales(&self) -> ScaleLayout {
        match (self.types.dtype, self.modes.sage) {
            (DType::Int8, Some(sage)) => {
                ScaleLayout::PerBlock(BlockScales::covering(self.q_len(), sage.blocks()[0]))
            }
            _ => self.q_scale().into(),
        }
    }

    pub(super) fn skips_tiles(&self) -> bool {
        self.modes.skip_softmax.is_some_and(|factor| factor > 0.0)
    }

    /// The most queries that a sequence can have: packed, no more than there are.
    pub(super) fn most_queries(&self) -> usize {
        self.q_len().min(self.shape.packed_queries.unwrap_or(usize::MAX))
    }

    /// Whether some tensor has the bounds on queries and keys for its extents.
    pub(super) fn is_sized_by_bounds(&self) -> bool {
        self.scores.has_bias_or_mask() || self.modes.sage.is_some()
    }

    /// The most queries and keys of one sequence that the buffers hold.
    pub(super) fn limits(&self) -> Limits {
        let (queries, keys) = (self.most_queries(), self.max_kv_len());
        if self.is_sized_by_bounds() {
            return Limits { queries, keys };
        }
        let positions = |count: usize| count.min((1 << POSITION_BITS) - 1);
        Limits {
            queries: self.shape.packed_queries.map_or(queries, positions),
            keys: positions(self.kv.cache.max_len()),
        }
    }

    /// The extents of the batch axis and the token axis of Q.
    pub(super) fn query_extents(&self) -> (usize, usize) {
        self.shape.packed_queries.map_or((self.shape.batch, self.q_len()), |tokens| (1, tokens))
    }

    pub(super) fn resolved_strides(&self) -> CheckedStrides {
        let rows = self.v_strides().map_or(Values::InKeys, Values::Rows);
        CheckedStrides {
            q: self.q_strides(),
            k: self.k_strides(),
            v: self.v_transposed_strides().map_or(rows, Values::Transposed),
            q_pe: self.q_pe_strides(),
            k_pe: self.k_pe_strides(),
            token_scales: self.cache_strides(None, 1),
            out: self.out_strides(),
            lse: self.lse_strides(),
            rows: self.query_strides(None, 1),
            page_table: self.page_table_stride().unwrap_or(0),
        }
    }

    pub(super) fn resolved_compressed(&self) -> Option<CheckedCompressed> {
        self.kv.compressed.map(|pool| pool.resolve(|given| self.key_strides(pool.cache(), given)))
    }

    /// The elements in a row of the tensor `q`.
    pub(super) fn q_width(&self) -> usize {
        if self.kv.q_pe_apart { LATENT_DIM } else { self.shape.head_dim }
    }

    /// Those in a row of the tensor `k`, or of the compressed pool.
    pub(super) fn k_width(&self) -> usize {
        match DeepSeek::of(self.types.row_format) {
            Some(format) => format.row_bytes(),
            None if self.kv.k_pe_apart => LATENT_DIM,
            None => self.shape.head_dim,
        }
    }

    /// The strides of either, in this `cache`.
    pub(super) fn key_strides(&self, cache: Cache, given: Option<Strides>) -> Strides {
        let row = self.k_width();
        match DeepSeek::of(self.types.row_format).filter(|format| format.has_footer) {
            Some(format) => {
                let page = format.page_bytes(cache.extents(1).1).div_ceil(row).saturating_mul(row);
                Strides::new(given.map_or(page, |strides| strides.outer), row, row)
            }
            None => self.strides_in(cache, given, row),
        }
    }

    pub(super) fn query_strides(&self, given: Option<Strides>, dim: usize) -> Strides {
        match self.shape.packed_queries {
            Some(_) => Strides::of_packed(given, self.shape.heads, dim),
            None => {
                given.unwrap_or(self.strides.layout.gapless(self.q_len(), self.shape.heads, dim))
            }
        }
    }

    pub(super) fn cache_strides(&self, given: Option<Strides>, dim: usize) -> Strides {
        self.strides_in(self.kv.cache, given, dim)
    }

    fn strides_in(&self, cache: Cache, given: Option<Strides>, dim: usize) -> Strides {
        let heads = self.shape.kv_heads;
        match cache {
            Cache::Packed { .. } => Strides::of_packed(given, heads, dim),
            _ => given.unwrap_or(self.strides.layout.gapless(cache.extents(1).1, heads, dim)),
        }
    }
}
