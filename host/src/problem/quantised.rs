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
    /// For K and V together: one for each of their rows, which an [`Appender`](crate::Appender) finds. The tensor
    /// is shaped as the cache without its last axis, in the problem's [`Layout`](crate::Layout) and with no gaps.
    ///
    /// Such a scale is data, and may have any value. Each product is rounded to Q's type, which has 16 bits.
    /// Dims go up to 512, and there is no compressed pool.
    PerTokenAndHead,
}

/// How each row of a cache is stored. Given to [`Problem::with_row_format`](crate::Problem::with_row_format).
///
/// DeepSeek's formats are FlashMLA's, byte for byte. They need bf16 queries and
/// [values in the keys](crate::Problem::with_values_in_keys), 512 wide. K and the compressed pool are then `u8`, and
/// their strides count bytes. An e4m3 element stands for its product with its scale, rounded to bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RowFormat {
    /// Elements of the [cache's type](crate::Problem::with_cache_dtype).
    #[default]
    Plain,
    /// For a head dim of 576, as in DeepSeek-V3.2 and GLM-5. A row has 656 bytes: 512 e4m3, an f32 scale for each 128
    /// of those, and 64 bf16.
    DeepSeekV32,
    /// For a head dim of 512 and one KV head, as in DeepSeek-V4. A token takes 584 bytes. Its row has 448 e4m3 and 64
    /// bf16. After all the rows of a page, each token has eight more bytes: for each 64 e4m3 a scale of
    /// `2^(byte - 127)`, and one that is unused.
    ///
    /// Only the `outer` stride is used, and by default it pads a page to a multiple of 576 bytes. In a dense cache a
    /// page is a sequence. The cache is not packed.
    DeepSeekV4,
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
