//! Where a block stands among teams and clusters.

use core::ops::Range;

use fmha_abi::{Params, Tiling};

use crate::ptx::block;

/// A block's place in the grid.
#[derive(Clone, Copy)]
pub struct Place {
    /// Its team.
    pub(super) team: u32,
    /// Its cluster's index in the team.
    pub(super) member: u32,
    /// Its index in the cluster.
    pub rank: u32,
    rank_bits: u32,
}

impl Place {
    /// This block's.
    #[inline(always)]
    pub fn of_block(p: &Params, tiling: Tiling) -> Self {
        let rank_bits = if tiling.may_cluster() { p.sharing.cluster_log2 } else { 0 };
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

    /// The `nth` row that this block joins.
    #[inline(always)]
    pub fn own_row(self, nth: u32) -> u32 {
        (nth << self.rank_bits) + self.rank
    }

    /// This block's part of its cluster's tiles.
    #[inline(always)]
    pub(super) fn part_of(self, tiles: Range<u32>) -> [u32; 2] {
        let edge = |rank: u32| tiles.start + (((tiles.end - tiles.start) * rank) >> self.rank_bits);
        [edge(self.rank), edge(self.rank + 1)]
    }
}
