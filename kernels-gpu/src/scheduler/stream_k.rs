//! The stream-K scheduler: all KV tiles of all row blocks stand in one line, and the grid takes equal
//! *shares* of it. Where a share ends inside a row block, that is split, and its results are combined.
//!
//! ```text
//! row blocks   │    a    │          b          │ c │    d    │
//! shares       │   cohort 0   │   cohort 1   │   cohort 2    │
//! ```
//!
//! A *cohort* is up to eight clusters, often of one CTA each, that walk the same keys at the same time for
//! different heads, so that together they read whole pages. One such walk over a sequence is a *round*. The
//! CTAs of a cluster divide each work tile's keys among them.

use core::marker::PhantomData;
use core::ops::Range;

use fmha_abi::DECODE_TOKENS;

use super::grid::GridPlace;
use super::lengths::SeqLens;
use super::work_tile::{Split, WorkTile};
use crate::arch::math::div_rem;
use crate::arch::warp;
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};
use crate::kv::paging::SequenceKeys;
use crate::kv::tile_list::TileList;

/// The work tiles of this CTA, in order. Each lane keeps the lengths of `HELD` sequences.
pub struct StreamK<'a, K, const HELD: usize> {
    params: &'a Params,
    kernel: PhantomData<K>,
    /// Every 32nd sequence from this lane's on. A batch that fits here is read only once.
    held: [SeqLens; HELD],
    /// The length of a share.
    share: u32,
    /// What is left of this cohort's.
    left: Range<u32>,
    /// The sequence that it starts in, and where that begins in the line.
    sequence: u32,
    sequence_start: u32,
}

impl<'a, K: Kernel, const HELD: usize> StreamK<'a, K, HELD> {
    const MARGIN: u32 = K::CONFIG.margin_in_tiles();

    /// Finds this CTA's share. The whole warp makes each call together.
    pub fn new(params: &'a Params) -> Self {
        let held = SeqLens::load_many(params, warp::lane(), warp::LANES);
        let mut scheduler = Self {
            params,
            kernel: PhantomData,
            held,
            share: 0,
            left: 0..0,
            sequence: 0,
            sequence_start: 0,
        };
        if params.batch == 1 {
            // Its latency matters most, and every lane holds its lengths.
            scheduler.take_share(scheduler.length(held[0]))
        } else if Self::holds_all(params) {
            scheduler.find_in_held()
        } else {
            scheduler.search()
        }
        scheduler
    }

    /// Reads the lengths that it holds again, if they `may_have_changed`. Gives this lane's bits that differ.
    pub fn read_changes(&self, may_have_changed: bool) -> u32 {
        let now = SeqLens::load_many::<HELD>(self.params, warp::lane(), warp::LANES);
        let changes = (0..HELD).fold(0, |bits, nth| bits | now[nth].difference(self.held[nth]));
        if may_have_changed { changes } else { 0 }
    }

    /// Whether it holds those of the whole batch.
    pub fn holds_all(params: &Params) -> bool {
        params.batch <= HELD as u32 * warp::LANES
    }

    /// Takes this cohort's share of a line of `total` tiles.
    fn take_share(&mut self, total: u32) {
        let grid = &self.params.stream_k;
        self.share = (grid.cohorts.div_rem(total - 1).0 + 1).max(1 << grid.cluster_log2);
        let start = GridPlace::new::<K>(self.params).cohort * self.share;
        self.left = start..(start + self.share).min(total);
    }

    fn find_in_held(&mut self) {
        let (mut ends, mut total) = ([u32::MAX; HELD], 0);
        for nth in 0..HELD {
            let first = nth as u32 * warp::LANES;
            if nth == 0 || first < self.params.batch {
                let exists = first + warp::lane() < self.params.batch;
                ends[nth] =
                    total + warp::running_sum(self.length(self.held[nth]) * u32::from(exists));
                total = warp::from_lane(ends[nth], warp::LANES - 1);
            }
        }
        self.take_share(total);
        let mut last_passed = 0;
        for end in ends {
            self.sequence += warp::count(end <= self.left.start);
            last_passed = if end <= self.left.start { end } else { last_passed };
        }
        self.sequence_start = warp::max(last_passed);
    }

    /// A 32-way search: each lane measures a stretch of sequences, and one stretch is searched on.
    fn search(&mut self) {
        let mut candidates = self.params.batch;
        loop {
            let stretch = candidates.div_ceil(warp::LANES);
            let length = self
                .measure(warp::lane() * stretch..((warp::lane() + 1) * stretch).min(candidates));
            let end = self.sequence_start + warp::running_sum(length);
            if candidates == self.params.batch {
                self.take_share(warp::from_lane(end, warp::LANES - 1));
            }
            let passed = warp::count(end <= self.left.start);
            self.sequence_start = warp::from_lane(end - length, passed % warp::LANES);
            self.sequence += passed * stretch;
            if stretch == 1 || passed * stretch >= candidates {
                return;
            }
            candidates = stretch.min(candidates - passed * stretch);
        }
    }

    /// The length in the line of `sequences`, counted from the first candidate.
    fn measure(&self, mut sequences: Range<u32>) -> u32 {
        const IN_FLIGHT: usize = 4;
        let mut length = 0;
        while !sequences.is_empty() {
            for lens in
                SeqLens::load_many::<IN_FLIGHT>(self.params, self.sequence + sequences.start, 1)
            {
                length += if sequences.next().is_some() { self.length(lens) } else { 0 };
            }
        }
        length
    }

