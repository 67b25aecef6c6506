//! The producer role: warps that take turns to load K and V tiles into the ring.
//!
//! TMA loads a tile whose keys are all visible. It can only take whole boxes, and hidden slots may
//! hold NaN, so the tiles at the edges are gathered; so is a cache that TMA cannot describe.

use fmha_abi::{Cache, DecodeParams, PANEL_COLUMNS, PRODUCERS, Tiling};

use super::pieces::Pieces;
use super::ring::{Ring, Stage, Vacancy};
use super::tile::Tile;
use super::{gather, memory};
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{block, global, math, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

/// The tensor maps of the cache.
#[derive(Clone, Copy)]
pub struct TensorMaps {
    /// Over column, token, head and page.
    pub k: TensorMap,
    /// Likewise; if V is transposed, over token, column, head and sequence.
    pub v: TensorMap,
}

/// Waits for the next tile, for tensor cores that read it by themselves. Unless all its keys are
/// visible (`whole`) it may have come by ordinary writes, which they see only after a fence.
#[inline(always)]
pub fn await_tile_for_tensor_cores(p: &DecodeParams, ring: &mut Ring, whole: bool) -> Stage {
    let stage = ring.await_stage();
    if !whole | (p.k.box_keys == 0) | (p.v.box_keys == 0) {
        shared::fence_async_proxy();
    }
    stage
}

/// Runs producer number `turn`.
#[inline(always)]
pub fn produce<V: Variant>(p: &DecodeParams, maps: TensorMaps, turn: u32) {
    let (mut pieces, mut ring) = (Pieces::new(), memory::cache_ring(p, V::TILING));
    ring.skip(turn);
    for (cache, map) in [(&p.k, maps.k), (&p.v, maps.v)] {
        if cache.box_keys != 0 {
            // SAFETY: a cache with boxes has a map.
            unsafe { map.prefetch() };
        }
    }
    // While the kernel before this one ends, memory is idle, so have L2 fetch the first tiles. If
    // that kernel then changes the table or the cache, the effort is wasted and no harm done.
    if let Some(guess) = pieces.next() {
        let mut number = turn;
        while number < 2 * guess.tile_count().min(p.prefetched_tiles) {
            let load = Load { is_guess: true, ..Load::new(p, V::TILING, maps, &guess, number) };
            if !(V::V_TRANSPOSED && load.values) {
                load.prefetch();
            }
            number += PRODUCERS;
        }
    }
    block::await_earlier_kernels();

    let policy = CachePolicy::evict_first();
    let mut number = turn;
    for piece in pieces {
        while number < 2 * piece.tile_count() {
            let load = Load::new(p, V::TILING, maps, &piece, number);
            if V::V_TRANSPOSED && load.values {
                load.transposed(&mut ring, policy);
            } else if load.suits_tma() {
                load.boxes(&mut ring, policy);
            } else {
                load.rows(&mut ring);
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

/// One K or V tile to be loaded.
struct Load<'a> {
    p: &'a DecodeParams,
    tiling: Tiling,
    piece: &'a Piece,
    values: bool,
    cache: Cache,
    map: TensorMap,
    first_key: u32,
    /// Whether the kernel before this one may still be writing the page table.
    is_guess: bool,
}

impl<'a> Load<'a> {
    /// A piece's loads are numbered from zero, with K before V for each tile.
    #[inline(always)]
    fn new(
        p: &'a DecodeParams,
        tiling: Tiling,
        maps: TensorMaps,
        piece: &'a Piece,
        number: u32,
    ) -> Self {
        let values = number % 2 == 1;
        let (cache, map) = if values { (p.v, maps.v) } else { (p.k, maps.k) };
        Self {
            p,
            tiling,
            piece,
            values,
            cache,
            map,
            first_key: piece.first_key(tiling, number / 2),
            is_guess: false,
        }
    }

    #[inline(always)]
    fn suits_tma(&self) -> bool {
        (self.cache.box_keys != 0)
            & self.piece.sequence.visible.covers(self.first_key, self.tiling.keys)
    }

    #[inline(always)]
    fn tile(&self, vacancy: &Vacancy) -> Tile {
        Tile { address: vacancy.address, rows: self.tiling.keys, columns: self.tiling.dim }
    }

    /// The page that holds a visible `key`, and its row there. The page id is not to be trusted.
    #[inline(always)]
    fn locate(&self, key: u32) -> (u32, u32) {
        let (p, sequence) = (self.p, self.piece.rows.sequence);
        if p.page_table == 0 {
            return (sequence, key);
        }
        let (entry, row) = p.page_size.div_rem(key);
        let address =
            p.page_table + u64::from(sequence) * p.page_table_stride + u64::from(entry) * 4;
        // SAFETY: lengths are clamped to what a row of the table can hold.
        let page = unsafe {
            if self.is_guess { global::load_u32(address) } else { global::load_u32_cached(address) }
        };
        (page, row)
    }

    /// The row and column of this lane's box. Lanes past the last box get a row past the tile.
    #[inline(always)]
    fn own_box(&self) -> (u32, u32) {
        let (lane, panels) = (warp::lane(), self.tiling.dim / PANEL_COLUMNS);
        (lane / panels * self.cache.box_keys, lane % panels * PANEL_COLUMNS)
    }

    /// Where a box that starts at a visible key lies in the tensor map.
    #[inline(always)]
    fn corner(&self, row: u32, column: u32) -> [u32; 4] {
        let (page, token) = self.locate(self.first_key + row);
        [column, token, self.piece.rows.kv_head, page]
    }

    #[inline(always)]
    fn prefetch(&self) {
        let (row, column) = self.own_box();
        let visible = self.piece.sequence.visible.contains(self.first_key + row);
        if (self.cache.box_keys != 0) & (row < self.tiling.keys) & visible {
            // SAFETY: a cache with boxes has a map.
            unsafe { self.map.prefetch_box(self.corner(row, column)) };
        }
        warp::sync();
    }

    /// Loads by TMA, one box to a lane. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn boxes(&self, ring: &mut Ring, policy: CachePolicy) {
        let (row, column) = self.own_box();
        // Ask for the page before waiting, so that the answer is in when the slot comes free.
        // Lanes with no box ask too: a branch here would be joined with the one below, round the wait.
        let corner = self.corner(row % self.tiling.keys, column);
        let vacancy = ring.await_vacancy();
        let tile = self.tile(&vacancy);
        if row + column == 0 {
            vacancy.filled.arrive_expecting(tile.bytes());
        }
        if row < self.tiling.keys {
            // SAFETY: the slot is empty, and the lanes' boxes do not overlap.
            unsafe {
                self.map.load(
                    tile.address + tile.offset(row, column),
                    corner,
                    vacancy.filled,
                    policy,
                )
            };
        }
        warp::sync();
    }

    /// Gathers the visible rows. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn rows(&self, ring: &mut Ring) {
        let vacancy = ring.await_vacancy();
        let (tile, kv_head) = (self.tile(&vacancy), self.piece.rows.kv_head);
        for group in 0..math::opaque(tile.rows / warp::LANES) {
            let key = self.first_key + group * warp::LANES + warp::lane();
            let (page, token) = if self.piece.sequence.visible.contains(key) {
                self.locate(key)
            } else {
                (u32::MAX, 0)
            };
            let source =
                if page < self.p.pages { self.cache.tensor.at(page, token, kv_head) } else { 0 };
            // SAFETY: the slot is empty, and every source is a row of a page in the pool.
            unsafe { gather::rows(tile, group * warp::LANES, warp::LANES, source, self.cache.dim) };
        }
        vacancy.publish();
    }

    /// Loads from a transposed V, which is never paged.
    #[inline(always)]
    fn transposed(&self, ring: &mut Ring, policy: CachePolicy) {
        let vacancy = ring.await_vacancy();
        let tile =
            Tile { address: vacancy.address, rows: self.tiling.dim, columns: self.tiling.keys };
        let (v, rows) = (&self.p.v, self.piece.rows);
        if !self.suits_tma() {
            let (source, visible) =
                (v.tensor.at(rows.sequence, 0, rows.kv_head), self.piece.sequence.visible);
            // SAFETY: the slot is empty, and lengths are clamped to the length of a row.
            unsafe {
                gather::transposed(tile, source, v.tensor.row, v.dim, self.first_key, visible)
            };
            return vacancy.publish();
        }
        if warp::lane() == 0 {
            vacancy.filled.arrive_expecting(tile.bytes());
            for panel in 0..tile.panels() {
                let column = panel * PANEL_COLUMNS;
                let corner = [self.first_key + column, 0, rows.kv_head, rows.sequence];
                // SAFETY: the slot is empty.
                unsafe {
                    self.map.load(
                        tile.address + tile.offset(0, column),
                        corner,
                        vacancy.filled,
                        policy,
                    )
                };
            }
        }
        warp::sync();
    }
}
