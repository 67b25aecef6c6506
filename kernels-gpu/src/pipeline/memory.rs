//! The map of a block's shared memory: barriers, then Q or the inbox, then the ring.

use fmha_abi::{BARRIER_BYTES, DecodeParams, Tiling};

use crate::ptx::mbarrier::Barrier;
use crate::ptx::{block, shared, warp};

/// Warps in each role.
pub const WARPS: u32 = block::WARPGROUP / warp::LANES;

#[inline(always)]
fn barrier(index: u32) -> Barrier {
    // SAFETY: the start of shared memory is kept for barriers, and each has an index of its own.
    unsafe { Barrier::at(shared::base() + index * Barrier::BYTES) }
}

/// Ends a phase when every block of the cluster is ready for partial rows.
#[inline(always)]
pub fn inboxes_open() -> Barrier {
    barrier(0)
}

/// Ends a phase when this block has all its partial rows.
#[inline(always)]
pub fn inbox_filled() -> Barrier {
    barrier(1)
}

/// Ends a phase when a slot of the ring has its tile.
#[inline(always)]
pub fn slot_filled(slot: u32) -> Barrier {
    barrier(2 + 2 * slot)
}

/// Ends a phase when the consumer is done with a slot.
#[inline(always)]
pub fn slot_emptied(slot: u32) -> Barrier {
    barrier(3 + 2 * slot)
}

/// The Q tile, which the inbox replaces at the end of a piece.
#[inline(always)]
pub fn query() -> u32 {
    shared::base() + BARRIER_BYTES
}

/// A slot of the ring.
#[inline(always)]
pub fn slot(p: &DecodeParams, tiling: Tiling, slot: u32) -> u32 {
    shared::base() + p.ring_offset + slot * tiling.tile_bytes()
}
