//! What a call takes beside Q, K and V.

use candle_core::Tensor;

/// Dense attention with every option, for [`Tensor::apply_op3`] on Q, K and V.
pub struct FlashAttn {
    /// Multiplies the scores.
    pub softmax_scale: f32,
    /// One f32 for each query head.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys before its own position a query sees, or all.
    pub window_size_left: Option<usize>,
    /// How many keys after its own position a query sees, or all. `Some(0)` is causal.
    pub window_size_right: Option<usize>,
    /// Bounds the scaled scores, if above 0.
    pub softcap: Option<f32>,
}

/// Attention over packed queries, and keys that are packed or paged.
pub(crate) struct Varlen {
    pub(crate) options: FlashAttn,
    pub(crate) seqlens_q: Tensor,
    pub(crate) seqlens_k: Tensor,
    pub(crate) max_seqlen_q: usize,
    pub(crate) max_seqlen_k: usize,
    pub(crate) pages: Option<Pages>,
}

pub(crate) struct Pages {
    pub(crate) block_table: Tensor,
    pub(crate) block_size: usize,
    pub(crate) mm_prefix_ranges: Option<Tensor>,
}
