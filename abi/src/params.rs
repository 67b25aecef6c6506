//! Kernel parameters. An address of zero stands for a tensor that was not given.

use bytemuck::{Pod, Zeroable};

use crate::{CapSeries, Divisor, Stages};

/// A window edge or chunk size that hides nothing. Every length is below it.
pub const UNBOUNDED: u32 = 1 << 30;

/// A tensor of contiguous rows, with strides in bytes.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tensor {
    /// The first element.
    pub address: u64,
    /// From one sequence, or one page, to the next.
    pub outer: u64,
    /// From one token to the next; in a transposed V, from one column of V to the next.
    pub row: u64,
    /// From one head to the next.
    pub head: u64,
}

impl Tensor {
    /// The address of a row.
    pub const fn at(&self, outer: u32, row: u32, head: u32) -> u64 {
        self.address + outer as u64 * self.outer + row as u64 * self.row + head as u64 * self.head
    }
}

/// One value for each query head.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PerHead {
    /// The first element.
    pub address: u64,
    /// Bytes from one sequence to the next; zero when all share one set.
    pub stride: u64,
}

/// The f32 factors on an 8-bit tensor. With one for the whole tensor, every stride is zero.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Scale {
    /// The first. Those of a head follow one another.
    pub address: u64,
    /// Factors from one sequence to the next.
    pub outer: u32,
    /// From one head to the next.
    pub head: u32,
    /// A block has 2 to this power tokens.
    pub block_log2: u32,
    /// Aligns the next field.
    pub padding: u32,
}

/// A row of values to add to the scores of each query.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Bias {
    /// Where it lies.
    pub tensor: Tensor,
    /// 4 for f32, and 2 for the type of Q.
    pub element_bytes: u32,
    /// 1 when every row is aligned to 16 bytes.
    pub aligned: u32,
}

/// Where each sequence's queries, or keys, are.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Lengths {
    /// One i32 count for each sequence.
    pub counts: u64,
    /// The i32 place at which each sequence starts, and then the last's end. They count the tokens of a packed
    /// tensor, or the entries of a CSR page table.
    pub offsets: u64,
    /// The largest offset, or the tokens in each sequence when there are neither counts nor offsets.
    pub tokens: u32,
    /// The largest count that the launch can serve. A sequence with more gets NaN.
    pub max: u32,
    /// Tokens that each sequence has beyond its count, at most `max`. With offsets it may be negative.
    pub added: u32,
    /// Tokens from one offset to the next.
    pub unit: u32,
    /// Beside offsets of keys, the i32 place at which each sequence's *room* ends. There are then always counts.
    pub ends: u64,
    /// Such a sequence has `(room & room_mask) + (count & count_mask) + added` tokens. So one formula serves
    /// packed keys, both forms of a CSR table and left padding.
    pub room_mask: u32,
    /// See `room_mask`.
    pub count_mask: u32,
    /// Tokens that it may have past its room.
    pub spare: u32,
    /// 1 when the offsets are left padding.
    pub has_padding: u32,
}

/// K or V.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cache {
    /// Where it lies.
    pub tensor: Tensor,
    /// The bytes in a row, a multiple of 16. A block-scaled row counts one for each column, and a row in two
    /// parts counts its first.
    pub row_bytes: u32,
    /// Keys in a box: a run of rows that lie evenly apart. Zero when rows must be gathered one by one.
    pub box_keys: u32,
}

/// How a row is cut into blocks of columns with a scale each. Those of a row follow one another in its *side*
/// tensor.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Blocks {
    /// A block has 2 to this power columns. The scales of each pair of panels lie in one word, and no more than
    /// four pairs have any.
    pub columns_log2: u32,
    /// 1 when a scale is one byte, the exponent of a power of two. Otherwise it is an f32.
    pub has_byte_scales: u32,
    /// The columns that are e4m3, in whole panels. Any others have 16 bits, and no scale.
    pub quantised_columns: u32,
    /// Where those others start in a row, in bytes.
    pub rest_offset: u32,
}

/// How a key's position leads to its page.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Paging {
    /// Rows of i32 page ids. Without it each sequence is one page.
    pub table: u64,
    /// Bytes from one row of the table to the next. A CSR table is one row that all sequences share.
    pub table_stride: u64,
    /// Keys in a page.
    pub page_size: Divisor,
    /// Pages in the pool.
    pub pages: u32,
}

/// For each query token, the i32 positions or slots of the keys that it reads.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct List {
    /// Where it lies, by sequence and token as Q does.
    pub tensor: Tensor,
    /// Entries for each token.
    pub len: u32,
    /// 1 when there is a list, which may be empty.
    pub given: u32,
    /// The slots in the pool if the entries name those, and otherwise zero.
    pub slots: u32,
    /// Aligns the next field.
    pub padding: u32,
    /// For each list, the i32 number of its first entries that count.
    pub lens: Tensor,
}

