//! Parameters of the kernels that write to a cache.

use bytemuck::{Pod, Zeroable};

use crate::{Blocks, Divisor, Lengths, Paging, Scale, Tensor};

/// The columns that a thread appends at a time, which RoPE turns as eight pairs. They are its *piece*.
pub const PIECE_COLUMNS: u32 = 16;

/// A tensor of signed integers.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Integers {
    /// The first.
    pub address: u64,
    /// The size of each: 4 or 8.
    pub bytes: u64,
}

/// New rows of Q, K or V, and where they go. Where there is no V, the last part of K may take its place.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct NewRows {
    /// The new rows. Those of K and V have no outer axis.
    pub from: Tensor,
    /// The cache, or the rotated Q.
    pub to: Tensor,
    /// What a row is divided by as it is quantised.
    pub scale: Scale,
    /// Where the scales of its blocks go, if it finds its own.
    pub side: Tensor,
    /// The [`CacheFormat`](crate::CacheFormat) that 16-bit rows become. `Half` copies any rows.
    pub format: u32,
    /// The first piece of a row that RoPE turns. It is past the last if none is.
    pub first_turning: u32,
    /// Rows for each token.
    pub heads: u32,
    /// The vectors of 16 bytes in a new row.
    pub vectors: u32,
    /// A row has 2 to this power lanes, at most a warp.
    pub lanes_log2: u32,
    /// The warps that one token's rows take: none if there is no such tensor.
    pub warps: u32,
}

/// Rotary position embedding.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Rope {
    /// For each position, the cosine of each pair's angle.
    pub cos: u64,
    /// Likewise the sine.
    pub sin: u64,
    /// Bytes from one position to the next.
    pub stride: u64,
    /// Positions in both tables.
    pub positions: u32,
    /// The pieces of a row that turn: none without RoPE.
    pub pieces: u32,
    /// 1 when a pair is two neighbours, 0 when it is a column of each half.
    pub is_interleaved: u32,
    /// 1 when the tables are f32, 0 when they have the type of the rows.
    pub is_f32: u32,
}

/// The slots of a cache. A dense one has a page for each sequence, and a packed one is one page.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Slots {
    /// How many pages there are.
    pub pages: u32,
    /// Slots in each.
    pub page_size: Divisor,
}

/// What the kernel that appends to the cache is told.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AppendParams {
    /// New tokens.
    pub tokens: u32,
    /// Warps for each.
    pub warps: Divisor,
    /// The tokens of a sequence, or 2^31 if they are packed.
    pub q_len: Divisor,
    /// Sequences, or zero if no token's sequence has to be found.
    pub batch: u32,
    /// Each token's slot, counted through all pages.
    pub slots: Integers,
    /// Each token's position.
    pub positions: Integers,
    /// Each token's sequence. Its position is then also its place there.
    pub sequences: Integers,
    /// Each sequence's new tokens.
    pub queries: Lengths,
    /// Each sequence's keys, of which those are the last.
    pub keys: Lengths,
    /// Where its pages are.
    pub paging: Paging,
    /// What the cache has.
    pub cache: Slots,
    /// 1 when 16-bit rows are f16, 0 for bf16.
    pub from_f16: u32,
    /// 1 when a block's scale is rounded up to a power of two.
    pub has_power_scales: u32,
    /// The least that such a scale is before that.
    pub least_scale: f32,
    /// Aligns the next field.
    pub padding: u32,
    /// For a block-scaled cache.
    pub blocks: Blocks,
    /// The rotation of Q and K.
    pub rope: Rope,
    /// The queries.
    pub q: NewRows,
    /// The keys.
    pub k: NewRows,
    /// The values.
    pub v: NewRows,
}

/// What the kernel that copies within a cache is told. It has a thread for each run, layer, row of a copy,
/// head and *item*, in that order. An item is a vector of K or of V, or a word of their scales.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CopyParams {
    /// The source and the destination of each copy.
    pub pairs: Integers,
    /// How many copies there are.
    pub count: u32,
    /// So many are made in order, by the same threads.
    pub run_len: u32,
    /// How many such runs there are.
    pub runs: u32,
    /// Caches that all get the same copies.
    pub layers: Divisor,
    /// Bytes from one to the next.
    pub layer_stride: u64,
    /// What the pairs count. If that is pages, each is taken to have one slot.
    pub cache: Slots,
    /// The rows that a copy has for each head: one, or a page's.
    pub rows: Divisor,
    /// KV heads.
    pub heads: Divisor,
    /// The items of one slot and head.
    pub items: Divisor,
    /// Where those of the first three `tensors` end.
    pub ends: [u32; 3],
    /// K, V, the scales of K and those of V.
    pub tensors: [Tensor; 4],
}
