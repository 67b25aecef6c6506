//! What a [`Problem`] says, with its defaults filled in.

use super::{
    Align, BiasType, Cache, Compressed, HeadValues, Layout, Problem, Sage, Scale, ScoreStrides,
    Splits, Strides, TransposedStrides,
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
        self.types.cache_dtype.unwrap_or(self.types.dtype)
    }

    /// The type of the output: Q's, or bf16 if that has 8 bits.
    pub fn out_dtype(&self) -> DType {
        if self.types.dtype.is_8_bit() { DType::Bf16 } else { self.types.dtype }
    }

    /// The shape of the factors on an e4m3 Q.
    pub fn q_scale(&self) -> Option<Scale> {
        self.types.scales[0]
    }

    /// The shape of the factors on an e4m3 K.
    pub fn k_scale(&self) -> Option<Scale> {
        self.types.scales[1]
    }

    /// The shape of the factors on an e4m3 V.
    pub fn v_scale(&self) -> Option<Scale> {
        self.types.scales[2]
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.shape.batch
    }

    /// The number of query tokens in each sequence or, if they are packed, the most that one has.
    pub fn q_len(&self) -> usize {
        self.bounds.q_len.or(self.shape.packed_queries).unwrap_or(1)
    }

    /// The number of query tokens in all, if they are packed.
    pub fn packed_queries(&self) -> Option<usize> {
        self.shape.packed_queries
    }

    /// The most keys that one sequence has.
    pub fn max_kv_len(&self) -> usize {
        self.bounds.max_kv_len.unwrap_or(self.kv.cache.max_len())
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.shape.heads
    }

    /// The number of KV heads.
    pub fn kv_heads(&self) -> usize {
        self.shape.kv_heads
    }

    /// The length of a row of Q and of K.
    pub fn head_dim(&self) -> usize {
        self.shape.head_dim
    }

    /// The length of a row of V and of the output.
    pub fn value_dim(&self) -> usize {
        self.shape.value_dim
    }

    /// How keys and values are stored.
    pub fn cache(&self) -> Cache {
        self.kv.cache
    }

    /// The order of axes in the LSE, and in tensors with no explicit strides.
    pub fn layout(&self) -> Layout {
        self.strides.layout
    }

    /// The strides of Q.
    pub fn q_strides(&self) -> Strides {
        self.query_strides(self.strides.q, self.shape.head_dim)
    }

    /// The strides of K.
    pub fn k_strides(&self) -> Strides {
        self.cache_strides(self.strides.k, self.shape.head_dim)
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
        self.query_strides(None, 1)
    }

    /// The entries from one row of the page table to the next, if the cache is paged.
    pub fn page_table_stride(&self) -> Option<usize> {
        match self.kv.cache {
            Cache::Dense { .. } | Cache::Packed { .. } => None,
            Cache::Paged { table_width, .. } => {
                Some(self.strides.page_table.unwrap_or(table_width))
            }
        }
    }

    /// The length of each query's list of keys, if there are lists.
    pub fn indices(&self) -> Option<usize> {
        self.kv.indices
    }

    /// The pool of compressed entries.
    pub fn compressed(&self) -> Option<Compressed> {
        self.kv.compressed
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

    /// Whether queries see only keys up to their own position.
    pub fn causal(&self) -> bool {
        self.rules.causal
    }

    /// See [`Problem::with_zeroed_padding`].
    pub fn zeroed_padding(&self) -> bool {
        self.shape.zeroed_padding
    }

    /// Where the queries stand among the keys.
    pub fn align(&self) -> Align {
        self.rules.align
    }

    /// How far a query sees to its left and to its right.
    pub fn window(&self) -> (Option<usize>, Option<usize>) {
        (self.rules.window_left, self.rules.window_right)
    }

    /// The size of an attention chunk.
    pub fn chunk(&self) -> Option<usize> {
        self.rules.chunk
    }

    /// How many leading keys are exempt from the window's left edge and from chunking.
    pub fn prefix(&self) -> usize {
        self.rules.prefix
    }

    /// The cap on scaled scores.
    pub fn softcap(&self) -> Option<f32> {
        self.scores.softcap
    }

    /// The type and strides of the bias.
    pub fn bias(&self) -> Option<(BiasType, ScoreStrides)> {
        self.scores.bias
    }

    /// The strides of the mask.
    pub fn mask(&self) -> Option<ScoreStrides> {
        self.scores.mask
    }

    /// The shape of the sinks.
    pub fn sinks(&self) -> Option<HeadValues> {
        self.sinks
    }

    /// The shape of the ALiBi slopes.
    pub fn alibi_slopes(&self) -> Option<HeadValues> {
        self.scores.alibi_slopes
    }

    /// How keys are shared out among the multiprocessors.
    pub fn splits(&self) -> Splits {
        self.modes.splits
    }

    /// The blocks of SageAttention, if it is used.
    pub fn sage(&self) -> Option<Sage> {
        self.modes.sage
    }

    /// The factor of Skip-Softmax, if one was set.
    pub fn skip_softmax(&self) -> Option<f32> {
        self.modes.skip_softmax
    }
}
