//! A launch of an auxiliary kernel before or after attention.

use fmha_abi::{KernelSpec, ListTilesParams};
use fmha_driver::Launch;

pub(super) struct Helper {
    pub(super) kernel: &'static KernelSpec,
    pub(super) launch: Launch,
    pub(super) task: Task,
}

pub(super) enum Task {
    /// Before prefill: lists the tiles that the mask shows, behind the workspace's header.
    ListTiles(ListTilesParams),
    /// After stream-K: combines partial rows `dim` wide, so many `vectors` to a thread, with their splits in
    /// `2^ways_log2` parts.
    Combine { dim: u32, vectors: u32, ways_log2: u32 },
    /// After prefill: likewise.
    CombineQueue { dim: u32 },
}
