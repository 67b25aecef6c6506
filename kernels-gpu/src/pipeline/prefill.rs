//! The work of prefill's first warpgroup: scheduling, and loading Q, K and V into a ring each.
//!
//! A kernel that needs one of these warps for something else has another do two jobs.

use fmha_abi::{CONSUMERS, PRODUCERS, Params};

use super::load::{Load, TensorMaps};
use super::pieces::Pieces;
use super::ring::Ring;
use super::{memory, query};
use crate::attention::rows::Rows;
use crate::ptx::tma::CachePolicy;
use crate::ptx::{block, math, mbarrier};
use crate::schedule::{Piece, Queue, Validator};
use crate::variant::Variant;

/// The next piece is chosen when so many K tiles are left to load: soon enough to hide the wait for
/// it, and late enough that it goes to the block that will really be free first.
const LEAD_TILES: u32 = 2;

/// How many warps free a slot of each ring.
pub struct Readers {
    pub queries: u32,
    pub keys: u32,
    pub values: u32,
}

/// Sets up the rings, and waits until memory may be used. Every warp calls this.
#[inline(always)]
pub fn start<V: Variant>(p: &Params, warp: u32, readers: Readers) {
    match warp {
        0 => memory::piece_ring(V::TILING).init(1, PRODUCERS + V::TILING.groups() * CONSUMERS),
        1 => memory::query_ring(p, V::TILING).init(1, readers.queries),
        2 => memory::key_ring(p, V::TILING).init(1, readers.keys),
        3 => memory::value_ring(p, V::TILING).init(1, readers.values),
        _ => {}
    }
    mbarrier::publish_init();
    block::sync();
    // Beside decode, nothing here depends on that kernel, which itself did not start early.
    if p.side_by_side == 0 {
        block::await_earlier_kernels();
    }
}

/// Runs the scheduler, which does `then` for the rows of each piece.
#[inline(always)]
pub fn schedule<V: Variant>(p: &Params, mut then: impl FnMut(Rows)) {
    let (mut pieces, mut queue) = (Pieces::new(V::TILING), Queue::<V>::new(p));
    let validator = Validator::new(p, memory::scheduler_words());
    loop {
        pieces.await_demand();
        let (verdict, piece) = (validator.verdict(), queue.next());
        let sent = pieces.send(piece, verdict);
        let Some(piece) = piece else { break };
        then(piece.rows);
        validator.check::<V>(&sent.piece());
    }
    queue.leave();
    validator.zero_padding();
    // What follows waits only for this kernel, which so must outlast a decode beside it.
    block::await_earlier_kernels();
    block::let_next_kernel_start();
}

/// Runs the loader of K, which does `then` after each tile of a piece.
#[inline(always)]
pub fn load_keys<V: Variant>(p: &Params, maps: TensorMaps, mut then: impl FnMut(&Piece, u32)) {
    let (mut pieces, mut ring) = (Pieces::new(V::TILING), memory::key_ring(p, V::TILING));
    maps.prefetch(p);
    while let ((piece, true), slot) = pieces.receive_holding_slot() {
        let slot = slot.unguarded();
        for index in 0..piece.tile_count() {
            slot.release_if(index == piece.tile_count().saturating_sub(LEAD_TILES));
            Load::keys(p, V::TILING, maps, &piece, index)
                .start::<V>(&mut ring, CachePolicy::evict_normal());
            then(&piece, index);
        }
    }
}

/// Runs the loader of V.
#[inline(always)]
pub fn load_values<V: Variant>(p: &Params, maps: TensorMaps) {
    let (mut pieces, mut ring) = (Pieces::new(V::TILING), memory::value_ring(p, V::TILING));
    while let (piece, true) = pieces.receive() {
        for index in 0..piece.tile_count() {
            load_value_tile::<V>(p, maps, &piece, index, &mut ring);
        }
    }
}

/// Loads one tile of V.
#[inline(always)]
pub fn load_value_tile<V: Variant>(
    p: &Params,
    maps: TensorMaps,
    piece: &Piece,
    index: u32,
    ring: &mut Ring,
) {
    Load::values(p, V::TILING, maps, piece, index).start::<V>(ring, CachePolicy::evict_normal());
}

/// Loads one piece's Q. Each tile has slots of its own, so that one's need not wait for the others.
#[inline(always)]
pub fn load_query_tiles<V: Variant>(p: &Params, maps: TensorMaps, rows: Rows, ring: &mut Ring) {
    query::prefetch(p, V::TILING, rows);
    for tile in 0..math::opaque(V::TILING.query_tiles()) {
        query::load::<V>(p, maps.q, rows, tile * V::TILING.query_rows(), ring);
    }
}
