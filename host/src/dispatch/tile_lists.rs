//! The launch that lists, for each row block of prefill, the KV tiles that a mask does not hide.

use bytemuck::Zeroable;
use fmha_abi::{Config, Divisor, Job, ListTilesParams, TileLists};
use fmha_driver::{Launch, Pdl};

use super::helper::{Helper, Task};
use super::params::RowBlocks;
use super::{Target, layout};
use crate::problem::Checked;
use crate::{Splits, kernels};

/// Past this, neighbouring row blocks share a list.
const MAX_BYTES: usize = 16 << 20;

/// The launch, and what it writes behind the workspace's header.
pub(super) struct Listing {
    pub(super) helper: Option<Helper>,
    pub(super) lists: TileLists,
    pub(super) bytes: usize,
}

impl Listing {
    pub(super) fn new(
        target: Target<'_>,
        problem: &Checked,
        config: Config,
        blocks: RowBlocks,
    ) -> Self {
        // The tiles of a top-k list are not in the order of the keys.
        let applies = problem.scores.mask.is_some() && !problem.is_empty() && !problem.has_lists();
        // Nor are tiles listed that straddle the mask's words.
        let applies = applies && (config.keys.is_multiple_of(32) || config.keys == 16);
        // A list also has the tiles of queries that only the plan's bound allows. Hidden tiles change no bits,
        // except in these modes.
        let may_change_bits = config.has_8_bit_mma || problem.skip_factor().is_some();
        let applies = applies && !(may_change_bits && problem.splits == Splits::BatchInvariant);
        let listing = applies.then(|| Self::for_mask(target, problem, config, blocks)).flatten();
        listing.unwrap_or(Self { helper: None, lists: TileLists::zeroed(), bytes: 0 })
    }

    fn for_mask(
        target: Target<'_>,
        problem: &Checked,
        config: Config,
        blocks: RowBlocks,
    ) -> Option<Self> {
        let (mask, shape) = (layout::mask(problem), &problem.shape);
        // An axis that the mask broadcasts has one list for all.
        let own = |stride: u64, extent: usize| if stride == 0 { 1 } else { extent as u32 };
        let (batch, kv_heads) = (own(mask.outer, shape.batch), own(mask.head, shape.kv_heads));
        let tiles = problem.max_len.div_ceil(config.keys as usize) as u32;
        let per_head = |log2: u32| blocks.per_head.div_ceil(1 << log2);
        let bytes = |log2| {
            batch as usize * kv_heads as usize * per_head(log2) as usize * (tiles as usize + 1) * 4
        };
        let all = blocks.per_head.next_power_of_two().ilog2();
        let blocks_log2 =
            (if mask.row == 0 { all } else { 0 }..=all).find(|&log2| bytes(log2) <= MAX_BYTES)?;
        let per_head = per_head(blocks_log2);
        let task = Task::ListTiles(ListTilesParams {
            mask,
            kv_heads: Divisor::new(kv_heads),
            heads: Divisor::new(own(mask.head, shape.group_size())),
            blocks: Divisor::new(per_head),
            group: Divisor::new(shape.group_size() as u32),
            rows: blocks.rows << blocks_log2,
            queries: own(mask.row, problem.q_len),
            words: problem.max_len.div_ceil(32) as u32,
            tile_keys: config.keys,
            tiles,
            ..Zeroable::zeroed()
        });
        let kernel = kernels::find(target.chip, Job::ListTiles).filter(|_| tiles > 1)?;
        let launch = Launch {
            blocks: batch * kv_heads * per_head,
            cluster: 1,
            threads: kernel.threads,
            shared_bytes: kernel.shared_bytes,
            pdl: Pdl::Off,
        };
        let lists = TileLists {
            address: 0,
            tiles,
            per_sequence: if batch == 1 { 0 } else { kv_heads * per_head },
            per_head: if kv_heads == 1 { 0 } else { per_head },
            blocks_log2,
        };
        Some(Self {
            helper: Some(Helper { kernel, launch, task }),
            lists,
            bytes: bytes(blocks_log2),
        })
    }
}

/// Keeps that launch within the mask of a smaller `step`.
pub(super) fn in_step(task: &mut ListTilesParams, launch: Launch, step: &Checked) -> Launch {
    task.words = step.max_len.div_ceil(32) as u32;
    let lists = step.shape.batch as u32 * task.kv_heads.get() * task.blocks.get();
    Launch { blocks: launch.blocks.min(lists), ..launch }
}