/// A second pool, whose entries each stand for a run of tokens and serve as both key and value.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Compressed {
    /// Tokens to an entry, or zero when there is no such pool.
    pub ratio: Divisor,
    /// The most entries that a sequence has.
    pub capacity: u32,
    /// The entries that each query reads.
    pub list: List,
    /// Where their pages are.
    pub paging: Paging,
    /// The entries.
    pub cache: Cache,
    /// As for [`Params::k_side`].
    pub side: Tensor,
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct MaskRules {
    /// 1 when the last query stands at the last key, 0 when the first stands at the first.
    pub bottom_right: u32,
    /// How far back a query sees, at most [`UNBOUNDED`].
    pub left: u32,
    /// How far ahead a query sees, at most [`UNBOUNDED`]. Causal is zero.
    pub right: u32,
    /// Keys before this one are exempt from `left` and `chunk`.
    pub prefix: u32,
    /// The chunk size, or zero for none.
    pub chunk: Divisor,
}

/// For each query token, one bit for each of its sequence's last keys.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TailMask {
    /// Where it lies, by sequence and token as Q does.
    pub tensor: Tensor,
    /// How many keys it covers, or zero when there is no such mask.
    pub keys: u32,
    /// The 32-bit words in a row.
    pub words: u32,
}

/// For each sequence, runs of positions whose tokens all see each other.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Ranges {
    /// The i32 start and end of each.
    pub address: u64,
    /// How many each sequence has.
    pub count: u32,
    /// Aligns the end.
    pub padding: u32,
}

/// How stream-K divides the work. The kernels' `scheduler::stream_k` explains the terms.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct StreamK {
    /// A cluster has 2 to this power CTAs.
    pub cluster_log2: u32,
    /// Clusters in a cohort.
    pub cohort_size: Divisor,
    /// Cohorts in the grid.
    pub cohorts: Divisor,
    /// The most splits that a row block gets by its own length; zero to split where shares end.
    pub max_splits: u32,
    /// The fewest KV tiles in such a split.
    pub min_split_tiles: u32,
    /// 1 when the workspace has partials for every row block of the batch, 0 when CTAs reuse theirs.
    pub has_partials_for_all: u32,
}

/// The persistent scheduler's queue. The kernels' `scheduler::persistent` explains it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Queue {
    /// KV heads, of any sequences, that are worked on together.
    pub swizzled_heads: u32,
    /// 1 when those should be one head of many sequences, 0 for the reverse.
    pub by_head: u32,
    /// The partial results that the workspace has room for. With none, keys are never split.
    pub partials: u32,
    /// 1 when L2 should keep K and V for later work tiles.
    pub keeps_kv: u32,
}

/// For each row block, the u32 numbers of the KV tiles in which the mask shows it any key.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct TileLists {
    /// The first list.
    pub address: u64,
    /// Tiles in a row of the mask, or zero when there are no lists. A list has one entry more.
    pub tiles: u32,
    /// Lists from one sequence to the next.
    pub per_sequence: u32,
    /// From one KV head to the next.
    pub per_head: u32,
    /// 2 to this power row blocks share a list.
    pub blocks_log2: u32,
}

/// The layout of shared memory. Places are offsets from its start.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SharedLayout {
    /// The stages of each pipeline.
    pub stages: Stages,
    /// What lies behind them: the family's scratch, the warps' partial rows, or the staged bias.
    pub scratch: u32,
    /// Where the CTAs of a cluster leave their partial rows.
    pub cluster_partials: u32,
}

