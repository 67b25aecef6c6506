//! The persistent scheduler: each CTA takes the next work tile from one queue whenever it runs low.
//!
//! A work tile is one row block against all the keys that it sees, or against one split of them. The queue is
//! *swizzled* for L2: it goes through as many KV heads at a time as have their keys fit there together. Within
//! those it runs from the last rows to the first, which under a causal mask is longest first. Each split of a
//! head's keys counts as a head of its own there.

use fmha_abi::QUEUE_OFFSET;

use super::lengths::SeqLens;
use super::split_plan::SplitPlan;
use super::split_table;
use super::work_tile::{Split, WorkTile};
use crate::arch::math::{self, opaque_address};
use crate::arch::shared::WarpVariable;
use crate::arch::{cta, global, warp};
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};
use crate::kv::tile_list::TileList;

/// The queue's counter has the work tiles taken in its low half, and the CTAs that have found no more in its high.
/// Being one word, it needs no fence.
const TAKEN: u64 = 1;
const FINISHED: u64 = 1 << 32;

/// The work tiles of this CTA. The whole warp makes each call together. Its state lies in shared memory,
/// since it has few registers.
pub struct Persistent<'a, K> {
    params: &'a Params,
    plan: SplitPlan<K>,
    /// Whether this CTA has yet to take the work tile with its own index.
    has_own_tile: bool,
    /// The work tiles that it has taken, if it is one of a pair.
    waves: u32,
    /// Where sequences differ, one that is not past the next work tile.
    sequence: WarpVariable,
    /// The work tiles of the sequences before it, and their partial results.
    tiles_before: WarpVariable,
    partials_before: WarpVariable,
}

/// Where a work tile lies.
#[derive(Clone, Copy)]
struct Coordinates {
    sequence: u32,
    kv_head: u32,
    row_block: u32,
    split: Split,
}

impl<'a, K: Kernel> Persistent<'a, K> {
    /// Whether finding the first work tile touches global memory. If not, it need not wait for the
    /// previous kernel.
    pub fn starts_from_memory(params: &Params) -> bool {
        params.is_packed()
            | (params.keys.counts != 0)
            | SplitPlan::<K>::is_on(params)
            | TileList::is_on::<K>(params)
    }

    /// With its state in these variables.
    pub fn new(
        params: &'a Params,
        [plan, sequence, tiles_before, partials_before]: [WarpVariable; 4],
    ) -> Self {
        let (has_own_tile, plan) = (params.side_by_side == 0, SplitPlan::new(plan));
        Self { params, plan, has_own_tile, waves: 0, sequence, tiles_before, partials_before }
    }

    /// Comes before the first work tile, once the previous kernel has ended or if that does not matter.
    pub fn start(&self) {
        self.plan.choose(self.params);
        for variable in [self.sequence, self.tiles_before, self.partials_before] {
            variable.set(0);
        }
    }

    /// Follows the last work tile, and leaves the counter zero if this CTA is the last to use it.
    pub fn finish(self) {
        if SplitPlan::<K>::is_on(self.params) {
            // SAFETY: just checked. The search has passed every sequence.
            unsafe { split_table::write_count(self.params, self.partials_before.get()) };
        }
        let counter = opaque_address(self.params.header) + QUEUE_OFFSET;
        // SAFETY: the counter is in the workspace's header.
        unsafe {
            if warp::lane() == 0
                && global::fetch_add(counter, FINISHED) / FINISHED >= u64::from(cta::count() - 1)
            {
                global::store_u32x2_if(true, counter, [0; 2]);
            }
        }
    }

    /// The number of this CTA's next work tile. Where all CTAs start together, the first needs no counter.
    fn take(&mut self) -> u32 {
        // Both CTAs of a pair must get the same, so pairs take theirs in a fixed order.
        if K::CONFIG.is_pair {
            self.waves += 1;
            return ((self.waves - 1) * cta::count() + cta::index()) / K::CONFIG.ctas();
        }
        if core::mem::take(&mut self.has_own_tile) {
            return cta::index();
        }
        let mut taken = 0;
        if warp::lane() == 0 {
            // SAFETY: the counter is in the workspace's header.
            taken = unsafe {
                global::fetch_add(opaque_address(self.params.header) + QUEUE_OFFSET, TAKEN)
            } as u32;
        }
        warp::from_lane(taken, 0) + if self.params.side_by_side == 0 { cta::count() } else { 0 }
    }

    /// The head and row block of the work tile that has `later` others after it, among those of `heads`.
    /// Counting from the end makes the last run of heads a full one, which evens out the finish.
    fn unswizzle(&self, later: u32, heads: u32, row_blocks: u32) -> (u32, u32) {
        let run = self.params.queue.swizzled_heads.min(heads);
        let (runs, within) = math::div_rem(later, run * row_blocks);
        let (row_block, head) = math::div_rem(within, run.min(heads - runs * run));
        (runs * run + head, row_block)
    }