    /// The length in the line of one sequence.
    fn length(&self, lens: SeqLens) -> u32 {
        self.round_length(lens.keys::<K>(self.params)) * self.rounds(lens)
    }

    /// The most tiles that any row block sees, and its margins. An empty one takes room too, since someone must write zeros.
    fn round_length(&self, keys: SequenceKeys) -> u32 {
        keys.tiles.count_with_at_most(self.params.window_tiles).max(1) + 2 * Self::MARGIN
    }

    /// The rounds in which a cohort covers all the heads and rows of a sequence.
    fn rounds(&self, lens: SeqLens) -> u32 {
        let blocks = lens.row_blocks::<K>(self.params) * self.params.kv_heads;
        self.params.stream_k.cohort_size.div_rem(blocks).0
    }

    /// The lengths of the sequence that is next.
    fn next_lens(&self) -> SeqLens {
        if !Self::holds_all(self.params) {
            return SeqLens::load(self.params, self.sequence);
        }
        let mut own = self.held[0];
        for nth in 1..HELD {
            own = own.or_if(self.sequence / warp::LANES == nth as u32, self.held[nth]);
        }
        own.of_lane(self.params, self.sequence % warp::LANES)
    }

    /// Splits a `round` of the line where shares end. Returns the split that starts at its `tile`.
    fn split_by_share(
        &self,
        round: Range<u32>,
        tile: u32,
        place: GridPlace,
    ) -> (Range<u32>, Split) {
        let (grid, share) = (&self.params.stream_k, self.share.max(1));
        let first = round.start / share;
        let last = ((round.end - 1) / share).min(grid.cohorts.get() - 1);
        let counter = first * grid.cohort_size.get() + place.member;
        let split = Split { index: place.cohort - first, count: last - first + 1, counter };
        (tile..round.end.min(self.left.end) - round.start, split)
    }

    /// Splits it by its own length alone, so that the bits do not depend on the rest of the batch. Returns
    /// the split around its `tile`, for row block number `block` of the sequence.
    fn split_by_length(
        &self,
        round: Range<u32>,
        tile: u32,
        place: GridPlace,
        block: u32,
    ) -> (Range<u32>, Split) {
        let (grid, length) = (&self.params.stream_k, round.end - round.start);
        let period = length.div_ceil(grid.max_splits.max(1)).max(grid.min_split_tiles).max(1);
        let (index, count) = (tile / period, length.div_ceil(period));
        let counter = if grid.has_partials_for_all != 0 {
            self.sequence * self.params.blocks_per_sequence() + block
        } else {
            // A CTA reuses one set of partials for the row blocks that it finishes alone, and has another
            // for the one that it leaves unfinished.
            let first = round.start / self.share.max(1);
            let is_unfinished = round.start + (count - 1) * period >= (first + 1) * self.share;
            2 * (first * grid.cohort_size.get() + place.member) + u32::from(is_unfinished)
        };
        (index * period..((index + 1) * period).min(length), Split { index, count, counter })
    }
}

impl<K: Kernel, const HELD: usize> Iterator for StreamK<'_, K, HELD> {
    type Item = WorkTile;

    fn next(&mut self) -> Option<WorkTile> {
        let (params, place) = (self.params, GridPlace::new::<K>(self.params));
        // Lengths that change meanwhile, as they may while speculating, must lead past neither the batch
        // nor the last head.
        while !self.left.is_empty() && self.sequence < params.batch {
            let lens = self.next_lens();
            let rounds = self.rounds(lens);
            if rounds == 0 {
                self.sequence += 1;
                continue;
            }
            let keys = lens.keys::<K>(params);
            let length = self.round_length(keys);
            let (rounds_done, tile) = div_rem(self.left.start - self.sequence_start, length);
            if rounds_done >= rounds {
                break;
            }
            let block = rounds_done * params.stream_k.cohort_size.get() + place.member;
            let (kv_head, index) = div_rem(block, lens.row_blocks::<K>(params));
            let by_token = pack_gqa::is_by_token::<K>(params);
            // SAFETY: the sequence is in the batch, and the round is one of its own.
            let rows = unsafe {
                RowBlock::new(params, by_token, self.sequence, lens.queries, [kv_head, index])
            };
            let (start, margin) = (self.left.start - tile, Self::MARGIN);
            let (round, tile) =
                (start + margin..start + length - margin, tile.saturating_sub(margin));
            if margin > 0 && round.start >= self.left.end {
                break;
            }
            let (tiles, split) = match params.stream_k.max_splits {
                0 => self.split_by_share(round.clone(), tile, place),
                _ => self.split_by_length(round.clone(), tile, place, block),
            };

            self.left.start = round.start + tiles.end;
            self.left.start += if self.left.start == round.end { margin } else { 0 };
            if self.left.start == self.sequence_start + length * rounds {
                (self.sequence, self.sequence_start) = (self.sequence + 1, self.left.start);
            }
            // A split belongs to the cohort in whose share it begins.
            if tiles.start == tile && (margin == 0 || tile < tiles.end) {
                // A few tokens see much the same keys, and their bits must not depend on the row blocks.
                let is_long = lens.queries.count > DECODE_TOKENS;
                let keys = if is_long { keys.narrowed::<K>(params, rows) } else { keys };
                let end = tiles.end.min(keys.tiles.count);
                return Some(WorkTile {
                    rows,
                    keys,
                    tiles: match const { K::CONFIG.ctas() } {
                        1 => place.part_of(tiles.start.min(end)..end),
                        _ => [tiles.start.min(end), end],
                    },
                    split,
                    list: TileList::NONE,
                });
            }
        }
        None
    }
}
