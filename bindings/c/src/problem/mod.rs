//! The description of an attention call.

mod compressed;
mod convert;
#[cfg(test)]
mod tests;

use crate::growable::Growable;
use crate::{
    fmha_align, fmha_bias, fmha_cache, fmha_dtype, fmha_head_values, fmha_layout, fmha_list_lens,
    fmha_optional_float, fmha_optional_size, fmha_rows, fmha_scale, fmha_score_strides,
    fmha_strides, fmha_transposed_strides,
};

/// The shapes and options of an attention call: everything but the data. For a query at position
/// `p` in head `h`:
///
/// ```text
/// score[j] = cap(scale * q.k[j]) + bias[j] - slope[h] * |p - j|
/// lse      = ln(sum over visible j of exp(score[j]) + exp(sink[h]))
/// out      = sum over visible j of exp(score[j] - lse) * v[j]
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_problem {
    /// `sizeof(fmha_problem)`.
    pub size: usize,
    /// The type of Q, which has no default, and by default that of K, V and the output. 8-bit queries
    /// give a bf16 output. Int8 queries need `sage`, and have an e4m3 V.
    pub dtype: fmha_dtype,
    /// How keys and values are stored. The counts of the other kinds of cache stay 0.
    pub cache: fmha_cache,
    /// Sequences. 0 is an empty batch.
    pub batch: usize,
    /// Query tokens in each sequence, where 0 is none. If they are packed, the most that one sequence
    /// may have, where 0 is all of them.
    pub q_len: usize,
    /// Query heads.
    pub heads: usize,
    /// KV heads, a divisor of `heads`. 0 is `heads`.
    pub kv_heads: usize,
    /// The length of a row of Q and K: a multiple of 8, from 8 to 576, or to 512 with a transposed V.
    pub head_dim: usize,
    /// The length of a row of V and the output: a multiple of 8, up to 512. 0 is `head_dim`.
    pub value_dim: usize,
    /// Dense cache: slots for each sequence.
    pub max_len: usize,
    /// Paged cache: pages in the pool.
    pub pages: usize,
    /// Paged cache: slots in a page.
    pub page_size: usize,
    /// Paged cache: page-table entries for each sequence. CSR: those of all sequences.
    pub table_width: usize,
    /// Packed cache: slots in all.
    pub packed_keys: usize,
    /// If given, Q is `[packed_queries, heads, head_dim]` and runs give `cu_seqlens_q`.
    pub packed_queries: fmha_optional_size,
    /// The most keys that one sequence may have, if fewer than the cache can hold.
    pub max_kv_len: fmha_optional_size,
    /// Entries from one row of the page table to the next, if not `table_width`.
    pub page_table_stride: fmha_optional_size,
    /// The order of axes.
    pub layout: fmha_layout,
    /// Flag: V of a dense cache is `[batch, kv_heads, value_dim, max_len]`.
    pub v_transposed: u32,
    /// The strides of Q, if not those of the layout.
    pub q_strides: fmha_strides,
    /// Likewise for K.
    pub k_strides: fmha_strides,
    /// Likewise for a V that is not transposed.
    pub v_strides: fmha_strides,
    /// Likewise for the output, whose rows may not overlap.
    pub out_strides: fmha_strides,
    /// If given, V is transposed and has these strides.
    pub v_transposed_strides: fmha_transposed_strides,
    /// The factor on `q.k`, if not `1 / sqrt(head_dim)`.
    pub scale: fmha_optional_float,
    /// Flag: runs give that factor in device memory. This excludes `scale`.
    pub device_scale: u32,
    /// `cap(x) = softcap * tanh(x / softcap)`. 0 is no cap.
    pub softcap: f32,
    /// Flag: keeps only keys `j <= p`.
    pub causal: u32,
    /// Where the queries stand among the keys.
    pub align: fmha_align,
    /// If given, keeps only keys `j >= p - window_left`. A window of W tokens has W - 1.
    pub window_left: fmha_optional_size,
    /// If given, keeps only keys `j <= p + window_right`.
    pub window_right: fmha_optional_size,
    /// Keeps only keys with `j / chunk == p / chunk`. 0 is no chunks.
    pub chunk: usize,
    /// Exempts keys `j < prefix` from `window_left` and `chunk`.
    pub prefix: usize,
    /// Whether runs give a bias, and its type.
    pub bias: fmha_bias,
    /// Whether runs give sinks, and their shape. A sink of `-INFINITY` is none; 0 is a real one.
    pub sinks: fmha_head_values,
    /// Whether runs give ALiBi slopes, and their shape.
    pub alibi_slopes: fmha_head_values,
    /// Flag: a sequence's bits never depend on the rest of the batch. This excludes `splits`.
    pub batch_invariant: u32,
    /// Split-KV: cuts each sequence's keys into this many parts, up to 128. 0 is stream-K.
    pub splits: usize,
    /// The strides of the bias. They are given exactly when there is one.
    pub bias_strides: fmha_score_strides,
    /// If given, runs give a mask with these strides. It keeps key `j` if bit `j % 32` of word
    /// `j / 32` is set.
    pub mask_strides: fmha_score_strides,
    /// If given, runs give each query a list of this many keys, and it reads no others.
    pub indices: fmha_optional_size,
    /// Flag: V is the first `value_dim` columns of K, and runs and appends give none.
    pub values_in_keys: u32,
    /// How the compressed pool is stored: dense, paged or of slots.
    pub compressed_cache: fmha_cache,
    /// The tokens that each entry of a compressed pool stands for. 0 is no pool, and the pool's other
    /// fields then stay 0. Entry `c` joins the softmax when `c < min(p + 1, kv_len) / compress_ratio`.
    /// It needs `values_in_keys`, and excludes a bias, a mask, ALiBi and a prefix.
    pub compress_ratio: usize,
    /// Dense pool: entries for each sequence.
    pub compressed_max_len: usize,
    /// Paged pool: its pages.
    pub compressed_pages: usize,
    /// Paged pool: entries in a page.
    pub compressed_page_size: usize,
    /// Paged pool: page-table entries for each sequence.
    pub compressed_table_width: usize,
    /// If given, runs give each query a list of this many entries, and it reads no others.
    pub compressed_indices: fmha_optional_size,
    /// The strides of the pool, if not those of the layout.
    pub compressed_strides: fmha_strides,
    /// The type of K, V and the pool: 0 for `dtype`, or e4m3 under bf16 or f16 queries. The dims and
    /// strides of an 8-bit tensor are multiples of 16, and V is not transposed.
    pub cache_dtype: fmha_dtype,
    /// Whether runs give factors on an e4m3 Q, and their shape.
    pub q_scale: fmha_scale,
    /// Likewise for K. They also serve values in keys, and the pool.
    pub k_scale: fmha_scale,
    /// Likewise for a V that is not part of K.
    pub v_scale: fmha_scale,
    /// If given, Skip-Softmax leaves out a tile of keys whose weights, for a group of rows, are all
    /// below `skip_softmax / kv_len` of the largest so far. 0 skips nothing.
    pub skip_softmax: fmha_optional_float,
    /// Flag: SageAttention, on Hopper. Runs quantise 16-bit tensors into the workspace. With int8
    /// queries they take a scale for each block of tokens instead.
    pub sage: u32,
    /// With `sage`, the queries that share a scale: a power of two up to 65536. 0 is 1.
    pub sage_q_block: u32,
    /// Likewise the keys, at least 16. 0 is 16.
    pub sage_k_block: u32,
    /// Likewise the values, at least 128. 0 is 128.
    pub sage_v_block: u32,
    /// Runs give a mask over only so many of each sequence's last keys, such as a tree of drafts. 0 is none.
    pub tail_mask: usize,
    /// Runs give each sequence so many ranges of positions. A query in one also sees the rest of it, whatever
    /// `causal` and `window_right` say.
    pub ranges: usize,
    /// How the rows of K and of the pool are stored.
    pub row_format: fmha_rows,
    /// Whether runs give a length for each list of keys, and the shape of those.
    pub index_lens: fmha_list_lens,
    /// Likewise for the lists of the pool.
    pub compressed_index_lens: fmha_list_lens,
    /// The type of the sinks. 0 is float.
    pub sink_type: fmha_bias,
    /// If given, Q has the first 512 of 576 columns, and runs give the others as `q_pe`, with these strides.
    pub q_pe_strides: fmha_strides,
    /// Likewise for a 16-bit K and `k_pe`. It needs `values_in_keys`.
    pub k_pe_strides: fmha_strides,
}

// SAFETY: it begins with its size, and the rest is numbers with no padding.
unsafe impl Growable for fmha_problem {}
