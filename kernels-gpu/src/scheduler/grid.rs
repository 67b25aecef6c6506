//! Where a CTA stands among stream-K's cohorts and clusters.

use core::ops::Range;

use crate::arch::{IS_HOPPER_OR_LATER, cta};
use crate::kernel::{Kernel, Params};

/// A CTA's place in the grid.
#[derive(Clone, Copy)]
pub struct GridPlace {
    pub(super) cohort: u32,
    /// Its cluster's index in the cohort.
    pub(super) member: u32,
    rank: u32,
    rank_bits: u32,
    /// The rows that each CTA holds, if the cluster is a pair that divides those and not the keys.
    pair_rows: Option<u32>,
}

impl GridPlace {
    /// This CTA's. Only a kernel whose warps split the keys has clusters that split them too: more
    /// rows are too slow to send.
    pub fn new<K: Kernel>(params: &Params) -> Self {
        let has_clusters = IS_HOPPER_OR_LATER && K::CONFIG.key_splits() > 1;
        let rank_bits =
            if has_clusters { params.stream_k.cluster_log2 } else { K::CONFIG.ctas().ilog2() };
        let pair_rows = (K::CONFIG.ctas() > 1).then_some(K::CONFIG.q_tile_rows);
        let (cohort, member) = params.stream_k.cohort_size.div_rem(cta::index() >> rank_bits);
        Self { cohort, member, rank: cta::index() & ((1 << rank_bits) - 1), rank_bits, pair_rows }
    }

    /// Its index in the cluster.
    pub fn rank(self) -> u32 {
        self.rank
    }

    /// CTAs in the cluster.
    pub fn ranks(self) -> u32 {
        1 << self.rank_bits
    }

    /// Whether they divide each work tile's keys.
    pub fn splits_keys(self) -> bool {
        self.pair_rows.is_none() && self.ranks() > 1
    }

    /// The rank that combines `row`.
    pub fn owner(self, row: u32) -> u32 {
        row & (self.ranks() - 1)
    }

    /// How many of `rows` rows this CTA combines.
    pub fn own_rows(self, rows: u32) -> u32 {
        match self.pair_rows {
            Some(own) => rows.saturating_sub(self.rank * own).min(own),
            None => (rows + self.ranks() - 1 - self.rank) >> self.rank_bits,
        }
    }

    /// The `nth` row that this CTA combines.
    pub fn own_row(self, nth: u32) -> u32 {
        match self.pair_rows {
            Some(own) => self.rank * own + nth,
            None => (nth << self.rank_bits) + self.rank,
        }
    }

    /// This CTA's part of its cluster's KV tiles.
    pub(super) fn part_of(self, tiles: Range<u32>) -> [u32; 2] {
        if self.pair_rows.is_some() {
            return [tiles.start, tiles.end];
        }
        let edge = |rank: u32| tiles.start + (((tiles.end - tiles.start) * rank) >> self.rank_bits);
        [edge(self.rank), edge(self.rank + 1)]
    }
}
