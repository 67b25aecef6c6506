//! Prefill's schedule: each block takes the next item from one queue whenever it runs low.
//!
//! An *item* is one block of rows against all the keys that it sees. The items of one sequence and
//! KV head form a *lane*. A *section* is as many lanes as have their keys fit in L2 together, and
//! the queue goes through it from the last rows to the first: under a causal mask, longest first.

use core::marker::PhantomData;

use fmha_abi::{Params, QUEUE_OFFSET, Scores};

use super::extent::Extent;
use super::piece::{Piece, Sequence, Split};
use crate::attention::rows::Rows;
use crate::attention::sparse;
use crate::ptx::math::opaque_address;
use crate::ptx::{block, global, warp};
use crate::variant::Variant;

/// The workspace counters of items taken, and of blocks that have found no more.
const TAKEN: u64 = QUEUE_OFFSET;
const FINISHED: u64 = QUEUE_OFFSET + 4;

/// The pieces of this block. The whole warp makes each call together.
pub struct Queue<'a, V> {
    p: &'a Params,
    variant: PhantomData<V>,
    /// Whether this block has yet to take the item with its own index.
    has_own_item: bool,
    /// In a packed batch, a sequence that is not past the next item, and its first item.
    sequence: u32,
    first_item: u32,
}

/// Where an item lies.
#[derive(Clone, Copy)]
struct Item {
    sequence: u32,
    kv_head: u32,
    row_block: u32,
}

impl<'a, V: Variant> Queue<'a, V> {
    /// Before the first piece.
    #[inline(always)]
    pub fn new(p: &'a Params) -> Self {
        Self {
            p,
            variant: PhantomData,
            has_own_item: p.side_by_side == 0,
            sequence: 0,
            first_item: 0,
        }
    }

    /// The number of this block's next item. Where all blocks start together, the first needs no counter.
    #[inline(always)]
    fn take(&mut self) -> u32 {
        if core::mem::take(&mut self.has_own_item) {
            return block::index();
        }
        let mut taken = 0;
        if warp::lane() == 0 {
            // SAFETY: the counter is in the workspace's header.
            taken = unsafe { global::count(opaque_address(self.p.workspace) + TAKEN) };
        }
        warp::from_lane(taken, 0) + if self.p.side_by_side == 0 { block::count() } else { 0 }
    }

    /// Follows the last piece, and leaves the counters zero if this block is the last to use them.
    #[inline(always)]
    pub fn leave(self) {
        let (workspace, last) = (opaque_address(self.p.workspace), block::count() - 1);
        // SAFETY: both counters are in the workspace's header.
        unsafe {
            if warp::lane() == 0 && global::count_up_to(workspace + FINISHED, last) == last {
                global::store_u32(workspace + TAKEN, 0);
            }
        }
    }

    /// The lane and block of rows of the item that has `later` others after it among `lanes` lanes.
    /// Counting from the end makes the last section a full one, which evens out the finish.
    #[inline(always)]
    fn place(&self, later: u32, lanes: u32, row_blocks: u32) -> (u32, u32) {
        let section = self.p.order.section.min(lanes);
        let first_lane = later / (section * row_blocks).max(1) * section;
        let (within, width) =
            (later - first_lane * row_blocks, section.min(lanes - first_lane).max(1));
        (first_lane + within % width, within / width)
    }

    /// The first key that the mask shows to any of `rows`, and the end of those keys.
    #[inline(always)]
    fn mask_bounds(&self, rows: Rows) -> [u32; 2] {
        let (mut start, mut end) = (u32::MAX, 0);
        for first in (0..V::TILING.rows).step_by(warp::LANES as usize) {
            let entry = rows.get(self.p, first + warp::lane()).table_address(&self.p.mask_bounds);
            // SAFETY: the kernel before this one wrote an entry for each row of the mask.
            let [own_start, own_end] = unsafe { global::load_f32x2(entry) }.map(f32::to_bits);
            (start, end) = (start.min(own_start), end.max(own_end));
        }
        [warp::min(start), warp::max(end)]
    }

    /// Where all sequences have the same queries, sections may span them.
    #[inline(always)]
    fn find_in_even_batch(&self, number: u32) -> Option<Item> {
        let p = self.p;
        let later = (p.batch * p.units() - 1).checked_sub(number)?;
        let (lane, row_block) = self.place(later, p.batch * p.kv_heads, p.row_blocks);
        let by_head = p.order.by_head != 0;
        let period = if by_head { p.batch } else { p.kv_heads }.max(1);
        let (slow, fast) = (lane / period, lane % period);
        let (sequence, kv_head) = if by_head { (fast, slow) } else { (slow, fast) };
        Some(Item { sequence, kv_head, row_block })
    }

    /// Searches on through the sequences, 32 at a time.
    #[inline(always)]
    fn find_in_packed_batch(&mut self, number: u32) -> Option<Item> {
        let p = self.p;
        while self.sequence < p.batch {
            let own = self.sequence + warp::lane();
            let row_blocks =
                Extent::load(p, own).row_blocks(p, V::TILING) * u32::from(own < p.batch);
            let end = self.first_item + warp::running_sum(row_blocks * p.kv_heads);
            let passed = warp::count(end <= number);
            if passed < warp::LANES {
                let later = warp::from_lane(end, passed) - 1 - number;
                let (kv_head, row_block) =
                    self.place(later, p.kv_heads, warp::from_lane(row_blocks, passed));
                return Some(Item { sequence: self.sequence + passed, kv_head, row_block });
            }
            self.sequence += warp::LANES;
            self.first_item = warp::from_lane(end, warp::LANES - 1);
        }
        None
    }
}

impl<V: Variant> Iterator for Queue<'_, V> {
    type Item = Piece;

    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        let (p, number) = (self.p, self.take());
        let found = match p.queries.offsets {
            0 => self.find_in_even_batch(number),
            _ => self.find_in_packed_batch(number),
        };
        let extent = Extent::load(p, found.map_or(0, |item| item.sequence));
        // Neither the counter nor the lengths, which are read twice, may lead past the last row.
        let exists = |item: &Item| {
            (item.kv_head < p.kv_heads) & (item.row_block < extent.row_blocks(p, V::TILING))
        };
        let Item { sequence, kv_head, row_block } = found.filter(exists)?;
        let by_token = sparse::is_by_token(p, V::TILING);
        let rows = Rows::new(p, by_token, sequence, extent.queries, [kv_head, row_block]);
        let sequence = Sequence::new(p, extent, V::TILING).narrowed(
            p,
            V::TILING,
            rows,
            #[inline(always)]
            |seen| match V::SCORES == Scores::Full && p.mask_bounds.address != 0 {
                true => seen.within(self.mask_bounds(rows)),
                false => seen,
            },
        );
        // Rows that see nothing get one hidden tile, which spares every role a special case.
        let tiles = [0, sequence.tiles.count.max(1)];
        Some(Piece { rows, sequence, tiles, split: Split::default() })
    }
}
