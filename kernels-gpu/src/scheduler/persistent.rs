//! The persistent scheduler: each CTA takes the next work tile from one queue whenever it runs low.
//!
//! A work tile is one row block against all the keys that it sees. The queue is *swizzled* for L2: it goes
//! through as many KV heads at a time as have their keys fit there together. Within those it runs from the
//! last rows to the first, which under a causal mask is longest first.

use core::marker::PhantomData;

use fmha_abi::{QUEUE_OFFSET, Scores};

use super::lengths::SeqLens;
use super::work_tile::{Split, WorkTile};
use crate::arch::math::opaque_address;
use crate::arch::{cta, global, warp};
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};

/// The workspace counters of work tiles taken, and of CTAs that have found no more.
const TAKEN: u64 = QUEUE_OFFSET;
const FINISHED: u64 = QUEUE_OFFSET + 4;

/// The work tiles of this CTA. The whole warp makes each call together.
pub struct Persistent<'a, K> {
    params: &'a Params,
    kernel: PhantomData<K>,
    /// Whether this CTA has yet to take the work tile with its own index.
    has_own_tile: bool,
    /// In a packed batch, a sequence that is not past the next work tile, and the number of its first.
    sequence: u32,
    sequence_start: u32,
}

/// Where a work tile lies.
#[derive(Clone, Copy)]
struct Coordinates {
    sequence: u32,
    kv_head: u32,
    row_block: u32,
}

impl<'a, K: Kernel> Persistent<'a, K> {
    /// Before the first work tile.
    pub fn new(params: &'a Params) -> Self {
        let has_own_tile = params.side_by_side == 0;
        Self { params, kernel: PhantomData, has_own_tile, sequence: 0, sequence_start: 0 }
    }

    /// Follows the last work tile, and leaves the counters zero if this CTA is the last to use them.
    pub fn finish(self) {
        let (workspace, last) = (opaque_address(self.params.workspace), cta::count() - 1);
        // SAFETY: both counters are in the workspace's header.
        unsafe {
            if warp::lane() == 0 && global::count_up_to(workspace + FINISHED, last) == last {
                global::store_u32(workspace + TAKEN, 0);
            }
        }
    }

    /// The number of this CTA's next work tile. Where all CTAs start together, the first needs no counter.
    fn take(&mut self) -> u32 {
        if core::mem::take(&mut self.has_own_tile) {
            return cta::index();
        }
        let mut taken = 0;
        if warp::lane() == 0 {
            // SAFETY: the counter is in the workspace's header.
            taken = unsafe { global::count(opaque_address(self.params.workspace) + TAKEN) };
        }
        warp::from_lane(taken, 0) + if self.params.side_by_side == 0 { cta::count() } else { 0 }
    }

    /// The head and row block of the work tile that has `later` others after it, among those of `heads`.
    /// Counting from the end makes the last run of heads a full one, which evens out the finish.
    fn unswizzle(&self, later: u32, heads: u32, row_blocks: u32) -> (u32, u32) {
        let run = self.params.swizzle.heads.min(heads);
        let first_head = later / (run * row_blocks).max(1) * run;
        let (within, width) = (later - first_head * row_blocks, run.min(heads - first_head).max(1));
        (first_head + within % width, within / width)
    }

    /// Where all sequences have the same queries, a run of heads may span them.
    fn find_in_even_batch(&self, number: u32) -> Option<Coordinates> {
        let params = self.params;
        let later = (params.batch * params.blocks_per_sequence() - 1).checked_sub(number)?;
        let (head, row_block) =
            self.unswizzle(later, params.batch * params.kv_heads, params.row_blocks);
        let by_head = params.swizzle.by_head != 0;
        let period = if by_head { params.batch } else { params.kv_heads }.max(1);
        let (slow, fast) = (head / period, head % period);
        let (sequence, kv_head) = if by_head { (fast, slow) } else { (slow, fast) };
        Some(Coordinates { sequence, kv_head, row_block })
    }

    /// Searches on through the sequences, 32 at a time.
    fn find_in_packed_batch(&mut self, number: u32) -> Option<Coordinates> {
        let params = self.params;
        while self.sequence < params.batch {
            let own = self.sequence + warp::lane();
            let row_blocks =
                SeqLens::load(params, own).row_blocks::<K>(params) * u32::from(own < params.batch);
            let end = self.sequence_start + warp::running_sum(row_blocks * params.kv_heads);
            let passed = warp::count(end <= number);
            if passed < warp::LANES {
                let later = warp::from_lane(end, passed) - 1 - number;
                let (kv_head, row_block) =
                    self.unswizzle(later, params.kv_heads, warp::from_lane(row_blocks, passed));
                return Some(Coordinates { sequence: self.sequence + passed, kv_head, row_block });
            }
            self.sequence += warp::LANES;
            self.sequence_start = warp::from_lane(end, warp::LANES - 1);
        }
        None
    }

    /// The first key that the mask shows to any of `rows`, and the end of those keys.
    fn mask_bounds(&self, rows: RowBlock) -> [u32; 2] {
        let (mut start, mut end) = (u32::MAX, 0);
        for first in (0..K::CONFIG.rows).step_by(warp::LANES as usize) {
            let row = rows.get(self.params, first + warp::lane());
            // SAFETY: the kernel before this one wrote an entry for each row of the mask.
            let entry =
                unsafe { global::load_f32x2(row.unpacked_address(&self.params.mask_bounds)) };
            (start, end) = (start.min(entry[0].to_bits()), end.max(entry[1].to_bits()));
        }
        [warp::min(start), warp::max(end)]
    }
}

impl<K: Kernel> Iterator for Persistent<'_, K> {
    type Item = WorkTile;

    fn next(&mut self) -> Option<WorkTile> {
        let (params, number) = (self.params, self.take());
        let found = match params.queries.offsets {
            0 => self.find_in_even_batch(number),
            _ => self.find_in_packed_batch(number),
        };
        let lens = SeqLens::load(params, found.map_or(0, |it| it.sequence));
        // Neither the counter nor the lengths, which are read twice, may lead past the last row.
        let exists = |it: &Coordinates| {
            (it.kv_head < params.kv_heads) & (it.row_block < lens.row_blocks::<K>(params))
        };
        let Coordinates { sequence, kv_head, row_block } = found.filter(exists)?;
        let by_token = pack_gqa::is_by_token::<K>(params);
        // SAFETY: just checked.
        let rows = unsafe {
            RowBlock::new(params, by_token, sequence, lens.queries, [kv_head, row_block])
        };
        let has_bounds = K::CONFIG.scores == Scores::Full && params.mask_bounds.address != 0;
        let keys = lens.keys::<K>(params).narrowed::<K>(params, rows, |seen| match has_bounds {
            true => seen.within(self.mask_bounds(rows)),
            false => seen,
        });
        // Rows that see nothing get one hidden tile, which spares every role a special case.
        Some(WorkTile { rows, keys, tiles: [0, keys.tiles.count.max(1)], split: Split::NONE })
    }
}
