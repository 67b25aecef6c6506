//! Decode's schedule: equal shares of all the tiles.
//!
//! Clusters, often of one block, form *teams*. The members of a team walk the same keys at the same
//! time for different heads, so that together they read whole pages. One walk over a sequence is a
//! *pass*. All tiles of all passes stand in one line, and each team takes an equal *share* of it. A
//! pass that is cut up falls into *pieces*. The blocks of a cluster divide each piece among them.

use core::marker::PhantomData;
use core::ops::Range;

use fmha_abi::{DECODE_TOKENS, Params};

use super::extent::Extent;
use super::piece::{Piece, Sequence, Split};
use super::place::Place;
use crate::attention::rows::Rows;
use crate::attention::sparse;
use crate::ptx::warp;
use crate::variant::Variant;

/// The pieces of this block, in order. Each lane keeps the lengths of `HELD` sequences.
pub struct Shares<'a, V, const HELD: usize> {
    p: &'a Params,
    variant: PhantomData<V>,
    /// Every 32nd sequence from this lane's on. A batch that fits here is read only once.
    held: [Extent; HELD],
    share: u32,
    /// What is left of this team's share.
    left: Range<u32>,
    /// The sequence that it starts in, and where that begins in the line.
    sequence: u32,
    sequence_start: u32,
}

impl<'a, V: Variant, const HELD: usize> Shares<'a, V, HELD> {
    /// Finds this block's share. The whole warp calls this together.
    #[inline(always)]
    pub fn new(p: &'a Params) -> Self {
        let mut schedule = Self {
            p,
            variant: PhantomData,
            held: Extent::load_many(p, warp::lane(), warp::LANES),
            share: 0,
            left: 0..0,
            sequence: 0,
            sequence_start: 0,
        };
        if schedule.holds_all() {
            schedule.find_in_held()
        } else {
            schedule.search()
        }
        schedule
    }

    #[inline(always)]
    fn holds_all(&self) -> bool {
        self.p.batch <= HELD as u32 * warp::LANES
    }

    /// Takes this team's share of a line of `total` tiles.
    #[inline(always)]
    fn divide(&mut self, total: u32) {
        let sharing = &self.p.sharing;
        self.share = (sharing.teams.div_rem(total - 1).0 + 1).max(1 << sharing.cluster_log2);
        let start = Place::of_block(self.p, V::TILING).team * self.share;
        self.left = start..(start + self.share).min(total);
    }

    #[inline(always)]
    fn find_in_held(&mut self) {
        let (mut ends, mut total) = ([u32::MAX; HELD], 0);
        for row in 0..HELD {
            let first = row as u32 * warp::LANES;
            if row == 0 || first < self.p.batch {
                let exists = first + warp::lane() < self.p.batch;
                ends[row] =
                    total + warp::running_sum(self.length_of(self.held[row]) * u32::from(exists));
                total = warp::from_lane(ends[row], warp::LANES - 1);
            }
        }
        self.divide(total);
        let mut last_passed = 0;
        for end in ends {
            self.sequence += warp::count(end <= self.left.start);
            last_passed = if end <= self.left.start { end } else { last_passed };
        }
        self.sequence_start = warp::max(last_passed);
    }

