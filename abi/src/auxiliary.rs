//! Parameters of the kernels that are not attention.

use bytemuck::{Pod, Zeroable};

use crate::{Bias, Divisor, Lengths, MaskRules, Paging, Tensor};

/// Threads in a CTA of the kernels that combine, merge, append, copy and work on masks.
pub const AUXILIARY_THREADS: u32 = 128;

/// The most partial results that one launch merges.
pub const MAX_MERGED_PARTS: usize = 16;

/// One partial result for the merge kernel.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Part {
    /// Its contiguous rows.
    pub out: u64,
    /// Their f32 log-sum-exps.
    pub lse: u64,
}

/// What the merge kernel is told.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MergeParams {
    /// The first `count` are read.
    pub parts: [Part; MAX_MERGED_PARTS],
    /// The result.
    pub whole: Part,
    /// How many parts there are.
    pub count: u32,
    /// Rows in each.
    pub rows: u32,
    /// Groups of eight columns in a row.
    pub vectors: u64,
    /// If the LSEs are `[outer, heads, tokens]` and the rows are by token, so many heads. Otherwise one.
    pub heads: Divisor,
    /// Likewise so many tokens.
    pub tokens: Divisor,
}

/// What the kernel that packs a mask is told.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PackMaskParams {
    /// Contiguous rows of one byte for each key.
    pub bools: u64,
    /// Contiguous rows of one bit for each key.
    pub words: u64,
    /// Rows in both.
    pub rows: u64,
    /// Keys in a row.
    pub keys: u64,
}

/// What the kernel that lists the tiles of a mask is told. An axis that the mask broadcasts counts as one.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct ListTilesParams {
    /// The mask.
    pub mask: Tensor,
    /// Where the lists go, one after another.
    pub lists: u64,
    /// The KV heads that have lists of their own.
    pub kv_heads: Divisor,
    /// The mask's heads for each of those.
    pub heads: Divisor,
    /// Lists for each sequence and such KV head.
    pub blocks: Divisor,
    /// Query heads for each KV head.
    pub group: Divisor,
    /// The rows, of tokens and heads, that one list serves.
    pub rows: u32,
    /// The mask's queries.
    pub queries: u32,
    /// Words in one of its rows.
    pub words: u32,
    /// Keys in a KV tile: whole words, or half of one.
    pub tile_keys: u32,
    /// Tiles in a row.
    pub tiles: u32,
    /// Aligns the end.
    pub padding: u32,
}

/// Threads in a CTA of that kernel.
pub const LIST_TILES_THREADS: u32 = 1024;

/// Threads in a CTA of a kernel that quantises for Sage.
pub const QUANTISE_THREADS: u32 = 256;

/// The tokens that such a CTA holds at a time: its tile.
pub const QUANTISE_TOKENS: u32 = 128;

/// The most parts that a head's mean is summed in. Every CTA that needs the mean adds them up.
pub const MEAN_PARTS: u32 = 16;

/// The CTAs that work on one tensor. They are numbered by sequence, then part, then head.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct CtaRange {
    /// How many there are.
    pub count: u32,
    /// The tensor's heads.
    pub heads: Divisor,
    /// CTAs for each sequence and head, which take turns at its tokens.
    pub parts: Divisor,
}

/// Q, K or V, and where its 8-bit form goes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Quantised {
    /// The 16-bit rows.
    pub from: Tensor,
    /// The 8-bit rows, which are never paged.
    pub to: Tensor,
    /// The f32 scales, with a row for each block of tokens.
    pub scales: Tensor,
    /// Columns in a row.
    pub dim: u32,
    /// 2 to this power tokens share a scale.
    pub block_log2: u32,
    /// The CTAs that quantise it.
    pub ctas: CtaRange,
    /// Fills the struct.
    pub padding: u32,
}

/// The launches of a kernel that quantises for Sage, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuantiseStep {
    /// Finds the keys that the mask and the bias show to some query, if there is either.
    FindLiveKeys,
    /// Sums K, and quantises V.
    SumKeys,
    /// Quantises K and Q, which need K's mean.
    ApplyMean,
}

/// What a kernel that quantises for Sage is told.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct QuantiseParams {
    /// A [`QuantiseStep`].
    pub step: u32,
    /// Sequences.
    pub batch: u32,
    /// Each sequence's queries.
    pub queries: Lengths,
    /// Each sequence's keys.
    pub keys: Lengths,
    /// Which keys a query sees.
    pub rules: MaskRules,
    /// Query heads for each KV head.
    pub group: Divisor,
    /// The CTAs that sum K. Each makes one part of the mean.
    pub summing: CtaRange,
    /// The CTAs that find the live keys.
    pub finding: CtaRange,
    /// Where the pages of K and V are.
    pub paging: Paging,
    /// The mask.
    pub mask: Tensor,
    /// The bias.
    pub bias: Bias,
    /// With either, a bit for each live key, with a row for each word.
    pub live: Tensor,
    /// The parts of K's mean, each a row of f32.
    pub mean_parts: Tensor,
    /// For each query, the f32 `q . mean`.
    pub offsets: Tensor,
    /// The queries.
    pub q: Quantised,
    /// The keys.
    pub k: Quantised,
    /// The values.
    pub v: Quantised,
}
