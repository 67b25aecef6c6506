//! Divides the work among the blocks, from the lengths on the device.
//!
//! Clusters, often of one block, form *teams*. The members of a team walk the same keys at the same
//! time for different heads, so that together they read whole pages. One walk over a sequence is a
//! *pass*. All tiles of all passes stand in one line, and each team takes an equal *share* of it. A
//! pass that is cut up falls into *pieces*. The blocks of a cluster divide each piece among them.
//!
//! Each warp works the schedule out for itself, so the roles need not talk about it.

use core::ops::Range;

use fmha_abi::{DecodeParams, Sharing};

use super::rows::Rows;
use super::visible::{Tiles, Visible};
use crate::ptx::{block, global, warp};

/// A block's place in the grid.
#[derive(Clone, Copy)]
pub struct Place {
    team: u32,
    /// Its cluster's index in the team.
    member: u32,
    /// Its index in the cluster.
    pub rank: u32,
    rank_bits: u32,
}

impl Place {
    /// This block's.
    #[inline(always)]
    pub fn of_block(p: &DecodeParams) -> Self {
        let rank_bits = p.sharing.cluster_log2;
        let (team, member) = p.sharing.team_size.div_rem(block::index() >> rank_bits);
        Self { team, member, rank: block::index() & ((1 << rank_bits) - 1), rank_bits }
    }

    /// Blocks in the cluster.
    #[inline(always)]
    pub fn ranks(self) -> u32 {
        1 << self.rank_bits
    }

    /// The rank that joins `row`.
    #[inline(always)]
    pub fn owner(self, row: u32) -> u32 {
        row & (self.ranks() - 1)
    }

    /// How many of `rows` rows this block joins.
    #[inline(always)]
    pub fn own_rows(self, rows: u32) -> u32 {
        (rows + self.ranks() - 1 - self.rank) >> self.rank_bits
    }

    /// This block's part of its cluster's tiles.
    #[inline(always)]
    fn part_of(self, tiles: Range<u32>) -> Range<u32> {
        let edge = |rank: u32| tiles.start + (((tiles.end - tiles.start) * rank) >> self.rank_bits);
        edge(self.rank)..edge(self.rank + 1)
    }
}

/// One sequence's keys.
#[derive(Clone, Copy)]
pub struct Sequence {
    /// How many it has.
    pub keys: u32,
    /// Those that any of its queries sees. The others may hold anything.
    pub visible: Visible,
    /// The tiles that hold them.
    pub tiles: Tiles,
}

impl Sequence {
    #[inline(always)]
    fn load(p: &DecodeParams, index: u32, tile_keys: u32) -> Self {
        let mut keys = p.max_keys;
        if p.lengths != 0 {
            // SAFETY: the schedule keeps `index` inside the batch.
            let length = unsafe { global::load_u32(p.lengths + u64::from(index) * 4) } as i32;
            keys = keys.min(length.max(0) as u32);
        }
        let visible = Visible::from_sequence(&p.rules, p.q_len, keys);
        Self { keys, visible, tiles: visible.tiles(tile_keys) }
    }

    /// The length of a pass in the line. An empty one takes room too, since someone must write zeros.
    #[inline(always)]
    fn pass_length(self) -> u32 {
        self.tiles.count.max(1)
    }
}

/// What a block does in one go: some rows against a run of tiles.
pub struct Piece {
    /// The queries.
    pub rows: Rows,
    /// Their keys.
    pub sequence: Sequence,
    /// This block's tiles, as indices into `sequence.tiles`.
    pub tiles: Range<u32>,
    /// Its place among the pieces of its pass.
    pub split: Split,
}

/// Where the pieces of a pass meet.
#[derive(Clone, Copy)]
pub struct Split {
    /// This piece's number.
    pub index: u32,
    /// How many pieces there are.
    pub count: u32,
    /// The workspace counter of those that are done.
    pub counter: u32,
}

impl Split {
    /// The workspace slot of piece `index`.
    #[inline(always)]
    pub fn slot(self, sharing: &Sharing, index: u32) -> u32 {
        let team_size = sharing.team_size.get();
        let (first, stride) = match sharing.max_pieces {
            // A cluster continues at most one pass and leaves at most one unfinished: two slots.
            0 if index == 0 => (self.counter + sharing.teams.get() * team_size, 0),
            0 => (self.counter, team_size),
            pieces => (self.counter * pieces, 1),
        };
        first + index * stride
    }
}

/// The pieces of this block, in order.
pub struct Schedule<'a> {
    p: &'a DecodeParams,
    tile_keys: u32,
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
    pub fn new(p: &'a DecodeParams, tile_keys: u32) -> Self {
        let sharing = &p.sharing;
        let mut schedule =
            Self { p, tile_keys, share: 0, left: 0..0, sequence: 0, sequence_start: 0 };
        // A 32-way search: each lane measures a stretch of sequences, and one stretch is searched on.
        let mut candidates = p.batch;
        loop {
            let stretch = candidates.div_ceil(warp::LANES);
            let mut length = 0;
            for index in warp::lane() * stretch..((warp::lane() + 1) * stretch).min(candidates) {
                length += Sequence::load(p, schedule.sequence + index, tile_keys).pass_length();
            }
            length *= sharing.passes;
            let end = schedule.sequence_start + warp::running_sum(length);
            if candidates == p.batch {
                let total = warp::from_lane(end, warp::LANES - 1);
                schedule.share = (sharing.teams.div_rem(total - 1).0 + 1).max(sharing.min_share);
                let start = Place::of_block(p).team * schedule.share;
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

    /// Cuts the pass that spans `pass` in the line where shares end. Returns the piece from `tile`.
    #[inline(always)]
    fn cut_by_share(&self, pass: Range<u32>, tile: u32, place: Place) -> (Range<u32>, Split) {
        let (sharing, share) = (&self.p.sharing, self.share.max(1));
        let (first_team, last_team) = (pass.start / share, (pass.end - 1) / share);
        let counter = first_team * sharing.team_size.get() + place.member;
        let split = Split { index: place.team - first_team, count: last_team - first_team + 1, counter };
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
            self.sequence * sharing.passes * sharing.team_size.get() + unit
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
        let (p, sharing, place) = (self.p, &self.p.sharing, Place::of_block(self.p));
        // Lengths that change meanwhile, as they may under a prefetch, must not lead past the batch.
        while !self.left.is_empty() && self.sequence < p.batch {
            let sequence = Sequence::load(p, self.sequence, self.tile_keys);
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
