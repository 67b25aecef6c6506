//! Divides the work among the blocks, from the lengths on the device.
//!
//! Clusters, often of one block, form *teams*. The members of a team walk the same keys at the same
//! time for different heads, so that together they read whole pages. One walk over a sequence is a
//! *pass*. All tiles of all passes stand in one line, and each team takes an equal *share* of it. A
//! pass that is cut up falls into *pieces*. The blocks of a cluster divide each piece among them.

mod piece;
mod place;

use core::ops::Range;

use fmha_abi::{DecodeParams, Tiling};

use self::piece::Sequence;
pub use self::piece::{Piece, Split};
pub use self::place::Place;
use crate::attention::rows::Rows;
use crate::ptx::{global, warp};

/// The pieces of this block, in order.
pub struct Schedule<'a> {
    p: &'a DecodeParams,
    tiling: Tiling,
    /// The length of the sequence with this lane's number. A small batch is read only once.
    held: u32,
    share: u32,
    /// What is left of this team's share.
    left: Range<u32>,
    /// The sequence that it starts in, and where that begins in the line.
    sequence: u32,
    sequence_start: u32,
}

impl<'a> Schedule<'a> {
    /// Finds this block's share. The whole warp calls this together.
    #[inline(always)]
    pub fn new(p: &'a DecodeParams, tiling: Tiling) -> Self {
        let sharing = &p.sharing;
        let mut schedule = Self {
            p,
            tiling,
            held: load_length(p, warp::lane()),
            share: 0,
            left: 0..0,
            sequence: 0,
            sequence_start: 0,
        };
        // A 32-way search: each lane measures a stretch of sequences, and one stretch is searched on.
        let mut candidates = p.batch;
        loop {
            let stretch = candidates.div_ceil(warp::LANES);
            let own = warp::lane() * stretch..((warp::lane() + 1) * stretch).min(candidates);
            let length = schedule.measure(own) * sharing.passes;
            let end = schedule.sequence_start + warp::running_sum(length);
            if candidates == p.batch {
                let total = warp::from_lane(end, warp::LANES - 1);
                schedule.share = (sharing.teams.div_rem(total - 1).0 + 1).max(sharing.min_share);
                let start = Place::of_block(p, tiling).team * schedule.share;
                schedule.left = start..(start + schedule.share).min(total);
            }
            let passed = warp::count(end <= schedule.left.start);
            schedule.sequence_start = warp::from_lane(end - length, passed % warp::LANES);
            schedule.sequence += passed * stretch;
            if stretch == 1 || passed * stretch >= candidates {
                return schedule;
            }
            candidates = stretch.min(candidates - passed * stretch);
        }
    }

    /// The length of one pass over each of `sequences`, counted from the first candidate.
    #[inline(always)]
    fn measure(&self, mut sequences: Range<u32>) -> u32 {
        const IN_FLIGHT: usize = 4;
        let pass_length = |keys| Sequence::new(self.p, keys, self.tiling).pass_length();
        if self.p.batch <= warp::LANES {
            return if sequences.is_empty() { 0 } else { pass_length(self.held) };
        }
        let mut length = 0;
        while !sequences.is_empty() {
            let mut lengths = [0; IN_FLIGHT];
            for (index, keys) in (sequences.start..).zip(&mut lengths) {
                *keys = load_length(self.p, self.sequence + index);
            }
            for &keys in &lengths {
                length += if sequences.next().is_some() { pass_length(keys) } else { 0 };
            }
        }
        length
    }

    /// Whether the lengths are known to be still those that the schedule was made from.
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.p.batch <= warp::LANES && !warp::any(load_length(self.p, warp::lane()) != self.held)
    }

    /// Cuts the pass that spans `pass` in the line where shares end. Returns the piece from `tile`.
    #[inline(always)]
    fn cut_by_share(&self, pass: Range<u32>, tile: u32, place: Place) -> (Range<u32>, Split) {
        let (sharing, share) = (&self.p.sharing, self.share.max(1));
        let (first_team, last_team) = (pass.start / share, (pass.end - 1) / share);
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
            self.sequence * sharing.units() + unit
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

impl Iterator for Schedule<'_> {
    type Item = Piece;

    #[inline(always)]
    fn next(&mut self) -> Option<Piece> {
        let (p, sharing, place) = (self.p, &self.p.sharing, Place::of_block(self.p, self.tiling));
        // Lengths that change meanwhile, as they may under a guess, must not lead past the batch.
        while !self.left.is_empty() && self.sequence < p.batch {
            let keys = if p.batch <= warp::LANES {
                warp::from_lane(self.held, self.sequence)
            } else {
                load_length(p, self.sequence)
            };
            let sequence = Sequence::new(p, keys, self.tiling);
            let length = sequence.pass_length();
            let offset = self.left.start - self.sequence_start;
            let (passes_done, tile) =
                if offset < length { (0, offset) } else { (offset / length, offset % length) };
            let unit = passes_done * sharing.team_size.get() + place.member;
            let rows = Rows::new(p, self.sequence, unit);
            let pass = self.left.start - tile..self.left.start - tile + length;
            let (tiles, split) = match sharing.max_pieces {
                0 => self.cut_by_share(pass.clone(), tile, place),
                _ => self.cut_by_length(pass.clone(), tile, place, unit),
            };

            self.left.start = pass.start + tiles.end;
            if self.left.start == self.sequence_start + length * sharing.passes {
                (self.sequence, self.sequence_start) = (self.sequence + 1, self.left.start);
            }
            // A piece belongs to the team in whose share it begins.
            if tiles.start == tile {
                let tiles = place.part_of(tiles.start..tiles.end.min(sequence.tiles.count));
                return Some(Piece { rows, sequence, tiles, split });
            }
        }
        None
    }
}

/// The key count of a sequence, within the plan's bound. Past the batch, that of its last.
#[inline(always)]
fn load_length(p: &DecodeParams, sequence: u32) -> u32 {
    if p.lengths == 0 {
        return p.max_keys;
    }
    // SAFETY: every sequence has a length.
    let length =
        unsafe { global::load_u32(p.lengths + u64::from(sequence.min(p.batch - 1)) * 4) } as i32;
    p.max_keys.min(length.max(0) as u32)
}
