//! How 8-bit tensors are scaled.

/// The shape of the f32 factors on an e4m3 tensor: an element stands for its value times its factor.
///
/// They are read on the device, so a replayed graph follows them. Each must be positive and finite:
/// any other makes the rows that use it NaN, and [`Plan::check`](crate::Plan::check) names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scale {
    /// `[1]`.
    PerTensor,
    /// `[kv_heads]`, for Q too.
    PerHead,
    /// `[batch, kv_heads]`, as in FlashAttention-3.
    PerSequenceAndHead,
}

/// SageAttention: int8 Q and K and e4m3 V, with a scale for each block of tokens. Given to
/// [`Problem::with_sage`](crate::Problem::with_sage).
///
/// With bf16 or f16 tensors, a run quantises them into the workspace, and the output keeps their
/// type. With [`DType::Int8`](crate::DType::Int8) the caller has done so, and gives contiguous f32
/// scales, indexed by position within the sequence:
///
/// | tensor | shape |
/// |---|---|
/// | `q_scale` | `[batch, heads, ceil(q_len / q)]` |
/// | `k_scale` | `[batch, kv_heads, ceil(max_kv_len / k)]` |
/// | `v_scale` | `[batch, kv_heads, ceil(max_kv_len / v)]` |
///
/// The scale of a block that holds no visible key may be anything.
///
/// ```
/// use fmha::{Cache, DType, Problem, Sage};
///
/// let problem = Problem::new(DType::Int8, 8, 128, Cache::dense(1000))
///     .with_q_len(1000)
///     .with_sage(Sage::new().with_blocks(32, 64, 256));
/// assert_eq!(problem.sizes()?.k_scale, 8 * 16);
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Sage {
    blocks: [usize; 3],
}

impl Sage {
    /// The smallest blocks: a scale for each query, for 16 keys and for 128 values.
    pub const fn new() -> Self {
        Self { blocks: [1, 16, 128] }
    }

    /// Sets the tokens that share a scale in Q, K and V: powers of two, from 1, 16 and 128 up to 2^16.
    pub const fn with_blocks(self, q: usize, k: usize, v: usize) -> Self {
        Self { blocks: [q, k, v] }
    }

    /// The tokens that share a scale in Q, K and V.
    pub const fn blocks(self) -> [usize; 3] {
        self.blocks
    }
}

impl Default for Sage {
    fn default() -> Self {
        Self::new()
    }
}
