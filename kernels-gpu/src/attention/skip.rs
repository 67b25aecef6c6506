//! Skip-Softmax: a tile is left out when it is far below the maximum so far in every row of a group.

use core::f32::consts::LN_2;

use fmha_abi::{CONSUMERS, GROUP_ROWS, Params};

use super::fragment::{self, Fragment, across_quad};
use crate::pipeline::LOADERS;
use crate::ptx::math::{log2, max, min, opaque, opaque_address};
use crate::ptx::{block, global, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

/// Decides for the tiles of one piece. A group is the rows of one product: a warp's, or a warpgroup's.
pub struct Skipper {
    /// Keys in the sequence.
    keys: u32,
    /// The least score that matters to each row. It follows the true maximum, which the softmax need not know.
    bars: [f32; 2],
    skipped: u32,
}

/// Whether tiles may be skipped.
#[inline(always)]
pub fn is_on<V: Variant>(p: &Params) -> bool {
    // A kernel with plain scores has a twin that does not skip.
    V::SPEC.skips && (V::SCORES == fmha_abi::Scores::Plain || p.skip_factor != 0.0)
}

impl Skipper {
    /// Before the first tile, which nothing can be far below. No tile matters to a row that does not exist.
    #[inline(always)]
    pub fn new<V: Variant>(piece: &Piece) -> Self {
        let bar = |half| match fragment::row(V::TILING, half) < piece.rows.count() {
            true => f32::NEG_INFINITY,
            false => f32::INFINITY,
        };
        Self { keys: piece.sequence.keys.count, bars: [bar(0), bar(1)], skipped: 0 }
    }

    /// Whether to go on with the scores `tile * scale`. The whole group calls this together.
    /// Prefill, whose blocks have several groups, has a vote of its own.
    #[inline(always)]
    pub fn keeps<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &Fragment<STEPS>,
        scale: f32,
    ) -> bool {
        if !is_on::<V>(p) {
            return true;
        }
        let largest = tile.largest(scale);
        let matters = self.matters(largest);
        self.follow(p, largest);
        self.count(match has_own_keys::<V>() {
            true => warp::any(matters),
            // The second vote tells ptxas that all lanes agree.
            false => warp::any(block::any_in_own_warpgroup(matters)),
        })
    }

    /// Whether either of these `scores` matters to its row. NaN does.
    #[inline(always)]
    pub fn matters(&self, scores: [f32; 2]) -> bool {
        !((scores[0] < self.bars[0]) & (scores[1] < self.bars[1]))
    }

    /// Takes in each row's `largest` score among this thread's of a tile.
    #[inline(always)]
    pub fn follow(&mut self, p: &Params, largest: [f32; 2]) {
        // The logarithm of the threshold. Working it out each time saves a register.
        let gap = min(log2(p.skip_factor) - log2(opaque(self.keys) as f32), 0.0) * LN_2;
        for half in 0..2 {
            self.bars[half] = max(self.bars[half], across_quad(largest[half], max) + gap);
        }
    }

    /// Counts a tile unless the group `keeps` it, and returns that.
    #[inline(always)]
    pub fn count(&mut self, keeps: bool) -> bool {
        self.skipped += u32::from(!keeps);
        keeps
    }

    /// Adds the piece's tiles to the counts.
    #[inline(always)]
    pub fn report<V: Variant>(self, p: &Params, piece: &Piece) {
        if is_on::<V>(p) && p.skip_counts != 0 {
            let threads = if has_own_keys::<V>() { warp::LANES } else { block::WARPGROUP };
            if block::thread().is_multiple_of(threads)
                & (group::<V>() * GROUP_ROWS < piece.rows.count())
            {
                let counts = opaque_address(p.skip_counts);
                // SAFETY: the host checked that there are two counters.
                unsafe {
                    global::add(counts, self.skipped);
                    global::add(counts + 4, piece.tile_count());
                }
            }
            warp::sync();
        }
    }
}

/// Whether each warp has a part of a tile's keys to itself.
#[inline(always)]
fn has_own_keys<V: Variant>() -> bool {
    V::TILING.parts() > 1
}

/// Which 64 rows of the block this thread's are among.
#[inline(always)]
fn group<V: Variant>() -> u32 {
    if V::TILING.is_prefill() { (warp::index() - LOADERS) / CONSUMERS } else { 0 }
}
