//! Decode's producers: warps that take turns to load K and V tiles into one ring.

use fmha_abi::{PRODUCERS, Params, Tiling};

use super::load::{Load, TensorMaps};
use super::memory;
use super::pieces::Pieces;
use crate::ptx::tma::CachePolicy;
use crate::ptx::{block, shared};
use crate::schedule::Piece;
use crate::variant::Variant;

/// About what memory can deliver in the few microseconds between two kernels' loads.
const PREFETCHED_TILES: u32 = 4;

/// Runs producer number `turn`.
#[inline(always)]
pub fn produce<V: Variant>(p: &Params, maps: TensorMaps, turn: u32) {
    let (mut pieces, mut ring) = (Pieces::new(V::TILING), memory::key_ring(p, V::TILING));
    ring.skip(turn);
    maps.prefetch(p);
    // While the kernel before this one ends, memory is idle, so have L2 fetch the first tiles. If
    // that kernel then changes the table or the cache, the effort is wasted and no harm done.
    if let Some(guess) = pieces.next() {
        let mut number = turn;
        while number < 2 * guess.tile_count().min(PREFETCHED_TILES) {
            if !(V::V_TRANSPOSED && is_values(number)) {
                load(p, V::TILING, maps, &guess, number).prefetch();
            }
            number += PRODUCERS;
        }
    }
    block::await_earlier_kernels();
    if p.side_by_side != 0 {
        block::let_next_kernel_start();
    }

    let policy = CachePolicy::evict_first();
    let mut number = turn;
    for piece in pieces {
        while number < 2 * piece.tile_count() {
            let load = load(p, V::TILING, maps, &piece, number);
            if V::V_TRANSPOSED && is_values(number) {
                load.start_transposed(&mut ring, policy);
            } else {
                load.start(&mut ring, policy);
            }
            ring.skip(PRODUCERS - 1);
            number += PRODUCERS;
        }
        number -= 2 * piece.tile_count();
    }
    // Any sooner, and the next kernel's prefetch would only compete with this one's loads.
    block::let_next_kernel_start();
    shared::await_copies();
}

/// A piece's loads are numbered from zero, with K before V for each tile.
#[inline(always)]
fn is_values(number: u32) -> bool {
    number % 2 == 1
}

#[inline(always)]
fn load<'a>(
    p: &'a Params,
    tiling: Tiling,
    maps: TensorMaps,
    piece: &'a Piece,
    number: u32,
) -> Load<'a> {
    if is_values(number) {
        Load::values(p, tiling, maps, piece, number / 2)
    } else {
        Load::keys(p, tiling, maps, piece, number / 2)
    }
}
