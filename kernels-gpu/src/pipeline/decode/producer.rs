//! Decode's producers: warps that load K and V tiles. They take turns at one ring; or, in the wide
//! family, two load a slab of every tile each, into rings of their own, and the third loads Q.

use core::mem;

use fmha_abi::{PRODUCERS, Params, SLAB_COLUMNS, Tiling};

use crate::pipeline::load::{Load, TensorMaps};
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::Ring;
use crate::pipeline::{memory, query};
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{block, shared};
use crate::schedule::Piece;
use crate::variant::Variant;

/// About what memory can deliver in the few microseconds between two kernels' loads.
const PREFETCHED_TILES: u32 = 4;
const PREFETCHED_WIDE_TILES: u32 = 2;

/// The loads that one producer makes. A piece's are numbered from zero, with K before V for each tile.
pub struct Round {
    ring: Ring,
    slab: u32,
    first: u32,
    step: u32,
}

impl Round {
    /// For producer number `turn`. A wide head's passes over a V that lies in K.
    #[inline(always)]
    pub fn in_turns(p: &Params, tiling: Tiling, turn: u32) -> Self {
        let ring = memory::key_ring(p, tiling).in_turns(turn, PRODUCERS);
        let spacing = if tiling.splits_columns() { 1 + p.values_in_keys } else { 1 };
        Self { ring, slab: 0, first: turn * spacing, step: PRODUCERS * spacing }
    }

    /// For the producer of a `slab`, likewise.
    #[inline(always)]
    pub fn of_slab(p: &Params, tiling: Tiling, slab: u32) -> Self {
        Self { ring: memory::slab_ring(tiling, slab), slab, first: 0, step: 1 + p.values_in_keys }
    }
}

/// Runs a producer.
#[inline(always)]
pub fn produce<V: Variant>(p: &Params, maps: TensorMaps, round: Round) {
    let Round { mut ring, slab, first, step } = round;
    let mut pieces = Pieces::new(V::TILING);
    maps.prefetch(p);
    // While the kernel before this one ends, memory is idle, so have L2 fetch the first tiles. If
    // that kernel then changes the table or the cache, the effort is wasted and no harm done.
    if let (guess, true) = pieces.receive() {
        let is_wide = V::TILING.dim > SLAB_COLUMNS;
        let tiles = if is_wide { PREFETCHED_WIDE_TILES } else { PREFETCHED_TILES };
        let mut number = first;
        while number < 2 * guess.tile_count().min(tiles) {
            if !(V::V_TRANSPOSED && is_values(number)) {
                load(p, V::TILING, maps, &guess, number, slab).prefetch();
            }
            number += step;
        }
    }
    block::await_earlier_kernels();
    if p.side_by_side != 0 {
        block::let_next_kernel_start();
    }

    // Even where two blocks read a tile, keeping it costs more: it pushes out code and page tables.
    let is_read_again = V::TILING.sparse && p.queued != 0;
    let policy =
        if is_read_again { CachePolicy::evict_normal() } else { CachePolicy::evict_first() };
    let mut number = first;
    while let (piece, true) = pieces.receive() {
        while number < 2 * piece.tile_count() {
            let load = load(p, V::TILING, maps, &piece, number, slab);
            if V::V_TRANSPOSED && is_values(number) {
                load.start_transposed(&mut ring, policy);
            } else {
                load.start::<V>(&mut ring, policy);
            }
            number += step;
        }
        number -= 2 * piece.tile_count();
    }
    // Any sooner, and the next kernel's prefetch would only compete with this one's loads.
    block::let_next_kernel_start();
    shared::await_copies();
}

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
    slab: u32,
) -> Load<'a> {
    let whole = if is_values(number) {
        Load::values(p, tiling, maps, piece, number / 2)
    } else {
        Load::keys(p, tiling, maps, piece, number / 2)
    };
    whole.slab(slab)
}

/// Runs the third producer of the wide family, which loads Q. Its slot is seldom free, so L2 fetches it first.
#[inline(always)]
pub fn produce_queries<V: Variant>(p: &Params, map: TensorMap) {
    let tiling = V::TILING;
    let (mut pieces, mut ring) = (Pieces::new(tiling), memory::query_ring(p, tiling));
    if let (guess, true) = pieces.receive() {
        query::prefetch(p, tiling, guess.rows);
    }
    block::await_earlier_kernels();
    let mut is_first = true;
    while let (Piece { rows, .. }, true) = pieces.receive() {
        if !mem::take(&mut is_first) {
            query::prefetch(p, tiling, rows);
        }
        query::load::<V>(p, map, rows, 0, &mut ring);
    }
    shared::await_copies();
}
