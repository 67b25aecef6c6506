//! The size of the workspace.

use fmha_abi::{SPLIT_ENTRY_BYTES, Tiling, WORKSPACE_HEADER_BYTES, slot_row_bytes};

use super::grid::{Grid, Work};

/// The workspace: the header, the slots, and the split table if a join kernel follows.
#[derive(Clone, Copy, Debug)]
pub(super) struct WorkspaceLayout {
    pub(super) split_table: Option<usize>,
    pub(super) bytes: usize,
}

impl WorkspaceLayout {
    pub(super) fn lay_out(tiling: Tiling, work: Work, grid: &Grid) -> Self {
        let slot_bytes = (work.blocks.rows * slot_row_bytes(tiling.value_dim)) as usize;
        let slots_end = WORKSPACE_HEADER_BYTES + grid.slots(work) * slot_bytes;
        let entries = if grid.joined_later { work.blocks.in_batch as usize } else { 0 };
        Self {
            split_table: grid.joined_later.then_some(slots_end),
            bytes: slots_end + entries * SPLIT_ENTRY_BYTES as usize,
        }
    }
}
