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
}

impl GridPlace {
    /// This CTA's. Only a kernel whose warps split the keys has clusters that split them too: more
    /// rows are too slow to send. A pair of CTAs is a cluster that splits the rows.
    pub fn new<K: Kernel>(params: &Params) -> Self {
        let has_clusters = IS_HOPPER_OR_LATER && K::CONFIG.key_splits() > 1;
        let pair_bits = const { K::CONFIG.ctas().ilog2() };
        let rank_bits = if has_clusters { params.stream_k.cluster_log2 } else { pair_bits };
        let (cohort, member) = params.stream_k.cohort_size.div_rem(cta::index() >> rank_bits);
        Self { cohort, member, rank: cta::index() & ((1 << rank_bits) - 1), rank_bits }
    }

    /// Its index in the cluster.
    pub fn rank(self) -> u32 {
        self.rank
    }

    /// CTAs in the cluster.
    pub fn ranks(self) -> u32 {
        1 << self.rank_bits
    }

    /// The rank that combines `row`.
    pub fn owner(self, row: u32) -> u32 {
        row & (self.ranks() - 1)
    }

    /// How many of `rows` rows this CTA combines.
    pub fn own_rows(self, rows: u32) -> u32 {
        (rows + self.ranks() - 1 - self.rank) >> self.rank_bits
    }

    /// The `nth` row that this CTA combines.
    pub fn own_row(self, nth: u32) -> u32 {
        (nth << self.rank_bits) + self.rank
    }

    /// This CTA's part of its cluster's KV tiles.
    pub(super) fn part_of(self, tiles: Range<u32>) -> [u32; 2] {
        let edge = |rank: u32| tiles.start + (((tiles.end - tiles.start) * rank) >> self.rank_bits);
        [edge(self.rank), edge(self.rank + 1)]
    }
}
