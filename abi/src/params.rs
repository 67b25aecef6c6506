//! Kernel parameters. An address of zero stands for a tensor that was not given.

use bytemuck::{Pod, Zeroable};

use crate::Divisor;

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
    #[inline(always)]
    pub const fn at(&self, outer: u32, row: u32, head: u32) -> u64 {
        self.address + outer as u64 * self.outer + row as u64 * self.row + head as u64 * self.head
    }
}

/// One f32 for each query head.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct PerHead {
    /// The first element.
    pub address: u64,
    /// Bytes from one sequence to the next; zero when all share one set.
    pub stride: u64,
}

/// K or V.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Cache {
    /// Where it lies.
    pub tensor: Tensor,
    /// Columns in use, a multiple of 8.
    pub dim: u32,
    /// Keys in a box of its tensor map, or zero when TMA cannot read it.
    pub box_keys: u32,
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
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

/// How the blocks divide the work. The kernels' `schedule` module explains the terms.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Sharing {
    /// A cluster has 2 to this power blocks.
    pub cluster_log2: u32,
    /// Clusters in a team.
    pub team_size: Divisor,
    /// Teams in the grid.
    pub teams: Divisor,
    /// Passes that a team makes over a sequence to cover all its heads and rows.
    pub passes: u32,
    /// The fewest tiles that a team is given.
    pub min_share: u32,
    /// The most pieces that a pass is cut into by its own length; zero to cut where shares end.
    pub max_pieces: u32,
    /// The fewest tiles in such a piece.
    pub min_piece: u32,
    /// 1 when the workspace has slots for every pass of the batch, 0 when blocks reuse theirs.
    pub slots_per_pass: u32,
}

impl Sharing {
    /// Blocks of rows in a sequence, over all its KV heads.
    #[inline(always)]
    pub const fn units(&self) -> u32 {
        self.passes * self.team_size.get()
    }
}

/// Everything that a decode kernel is told, beside the tensor maps of K and V.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct DecodeParams {
    /// The queries, with as many columns as `k`.
    pub q: Tensor,
    /// The keys.
    pub k: Cache,
    /// The values.
    pub v: Cache,
    /// The output, with as many columns as `v`.
    pub out: Tensor,
    /// The log-sum-exp, one f32 to a row.
    pub lse: Tensor,
    /// Sink logits.
    pub sinks: PerHead,
    /// ALiBi slopes.
    pub slopes: PerHead,
    /// One i32 key count for each sequence. Without it every sequence has `max_keys`.
    pub lengths: u64,
    /// Rows of i32 page ids. Without it each sequence is one page.
    pub page_table: u64,
    /// Bytes from one row of the page table to the next.
    pub page_table_stride: u64,
    /// The workspace.
    pub workspace: u64,
    /// Where in the workspace to describe each pass to a join kernel, if one follows.
    pub split_table: u64,
    /// Keys in a page.
    pub page_size: Divisor,
    /// Pages in the pool.
    pub pages: u32,
    /// Sequences.
    pub batch: u32,
    /// Query tokens in each sequence.
    pub q_len: u32,
    /// The bound on key counts.
    pub max_keys: u32,
    /// Query heads for each KV head.
    pub group: Divisor,
    /// Rows in a block, and in a workspace slot.
    pub block_rows: u32,
    /// Blocks of rows for each KV head.
    pub row_blocks: Divisor,
    /// Which keys a query sees.
    pub rules: Rules,
    /// How the blocks divide the work.
    pub sharing: Sharing,
    /// The factor on q.k.
    pub scale: f32,
    /// The soft cap, or zero for none.
    pub softcap: f32,
    /// Slots in the ring.
    pub stages: u32,
    /// Where in shared memory the warps of a block leave their parts of each row.
    pub warp_inbox: u32,
    /// Where in shared memory the blocks of a cluster do.
    pub cluster_inbox: u32,
    /// Tiles that each block has L2 fetch before the previous kernel has ended.
    pub prefetched_tiles: u32,
    /// Keeps the size a multiple of 8.
    pub padding: u32,
}
