//! What a [`Problem`] says, where that is not just the value of one option.

use super::{
    BiasType, Cache, HeadValues, PE_DIM, Problem, RowFormat, ScoreStrides, Strides,
    TransposedStrides,
};
use crate::DType;

/// # Getters
///
/// Each returns what was set, or else the default.
impl Problem {
    /// The type of Q.
    pub fn dtype(&self) -> DType {
        self.types.dtype
    }

    /// The type of K and the compressed pool, and of V unless this is int8: then V is e4m3.
    pub fn cache_dtype(&self) -> DType {
        let is_plain = self.types.row_format == RowFormat::Plain;
        self.types.cache_dtype.unwrap_or(if is_plain { self.types.dtype } else { DType::E4m3 })
    }

    /// The type of the output: Q's, or bf16 if that has 8 bits.
    pub fn out_dtype(&self) -> DType {
        if self.types.dtype.is_8_bit() { DType::Bf16 } else { self.types.dtype }
    }

    /// The number of query tokens in each sequence or, if they are packed, the most that one has.
    pub fn q_len(&self) -> usize {
        self.bounds.q_len.or(self.shape.packed_queries).unwrap_or(1)
    }

    /// The most keys that one sequence has.
    pub fn max_kv_len(&self) -> usize {
        self.bounds.max_kv_len.unwrap_or(self.kv.cache.max_len())
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.shape.heads
    }

    /// The length of a row of Q and of K.
    pub fn head_dim(&self) -> usize {
        self.shape.head_dim
    }

    /// How keys and values are stored.
    pub fn cache(&self) -> Cache {
        self.kv.cache
    }

    /// The strides of Q.
    pub fn q_strides(&self) -> Strides {
        self.query_strides(self.strides.q, self.q_width())
    }

    /// The strides of `q_pe`, if it is apart.
    pub fn q_pe_strides(&self) -> Option<Strides> {
        self.kv.q_pe_apart.then(|| self.query_strides(self.strides.q_pe, PE_DIM))
    }

    /// The strides of `k_pe`, if it is apart.
    pub fn k_pe_strides(&self) -> Option<Strides> {
        self.kv.k_pe_apart.then(|| self.cache_strides(self.strides.k_pe, PE_DIM))
    }

    /// The strides of K.
    pub fn k_strides(&self) -> Strides {
        self.key_strides(self.kv.cache, self.strides.k)
    }

    /// The strides of V, unless it is transposed or part of K.
    pub fn v_strides(&self) -> Option<Strides> {
        (!self.kv.v_transposed && !self.kv.values_in_keys)
            .then(|| self.cache_strides(self.strides.v, self.shape.value_dim))
    }

    /// The strides of V, if it is transposed.
    pub fn v_transposed_strides(&self) -> Option<TransposedStrides> {
        let dim = self.kv.cache.max_len();
        let head = dim.saturating_mul(self.shape.value_dim);
        let gapless = TransposedStrides::new(head.saturating_mul(self.shape.kv_heads), head, dim);
        self.kv.v_transposed.then(|| self.strides.transposed_v.unwrap_or(gapless))
    }

    /// Whether V is the first `value_dim` columns of K.
    pub fn values_in_keys(&self) -> bool {
        self.kv.values_in_keys
    }

    /// The strides of the output.
    pub fn out_strides(&self) -> Strides {
        self.query_strides(self.strides.out, self.shape.value_dim)
    }

    /// The strides of the LSE, which follow from the layout.
    pub fn lse_strides(&self) -> Strides {
        let ((_, tokens), heads) = (self.query_extents(), self.shape.heads);
        match (self.strides.lse_layout, self.shape.packed_queries) {
            (Some(layout), Some(_)) => Strides { outer: 0, ..layout.gapless(tokens, heads, 1) },
            (Some(layout), None) => layout.gapless(tokens, heads, 1),
            (None, _) => self.query_strides(None, 1),
        }
    }

    /// The entries from one row of the page table to the next, if it has rows.
    pub fn page_table_stride(&self) -> Option<usize> {
        match self.kv.cache {
            Cache::Paged { table_width, .. } => {
                Some(self.strides.page_table.unwrap_or(table_width))
            }
            _ => None,
        }
    }

    /// The strides of the compressed entries, if there is a pool.
    pub fn compressed_strides(&self) -> Option<Strides> {
        self.resolved_compressed().map(|pool| pool.strides)
    }

    /// The factor on `q.k`, unless runs give it.
    pub fn scale(&self) -> f32 {
        self.scale.unwrap_or((self.shape.head_dim as f64).sqrt().recip() as f32)
    }

    /// Whether runs give the factor on `q.k`.
    pub fn device_scale(&self) -> bool {
        self.scores.device_scale
    }

    /// How far a query sees to its left and to its right.
    pub fn window(&self) -> (Option<usize>, Option<usize>) {
        (self.rules.window_left, self.rules.window_right)
    }

    /// The type and strides of the bias.
    pub fn bias(&self) -> Option<(BiasType, ScoreStrides)> {
        self.scores.bias
    }

    /// The shape of the sinks.
    pub fn sinks(&self) -> Option<HeadValues> {
        self.sinks
    }
}