    /// A 32-way search: each lane measures a stretch of sequences, and one stretch is searched on.
    #[inline(always)]
    fn search(&mut self) {
        let mut candidates = self.p.batch;
        loop {
            let stretch = candidates.div_ceil(warp::LANES);
            let own = warp::lane() * stretch..((warp::lane() + 1) * stretch).min(candidates);
            let length = self.measure(own);
            let end = self.sequence_start + warp::running_sum(length);
            if candidates == self.p.batch {
                self.divide(warp::from_lane(end, warp::LANES - 1));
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

    /// The length of all passes over a sequence.
    #[inline(always)]
    fn length_of(&self, extent: Extent) -> u32 {
        Sequence::new(self.p, extent, V::TILING).pass_length(self.p) * self.passes(extent)
    }

    /// The passes that a team makes over a sequence, to cover all its heads and rows.
    #[inline(always)]
    fn passes(&self, extent: Extent) -> u32 {
        self.p.sharing.team_size.div_rem(extent.row_blocks(self.p, V::TILING) * self.p.kv_heads).0
    }

    /// The length of all passes over `sequences`, counted from the first candidate.
    #[inline(always)]
    fn measure(&self, mut sequences: Range<u32>) -> u32 {
        const IN_FLIGHT: usize = 4;
        let mut length = 0;
        while !sequences.is_empty() {
            let extents =
                Extent::load_many::<IN_FLIGHT>(self.p, self.sequence + sequences.start, 1);
            for &extent in &extents {
                length += if sequences.next().is_some() { self.length_of(extent) } else { 0 };
            }
        }
        length
    }

    /// Whether the lengths are known to be still those that the schedule was made from.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        let now = Extent::load_many::<HELD>(self.p, warp::lane(), warp::LANES);
        let changed = (0..HELD).fold(false, |changed, row| changed | (now[row] != self.held[row]));
        self.holds_all() && !warp::any(changed)
    }

    /// The extent of the sequence that is next.
    #[inline(always)]
    fn next_extent(&self) -> Extent {
        if !self.holds_all() {
            return Extent::load(self.p, self.sequence);
        }
        let mut own = self.held[0];
        for row in 1..HELD {
            own = own.or_if(self.sequence / warp::LANES == row as u32, self.held[row]);
        }
        own.of_lane(self.p, self.sequence % warp::LANES)
    }

    /// Cuts the pass that spans `pass` in the line where shares end. Returns the piece from `tile`.
    #[inline(always)]
    fn cut_by_share(&self, pass: Range<u32>, tile: u32, place: Place) -> (Range<u32>, Split) {
        let (sharing, share) = (&self.p.sharing, self.share.max(1));
        let first_team = pass.start / share;
        let last_team = ((pass.end - 1) / share).min(sharing.teams.get() - 1);
        let counter = first_team * sharing.team_size.get() + place.member;
        let split =
            Split { index: place.team - first_team, count: last_team - first_team + 1, counter };
        (tile..pass.end.min(self.left.end) - pass.start, split)
    }

    /// Cuts a pass by its own length alone. Returns the piece around `tile`.
    #[inline(always)]
    fn cut_by_length(
        &self,
        pass: Range<u32>,
        tile: u32,
        place: Place,
        unit: u32,
    ) -> (Range<u32>, Split) {
        let (sharing, length) = (&self.p.sharing, pass.end - pass.start);
        let period = length.div_ceil(sharing.max_pieces.max(1)).max(sharing.min_piece).max(1);
        let (index, count) = (tile / period, length.div_ceil(period));
        let counter = if sharing.slots_per_pass != 0 {
            self.sequence * self.p.units() + unit
        } else {
            // A block reuses one set of slots for the passes that it finishes alone, and has another
            // for the one that it leaves unfinished.
            let first_team = pass.start / self.share.max(1);
            let unfinished = pass.start + (count - 1) * period >= (first_team + 1) * self.share;
            2 * (first_team * sharing.team_size.get() + place.member) + u32::from(unfinished)
        };
        let split = Split { index, count, counter };
        (index * period..((index + 1) * period).min(length), split)
    }
}

impl<V: Variant, const HELD: usize> Iterator for Shares<'_, V, HELD> {
    type Item = Piece;

    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        let (p, sharing, place) = (self.p, &self.p.sharing, Place::of_block(self.p, V::TILING));
        // Lengths that change meanwhile, as they may under a guess, must lead past neither the batch nor
        // the last head.
        while !self.left.is_empty() && self.sequence < p.batch {
            let extent = self.next_extent();
            let passes = self.passes(extent);
            if passes == 0 {
                self.sequence += 1;
                continue;
            }
            let sequence = Sequence::new(p, extent, V::TILING);
            let length = sequence.pass_length(p);
            let offset = self.left.start - self.sequence_start;
            let (passes_done, tile) = div_rem(offset, length);
            if passes_done >= passes {
                break;
            }
            let unit = passes_done * sharing.team_size.get() + place.member;
            let (kv_head, row_block) = div_rem(unit, extent.row_blocks(p, V::TILING));
            let by_token = sparse::is_by_token(p, V::TILING);
            let rows = Rows::new(p, by_token, self.sequence, extent.queries, [kv_head, row_block]);
            let pass = self.left.start - tile..self.left.start - tile + length;
            let (tiles, split) = match sharing.max_pieces {
                0 => self.cut_by_share(pass.clone(), tile, place),
                _ => self.cut_by_length(pass.clone(), tile, place, unit),
            };

            self.left.start = pass.start + tiles.end;
            if self.left.start == self.sequence_start + length * passes {
                (self.sequence, self.sequence_start) = (self.sequence + 1, self.left.start);
            }
            // A piece belongs to the team in whose share it begins.
            if tiles.start == tile {
                // A few tokens see much the same keys, and their bits must not depend on the blocks of rows.
                let sequence = match extent.queries.count > DECODE_TOKENS {
                    true => sequence.narrowed(p, V::TILING, rows, |seen| seen),
                    false => sequence,
                };
                let end = tiles.end.min(sequence.tiles.count);
                let tiles = place.part_of(tiles.start.min(end)..end);
                return Some(Piece { rows, sequence, tiles, split });
            }
        }
        None
    }
}

/// Division is slow, and stands before a block's first load, so the usual cases go without.
#[inline(always)]
fn div_rem(dividend: u32, divisor: u32) -> (u32, u32) {
    match divisor {
        0 | 1 => (dividend, 0),
        _ if dividend < divisor => (0, dividend),
        _ => (dividend / divisor, dividend % divisor),
    }
}
