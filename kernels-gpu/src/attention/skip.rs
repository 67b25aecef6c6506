//! Skip-Softmax: a KV tile is left out when it is far below the row max so far, in every row of one MMA.

use core::f32::consts::LN_2;
use core::marker::PhantomData;

use fmha_abi::{Scores, WARPGROUP_ROWS, WARPGROUP_WARPS};

use super::pack_gqa::{RowBlock, ThreadLayout, ThreadRows};
use super::softmax::Scales;
use crate::arch::math::{log2, max, min, opaque, opaque_address};
use crate::arch::{cta, global, warp};
use crate::kernel::{Kernel, Params};
use crate::tile::{Fragment, quad_reduce};

/// Decides for the KV tiles of one work tile. The rows of a warp vote together, or those of a warpgroup.
pub struct Skipper<K> {
    /// Keys in the sequence.
    keys: u32,
    /// The least score that matters to each row. It follows the true max, which the softmax need not know.
    thresholds: [f32; 2],
    skipped: u32,
    kernel: PhantomData<K>,
}

/// Whether tiles may be skipped.
pub fn is_on<K: Kernel>(params: &Params) -> bool {
    // A kernel with plain scores has a twin that does not skip.
    K::CONFIG.skips && (K::CONFIG.scores == Scores::Plain || params.skip_factor != 0.0)
}

impl<K: Kernel> Skipper<K> {
    /// Whether each warp has a part of a tile's keys to itself.
    const VOTES_BY_WARP: bool = K::CONFIG.key_splits() > 1;

    /// Before the first tile, which nothing can be far below. No tile matters to a row that does not exist.
    pub fn new(rows: ThreadRows<K>) -> Self {
        let threshold = |r| match ThreadLayout::<K>::row(r) < rows.block().count() {
            true => f32::NEG_INFINITY,
            false => f32::INFINITY,
        };
        let thresholds = [threshold(0), threshold(1)];
        Self { keys: rows.keys(), thresholds, skipped: 0, kernel: PhantomData }
    }

    /// Whether to go on with the scores `s * scales`. All who vote call this together, and no other
    /// warpgroup of the CTA does.
    pub fn keeps<const N: usize>(
        &mut self,
        params: &Params,
        s: &Fragment<N>,
        scales: Scales,
    ) -> bool {
        if !is_on::<K>(params) {
            return true;
        }
        let tile_max = s.max(scales);
        let matters = self.matters(tile_max);
        self.follow(params, tile_max);
        self.count(match Self::VOTES_BY_WARP {
            true => warp::any(matters),
            // The second vote tells ptxas that all lanes agree.
            false => warp::any(cta::any_in_own_warpgroup(matters)),
        })
    }

    /// Whether either of these `scores` matters to its row. NaN does.
    pub fn matters(&self, scores: [f32; 2]) -> bool {
        !((scores[0] < self.thresholds[0]) & (scores[1] < self.thresholds[1]))
    }

    /// Takes in each row's largest score among this thread's of a tile.
    pub fn follow(&mut self, params: &Params, tile_max: [f32; 2]) {
        // Working this out each time saves a register.
        let gap = min(log2(params.skip_factor) - log2(opaque(self.keys) as f32), 0.0) * LN_2;
        for r in 0..2 {
            self.thresholds[r] = max(self.thresholds[r], quad_reduce(tile_max[r], max) + gap);
        }
    }

    /// Counts a tile unless the vote `keeps` it, and returns that.
    pub fn count(&mut self, keeps: bool) -> bool {
        self.skipped += u32::from(!keeps);
        keeps
    }

    /// Adds to the caller's counts, after `rows` have seen so many `tiles`.
    pub fn report(self, params: &Params, rows: RowBlock, tiles: u32) {
        if is_on::<K>(params) && params.skip_counts != 0 {
            let threads = if Self::VOTES_BY_WARP { warp::LANES } else { cta::WARPGROUP };
            let has_groups = K::CONFIG.rows > WARPGROUP_ROWS;
            let group = if has_groups { warp::index() / WARPGROUP_WARPS - 1 } else { 0 };
            if cta::thread().is_multiple_of(threads) & (group * WARPGROUP_ROWS < rows.count()) {
                let counts = opaque_address(params.skip_counts);
                // SAFETY: the host checked that there are two counters.
                unsafe {
                    global::add(counts, self.skipped);
                    global::add(counts + 4, tiles);
                }
            }
            warp::sync();
        }
    }
}
