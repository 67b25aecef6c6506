//! The map of tensor memory: scores, then weights for each tile of Q, and then sums for each.
//!
//! | kernel | scores | weights | sums |
//! |---|---|---|---|
//! | one tile of Q | 2 x keys | keys / 2 | up to 256 |
//! | two | 2 x keys | 2 x keys / 2 | up to 2 x 128 |
//! | two, 128 keys, value dim 128 | 128, shared | 2 x 64 | 2 x 128 |
//!
//! Scores are soon in registers, so two tiles of Q can share theirs. Weights never overlay them, and no
//! product has to follow another with different sums in order.
//!
//! In prefill a matrix has 128 rows, one in each lane. Elsewhere it has 64, in half of the lanes:
//!
//! - With fewer rows than that, Q repeats them for each warp. Each warp then reads a quarter of the
//!   scores, and its weights are zero elsewhere.
//! - The second slab of a wide head has its sums in the other half, and a copy of the weights, since a
//!   product takes both from the same lanes.

use fmha_abi::{CONSUMERS, SLAB_COLUMNS, Tiling, WARP_ROWS};

use super::tcgen05::{self, COLUMNS, TensorAddress};
use crate::pipeline::ring::{Ring, Shape, Vacancy};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::{block, shared};

/// Columns that 16 weights take.
pub const PACKED_STEP: u32 = 8;

/// The first softmax warp allocates and frees tensor memory.
const OWNER: u32 = LOADERS;

// The spare barriers. The last two are not barriers, but words in the place of one.
const SCORES: u32 = 0;
const WEIGHTS: u32 = SCORES + 4;
const BASE: u32 = WEIGHTS + 4;
const KEEPS_TILE: u32 = BASE + 1;

/// A role's view of tensor memory. The addresses that the rings give out are columns from `base`.
#[derive(Clone, Copy)]
pub struct Columns {
    /// The start of the allocation, in the role's own lanes.
    pub base: TensorAddress,
    /// Carries `q * k^T` to the softmax, in two slots: one product runs while another's is read.
    pub scores: Ring,
    /// Carries the weights back, in a slot for each tile of Q. While one is empty, its sums are at rest.
    pub weights: Ring,
    /// The role's tile of Q, if it has only one.
    pub own_tile: u32,
    tiling: Tiling,
}

impl Columns {
    /// Whether the map fits.
    pub const fn fit(tiling: Tiling) -> bool {
        tiling.keys + weights_and_sums(tiling) <= COLUMNS
    }

    /// Takes tensor memory and sets up the rings. Every warp calls this, and then the block synchronises.
    #[inline(always)]
    pub fn allocate(tiling: Tiling, warp: u32) {
        if warp == OWNER {
            let (rings, warps) = (Self::at(tiling, TensorAddress(0)), tile_warps(tiling));
            rings.scores.init(1, warps);
            rings.weights.init(warps, 1);
            // SAFETY: once, and the softmax warps end with `free`.
            unsafe { tcgen05::allocate(memory::spare_barrier(BASE).address()) };
        }
        tcgen05::fence_before_sync();
    }

    /// Gives it back. Every softmax warp calls this, once it has read its last sums.
    #[inline(always)]
    pub fn free(tiling: Tiling, warp: u32) {
        tcgen05::fence_before_sync();
        block::sync_warpgroups(tiling.groups());
        if warp == OWNER {
            // SAFETY: the last products are done, since their sums have been read.
            unsafe { tcgen05::free(allocation()) };
        }
    }

    /// For the products warp, which serves the tiles of Q in turn.
    #[inline(always)]
    pub fn of_products(tiling: Tiling) -> Self {
        Self::at(tiling, allocation())
    }

    /// For a softmax warp.
    #[inline(always)]
    pub fn of_softmax(tiling: Tiling, warp: u32) -> Self {
        let (nth, tiles) = (warp - LOADERS, tiling.query_tiles());
        let own_tile = nth / tile_warps(tiling) % tiles;
        let half = nth % tile_warps(tiling) / CONSUMERS;
        let all = Self::at(tiling, allocation().for_warp(warp).half(half));
        let [scores, weights] =
            [all.scores, all.weights].map(|ring| ring.in_turns(own_tile, tiles));
        Self { scores, weights, own_tile, ..all }
    }

    #[inline(always)]
    fn at(tiling: Tiling, base: TensorAddress) -> Self {
        let ring = |first, address, slot_size, slots| {
            Ring::new(Shape { barriers: memory::spare_barrier(first), address, slot_size, slots })
        };
        let scores = ring(SCORES, 0, score_columns(tiling) - tiling.keys, 2);
        let weights = ring(WEIGHTS, score_columns(tiling), tiling.keys / 2, tiling.query_tiles());
        Self { base, scores, weights, own_tile: 0, tiling }
    }

    /// Waits until there is room for the next scores. Two slots in the same columns must both be empty.
    #[inline(always)]
    pub fn await_room_for_scores(&mut self) -> Vacancy {
        let vacancy = self.scores.await_vacancy();
        if score_columns(self.tiling) == self.tiling.keys {
            self.scores.peek_vacancy();
        }
        vacancy
    }

    /// The weighted sums of V for a `tile` of Q, from `column` on to the end of its slab.
    #[inline(always)]
    pub fn sums(&self, tile: u32, column: u32) -> TensorAddress {
        let tiling = self.tiling;
        let first = score_columns(tiling) + tiling.query_tiles() * tiling.keys / 2;
        self.base
            .half(column / SLAB_COLUMNS)
            .column(first + tile * tiling.value_dim + column % SLAB_COLUMNS)
    }
}

/// Where the softmax tells the products, with each tile's weights, whether it has skipped the tile.
#[inline(always)]
pub fn keeps_tile() -> u32 {
    memory::spare_barrier(KEEPS_TILE).address()
}

#[inline(always)]
fn allocation() -> TensorAddress {
    tcgen05::fence_after_sync();
    // SAFETY: the allocation wrote it before the block synchronised.
    TensorAddress(unsafe { shared::load(memory::spare_barrier(BASE).address()) })
}

/// Softmax warps for each tile of Q.
#[inline(always)]
const fn tile_warps(tiling: Tiling) -> u32 {
    tiling.query_rows() / WARP_ROWS
}

#[inline(always)]
const fn weights_and_sums(tiling: Tiling) -> u32 {
    tiling.query_tiles() * (tiling.keys / 2 + tiling.value_dim / tiling.slabs())
}

#[inline(always)]
const fn score_columns(tiling: Tiling) -> u32 {
    if 2 * tiling.keys + weights_and_sums(tiling) <= COLUMNS {
        2 * tiling.keys
    } else {
        tiling.keys
    }
}
