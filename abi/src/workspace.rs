//! The workspace: a header of counters, then slots for the partial results of split sequences.

/// The size of the header. It is zeroed once, and every run leaves it zero.
pub const WORKSPACE_HEADER_BYTES: usize = 16384;

/// How many `u32` counters the header holds.
pub const WORKSPACE_COUNTERS: u32 = WORKSPACE_HEADER_BYTES as u32 / 4;

/// The size of one row of a partial result: `dim` sums in f32, then the row's maximum and total
/// weight, padded to keep rows aligned.
pub const fn partial_row_bytes(dim: u32) -> u32 {
    dim * 4 + 16
}

/// The size of an entry of the split table, which tells the join kernel how a pass was cut.
pub const SPLIT_ENTRY_BYTES: u32 = 8;