/// Everything that an attention kernel is told, beside its tensor maps. Fields stand
/// in the order of their use, because each line of them misses the cache once.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Params {
    /// Each sequence's queries.
    pub queries: Lengths,
    /// Each sequence's keys.
    pub keys: Lengths,
    /// Sequences.
    pub batch: u32,
    /// The least and the most queries of the sequences that this launch serves.
    pub served_queries: [u32; 2],
    /// KV heads.
    pub kv_heads: u32,
    /// Query heads for each KV head.
    pub group: Divisor,
    /// Rows in a row block, and in its partial result.
    pub block_rows: Divisor,
    /// The most row blocks that a sequence has for each KV head.
    pub row_blocks: u32,
    /// Which keys a query sees.
    pub rules: MaskRules,
    /// The most KV tiles behind the prefix that one row block can see, at most [`UNBOUNDED`].
    pub window_tiles: u32,
    /// For the stream-K scheduler.
    pub stream_k: StreamK,
    /// For the persistent scheduler.
    pub queue: Queue,
    /// The layout of shared memory.
    pub shared: SharedLayout,
    /// The factor on q.k.
    pub scale: f32,
    /// The soft cap, or zero for none.
    pub softcap: f32,
    /// For a kernel with capped scores, whose `scale` is then what the series leaves over.
    pub cap_series: CapSeries,
    /// The keys on the token axis of K's and V's tensor maps, or `u32::MAX` if they are paged.
    pub tensor_keys: u32,
    /// 1 when a row max may be kept until P shows that it is far too low.
    pub lazy_max: u32,
    /// 1 when there is a device scale, a soft cap, a bias, ALiBi or either mask.
    pub has_score_mods: u32,
    /// 1 in both launches of a packed batch, when prefill runs beside decode and not after it.
    pub side_by_side: u32,
    /// 1 when CTAs take their work from the persistent scheduler's queue. If not, a sparse kernel uses stream-K,
    /// and a cooperative one has a CTA for each work tile.
    pub persistent: u32,
    /// 1 when packed rows of no sequence get the result of a row that sees no key.
    pub zeroes_padding: u32,
    /// Where the pages of K and V are.
    pub paging: Paging,
    /// The keys.
    pub k: Cache,
    /// The values.
    pub v: Cache,
    /// The bytes in a row of Q.
    pub q_row_bytes: u32,
    /// Columns of the output.
    pub value_dim: u32,
    /// The queries.
    pub q: Tensor,
    /// One f32, a further factor on q.k.
    pub device_scale: u64,
    /// The additive bias.
    pub bias: Bias,
    /// One bit for each query and key, in 32-bit words.
    pub mask: Tensor,
    /// The same for the last keys alone.
    pub tail_mask: TailMask,
    /// The ranges that lift the causal rule.
    pub ranges: Ranges,
    /// ALiBi slopes.
    pub slopes: PerHead,
    /// The output.
    pub out: Tensor,
    /// The log-sum-exp, one f32 to a row.
    pub lse: Tensor,
    /// Each row's largest score, with the strides of `lse`.
    pub row_max: u64,
    /// Each row's sum of exponentials, likewise.
    pub row_sum: u64,
    /// Sink logits.
    pub sinks: PerHead,
    /// The workspace's counters.
    pub header: u64,
    /// Its partial results.
    pub partials: u64,
    /// Where in the workspace to describe each row block's splits to a combine kernel, if one follows.
    pub split_table: u64,
    /// The KV tiles that the mask does not hide.
    pub tile_lists: TileLists,
    /// 1 when V is the first columns of K, which an MLA kernel then loads once.
    pub values_in_keys: u32,
    /// With a list, the row blocks that a token has for each KV head. Otherwise zero.
    pub token_blocks: Divisor,
    /// Columns of S, in whole KV tiles, that the compressed pool takes ahead of the keys.
    pub compressed_columns: u32,
    /// 1 when the LSE, the maxima or the sums are wanted.
    pub has_statistics: u32,
    /// Heads in a box of Q's tensor map, or zero when TMA cannot read it. Tokens fill the rest of a tile.
    pub q_box_heads: u32,
    /// The [`CacheFormat`](crate::CacheFormat) of Q.
    pub q_format: u32,
    /// That of K and V.
    pub cache_format: u32,
    /// The factor of Skip-Softmax, or zero for none.
    pub skip_factor: f32,
    /// Two u32 counters, of tiles skipped and tiles seen.
    pub skip_counts: u64,
    /// The keys that each query reads.
    pub list: List,
    /// The compressed pool.
    pub compressed: Compressed,
    /// The factors on Q.
    pub q_scale: Scale,
    /// On K.
    pub k_scale: Scale,
    /// On V.
    pub v_scale: Scale,
    /// For Sage, an f32 to add to q.k for each row, with the strides of `lse`.
    pub score_offsets: u64,
    /// For Sage, the caller's pages, also when K and V are a dense copy of them.
    pub source_paging: Paging,
    /// 1 when V is transposed and the kernel is to turn it round.
    pub transposes_v: u32,
    /// The size of a sink: 4 for f32, and 2 for the type of the output.
    pub sink_bytes: u32,
    /// For a block-scaled cache.
    pub blocks: Blocks,
    /// What goes with each row of K in a format that has more than the row: its scales, or its last part.
    pub k_side: Tensor,
    /// Likewise for V.
    pub v_side: Tensor,
    /// And for Q.
    pub q_side: Tensor,
}

impl Params {
    /// The most row blocks in a sequence, over all its KV heads.
    pub const fn blocks_per_sequence(&self) -> u32 {
        self.kv_heads * self.row_blocks
    }
}
