//! The unit of work that the schedule hands out.

use fmha_abi::{Params, Sharing, Tiling};

use super::extent::{Extent, Span};
use crate::attention::rows::{OwnRows, Rows};
use crate::attention::visible::{Tiles, Visible};

/// One sequence's keys.
#[derive(Clone, Copy, Default)]
pub struct Sequence {
    /// Where they are.
    pub keys: Span,
    /// Those that any of its queries sees. The others may hold anything.
    pub visible: Visible,
    /// Those that all of its queries see; once it is narrowed, all of the piece's.
    pub common: Visible,
    /// The tiles that hold visible keys; once it is narrowed, those that the piece's rows see.
    pub tiles: Tiles,
}

impl Sequence {
    #[inline(always)]
    pub(super) fn new(p: &Params, Extent { queries, keys }: Extent, tiling: Tiling) -> Self {
        let tokens = [0, queries.count.saturating_sub(1)];
        let [visible, common] =
            Visible::to_any_and_all(p, tiling, tokens, queries.count, keys.count);
        Self { keys, visible, common, tiles: visible.tiles(tiling.keys) }
    }

    /// Narrowed to what a block of `rows` sees, which `trim` may narrow further.
    #[inline(always)]
    pub(super) fn narrowed(
        self,
        p: &Params,
        tiling: Tiling,
        rows: Rows,
        trim: impl Fn(Visible) -> Visible,
    ) -> Self {
        let tokens = [rows.get(p, 0).token, rows.get(p, tiling.rows).token];
        let [seen, common] =
            Visible::to_any_and_all(p, tiling, tokens, rows.queries.count, self.keys.count);
        Self { common, tiles: trim(seen).tiles(tiling.keys), ..self }
    }

    /// The length of a pass in the line: the most tiles that any block of rows sees. An empty one takes
    /// room too, since someone must write zeros.
    #[inline(always)]
    pub(super) fn pass_length(self, p: &Params) -> u32 {
        self.tiles.count_with_at_most(p.window_tiles).max(1)
    }
}

/// What a block does in one go: some rows against a run of tiles.
#[derive(Clone, Copy, Default)]
pub struct Piece {
    /// The queries.
    pub rows: Rows,
    /// Their keys.
    pub sequence: Sequence,
    /// This block's tiles, as the first and the end of a range of `sequence.tiles`.
    pub(super) tiles: [u32; 2],
    /// Its place among the pieces of its pass.
    pub split: Split,
}

impl Piece {
    /// How many tiles this block has of it.
    #[inline(always)]
    pub fn tile_count(&self) -> u32 {
        self.tiles[1] - self.tiles[0]
    }

    /// Its rows, as this thread sees them.
    #[inline(always)]
    pub fn own_rows<'a>(&self, p: &'a Params, tiling: Tiling) -> OwnRows<'a> {
        OwnRows { p, tiling, rows: self.rows, keys: self.sequence.keys.count }
    }

    /// The first key of this block's tile `index`.
    #[inline(always)]
    pub fn first_key(&self, tiling: Tiling, index: u32) -> u32 {
        self.sequence.tiles.position(self.tiles[0] + index) * tiling.keys
    }

    /// The slots from this block's first tile to the next block's. The pieces of a pass cover all slots so.
    #[inline(always)]
    pub(super) fn slots_to_check(&self, tiling: Tiling) -> [u32; 2] {
        let (is_first, is_last) = (self.tiles[0] == 0, self.tiles[1] >= self.sequence.tiles.count);
        [
            if is_first { 0 } else { self.first_key(tiling, 0) },
            if is_last { u32::MAX } else { self.first_key(tiling, self.tile_count()) },
        ]
    }

    /// Whether the sequence sees every key of that tile.
    #[inline(always)]
    pub fn is_whole(&self, tiling: Tiling, index: u32) -> bool {
        self.sequence.visible.covers(self.first_key(tiling, index), tiling.keys)
    }
}

/// Where the pieces of a pass meet.
#[derive(Clone, Copy, Default)]
pub struct Split {
    /// This piece's number.
    pub index: u32,
    /// How many pieces there are.
    pub count: u32,
    /// The workspace counter of those that are done.
    pub counter: u32,
}

impl Split {
    /// A pass that shares cut into `count` pieces, at least one. Whatever the two numbers are, its slots
    /// lie in the workspace.
    #[inline(always)]
    pub fn within_slots(sharing: &Sharing, count: u32, counter: u32) -> Self {
        let (teams, team_size) = (sharing.teams.get(), sharing.team_size.get());
        let count = count.min(teams);
        Self { index: 0, count, counter: counter.min((teams - count + 1) * team_size - 1) }
    }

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