    /// Where all sequences have the same queries, a run of heads may span them.
    fn find_in_even_batch(&self, number: u32) -> Option<Coordinates> {
        let params = self.params;
        let later = (params.batch * params.blocks_per_sequence() - 1).checked_sub(number)?;
        let (head, row_block) =
            self.unswizzle(later, params.batch * params.kv_heads, params.row_blocks);
        let by_head = params.queue.by_head != 0;
        let period = if by_head { params.batch } else { params.kv_heads };
        let (slow, fast) = math::div_rem(head, period);
        let (sequence, kv_head) = if by_head { (fast, slow) } else { (slow, fast) };
        Some(Coordinates { sequence, kv_head, row_block, split: Split::NONE })
    }

    /// Searches on through the sequences, 32 at a time.
    fn search(&self, number: u32) -> Option<Coordinates> {
        let params = self.params;
        while self.sequence.get() < params.batch {
            let own = self.sequence.get() + warp::lane();
            let lens = SeqLens::load_settled(params, own);
            let row_blocks = lens.row_blocks::<K>(params) * u32::from(own < params.batch);
            let splits = self.plan.splits(params, lens);
            let work_tiles = row_blocks * params.kv_heads * splits;
            let end = self.tiles_before.get() + warp::running_sum(work_tiles);
            let passed = warp::count(end <= number);
            let passed_tiles = if end <= number { work_tiles } else { 0 };
            self.sequence.add(passed);
            self.tiles_before.add(warp::sum(passed_tiles));
            if K::CONFIG.splits_in_queue {
                self.partials_before.add(warp::sum(if splits > 1 { passed_tiles } else { 0 }));
            }
            if passed < warp::LANES {
                let [end, row_blocks] = [end, row_blocks].map(|own| warp::from_lane(own, passed));
                let count =
                    if K::CONFIG.splits_in_queue { warp::from_lane(splits, passed) } else { 1 };
                let (head, row_block) =
                    self.unswizzle(end - 1 - number, params.kv_heads * count, row_blocks);
                // Heads that lie side by side in a page go through the same keys together.
                let (index, kv_head) = math::div_rem(head, params.kv_heads);
                let counter =
                    self.partials_before.get() + (kv_head * row_blocks + row_block) * count;
                let split = Split { index: index.min(count - 1), count, counter };
                return Some(Coordinates {
                    sequence: self.sequence.get(),
                    kv_head,
                    row_block,
                    split,
                });
            }
        }
        None
    }

    /// Sends the next work tile, or word that there are none. Tells which.
    pub fn send_next(&mut self, send: impl FnOnce(Option<WorkTile>)) -> bool {
        let (params, number) = (self.params, self.take());
        let found = match params.queries.offsets == 0 && !SplitPlan::<K>::is_on(params) {
            true => self.find_in_even_batch(number),
            false => self.search(number),
        };
        let lens = SeqLens::load_settled(params, found.map_or(0, |it| it.sequence));
        // Neither the counter nor the lengths, which are read twice, may lead past the last row or the
        // last partial result.
        let exists = |it: &Coordinates| {
            let room = params.queue.partials.saturating_sub(it.split.counter);
            (it.kv_head < params.kv_heads)
                & (it.row_block < lens.row_blocks::<K>(params))
                & (it.split.count <= room.max(1))
        };
        let Some(Coordinates { sequence, kv_head, row_block, split }) = found.filter(exists) else {
            send(None);
            return false;
        };
        if K::CONFIG.splits_in_queue {
            // SAFETY: just checked.
            unsafe { split_table::write(params, [sequence, kv_head, row_block], split) };
        }
        let by_token = pack_gqa::is_by_token::<K>(params);
        // SAFETY: just checked.
        let rows = unsafe {
            RowBlock::new(params, by_token, sequence, lens.queries, [kv_head, row_block])
        };
        let (mut keys, list) =
            (lens.keys::<K>(params).narrowed::<K>(params, rows), TileList::of(params, rows));
        if TileList::is_on::<K>(params) {
            keys.tiles = keys.tiles.listed(|tile| list.rank(params, tile));
        }
        let count = keys.tiles.count;
        let [start, end] = match K::CONFIG.splits_in_queue && split.count > 1 {
            true => [split.index, split.index + 1]
                .map(|index| math::div_rem(count * index, split.count).0),
            false => [0, count],
        };
        // Where there is nothing to see, one hidden tile spares every role a special case.
        let tiles = if start < end { [start, end] } else { [count, count + 1] };
        let split = split.for_consumers();
        send(Some(WorkTile { rows, keys, tiles, split, list }));
        true
    }
}
