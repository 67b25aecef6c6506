//! The workspace: a header of counters, the lists of the tiles that a mask shows, and the partial results of
//! split-KV with their split table.

/// The size of the header. It is zeroed once, and every run leaves it zero.
pub const WORKSPACE_HEADER_BYTES: usize = 16384;

/// Where the persistent scheduler has its `u64` counter, at the end of the header.
pub const QUEUE_OFFSET: u64 = WORKSPACE_HEADER_BYTES as u64 - 8;

/// How many `u32` counters that leaves for stream-K, which may be running too.
pub const WORKSPACE_COUNTERS: u32 = QUEUE_OFFSET as u32 / 4;

/// The size of a partial row: `dim` columns of O in f32, then the row max and row sum, padded to keep
/// rows aligned.
pub const fn partial_row_bytes(dim: u32) -> u32 {
    dim * 4 + 16
}

/// Whether stream-K keeps such rows in the workspace as the persistent scheduler does: divided by their sum, and in the
/// output's type. In f32, a row block of a wide head would take as long to write and read back as three tiles.
pub const fn is_kept_normalised(dim: u32) -> bool {
    dim > crate::SLAB_COLUMNS
}

/// The size of a partial row there, where a store that fills only part of a 32-byte sector is slow.
pub const fn workspace_row_bytes(dim: u32) -> u32 {
    partial_row_bytes(if is_kept_normalised(dim) { dim / 2 } else { dim }).next_multiple_of(32)
}

/// Under the persistent scheduler, a partial row has 16-bit values, for an even number of steps of 16 columns.
pub const fn queue_row_bytes(dim: u32) -> u32 {
    2 * dim.next_multiple_of(32)
}

/// A whole partial result there, with the stats of all its `rows` at the end.
pub const fn queue_partial_bytes(rows: u32, dim: u32) -> u32 {
    rows * (queue_row_bytes(dim) + 8)
}

/// The size of an entry of the split table, which tells the combine kernel how a row block was split.
pub const SPLIT_ENTRY_BYTES: u32 = 8;

/// The same under the persistent scheduler, whose table has an entry for each split.
pub const QUEUE_ENTRY_BYTES: u32 = 16;

/// The persistent scheduler cuts a step into at most so many work tiles for each CTA.
pub const MAX_WAVES: u32 = 8;

/// Threads in a CTA of the kernel that combines its splits.
pub const QUEUE_COMBINE_THREADS: u32 = 512;

/// CTAs of the kernel that combines stream-K's splits that fit on an SM.
pub const COMBINE_CTAS_PER_SM: u32 = 7;
