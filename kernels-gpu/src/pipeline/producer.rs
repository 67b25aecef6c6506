//! The producer role: four warps that take turns to load K and V tiles into the ring.
//!
//! TMA loads a tile whose keys are all visible. It can only take whole boxes, and hidden slots may
//! hold NaN, so the tiles at the edges are gathered; so is a cache that TMA cannot describe.

use core::ops::Range;

use fmha_abi::{Cache, DecodeParams, PANEL_COLUMNS, Tiling};

use super::gather;
use super::ring::Ring;
use super::tile::Tile;
use crate::attention::rows::Rows;
use crate::attention::schedule::Schedule;
use crate::attention::visible::Visible;
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{block, global, math, shared, warp};
use crate::variant::Variant;

/// The tensor maps of the cache.
#[derive(Clone, Copy)]
pub struct TensorMaps {
    /// Over column, token, head and page.
    pub k: TensorMap,
    /// Likewise; if V is transposed, over token, column, head and sequence.
    pub v: TensorMap,
}

/// Runs producer warp `turn`, 0 to 3. Even warps load K and odd ones V, each for every other tile.
#[inline(always)]
pub fn produce<V: Variant>(p: &DecodeParams, maps: TensorMaps, mut ring: Ring, turn: u32) {
    let (tiling, values) = (V::TILING, turn % 2 == 1);
    let (cache, map) = if values { (p.v, maps.v) } else { (p.k, maps.k) };
    let policy =
        if p.flags & 1 == 0 { CachePolicy::evict_first() } else { CachePolicy::evict_normal() };
    ring.skip(turn);
    let mut loader = Loader { p, tiling, cache, map, policy, ring };
    let transposed = V::V_TRANSPOSED && values;

    // While the kernel before this one ends, memory is idle, so have L2 fetch the first tiles. That
    // kernel may yet change the lengths, the table or the cache. Then the guess is wasted, no more.
    if cache.box_keys != 0 && !transposed {
        // SAFETY: a cache with boxes has a map.
        unsafe { map.prefetch() };
        if p.prefetched_tiles != 0 {
            for_every_other_tile(
                p,
                tiling,
                turn / 2..p.prefetched_tiles,
                #[inline(always)]
                |rows, first_key, visible| {
                    loader.prefetch_boxes(rows, first_key, visible);
                },
            );
        }
    }
    block::await_earlier_kernels();

    if transposed {
        for_every_other_tile(
            p,
            tiling,
            turn / 2..u32::MAX,
            #[inline(always)]
            |rows, first_key, visible| {
                loader.load_transposed(rows, first_key, visible);
            },
        );
    } else {
        for_every_other_tile(
            p,
            tiling,
            turn / 2..u32::MAX,
            #[inline(always)]
            |rows, first_key, visible| {
                if loader.suits_tma(first_key, visible) {
                    loader.load_boxes(rows, first_key, visible);
                } else {
                    loader.load_rows(rows, first_key, visible);
                }
            },
        );
    }
    block::let_next_kernel_start();
    shared::await_copies();
}

/// Numbers the block's tiles through all its pieces, and visits every other one of those `wanted`.
#[inline(always)]
fn for_every_other_tile(
    p: &DecodeParams,
    tiling: Tiling,
    mut wanted: Range<u32>,
    mut visit: impl FnMut(Rows, u32, Visible),
) {
    for piece in Schedule::new(p, tiling.keys) {
        let count = piece.tiles.end.saturating_sub(piece.tiles.start);
        while wanted.start < count.min(wanted.end) {
            let first_key = piece.sequence.tiles.first_key(piece.tiles.start + wanted.start);
            visit(piece.rows, first_key, piece.sequence.visible);
            wanted.start += 2;
        }
        if wanted.is_empty() {
            return;
        }
        wanted = wanted.start - count..wanted.end - count;
    }
}

struct Loader<'a> {
    p: &'a DecodeParams,
    tiling: Tiling,
    cache: Cache,
    map: TensorMap,
    policy: CachePolicy,
    ring: Ring<'a>,
}

impl Loader<'_> {
    #[inline(always)]
    fn suits_tma(&self, first_key: u32, visible: Visible) -> bool {
        (self.cache.box_keys != 0) & visible.covers(first_key, self.tiling.keys)
    }

    /// The page that holds a visible `key`, and its row there. The page id is not to be trusted.
    #[inline(always)]
    fn locate(&self, sequence: u32, key: u32) -> (u32, u32) {
        let p = self.p;
        if p.page_table == 0 {
            return (sequence, key);
        }
        let (entry, row) = p.page_size.div_rem(key);
        let table = p.page_table + u64::from(sequence) * p.page_table_stride;
        // SAFETY: lengths are clamped to what a row of the table can hold.
        (unsafe { global::load_u32(table + u64::from(entry) * 4) }, row)
    }

    /// This lane's box of a tile, if it has one that starts at a visible key: the row and column
    /// where it belongs, and its corner in the tensor map.
    #[inline(always)]
    fn own_box(
        &self,
        rows: Rows,
        first_key: u32,
        visible: Visible,
    ) -> Option<(u32, u32, [u32; 4])> {
        let (lane, panels) = (warp::lane(), self.tiling.dim / PANEL_COLUMNS);
        let (row, column) = (lane / panels * self.cache.box_keys, lane % panels * PANEL_COLUMNS);
        if (row >= self.tiling.keys) | !visible.contains(first_key + row) {
            return None;
        }
        let (page, token) = self.locate(rows.sequence, first_key + row);
        Some((row, column, [column, token, rows.kv_head, page]))
    }

    #[inline(always)]
    fn prefetch_boxes(&self, rows: Rows, first_key: u32, visible: Visible) {
        if let Some((_, _, corner)) = self.own_box(rows, first_key, visible) {
            // SAFETY: a cache with boxes has a map.
            unsafe { self.map.prefetch_box(corner) };
        }
        warp::sync();
    }

    /// Loads a tile by TMA, one box to a lane. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn load_boxes(&mut self, rows: Rows, first_key: u32, visible: Visible) {
        // Ask for the page before waiting, so that the answer is in when the slot comes free.
        let own_box = self.own_box(rows, first_key, visible);
        let vacancy = self.ring.await_vacancy();
        let tile =
            Tile { address: vacancy.address, rows: self.tiling.keys, columns: self.tiling.dim };
        if warp::lane() == 0 {
            vacancy.filled.arrive_expecting(tile.bytes());
        }
        if let Some((row, column, corner)) = own_box {
            // SAFETY: the slot is empty, and the lanes' boxes do not overlap.
            unsafe {
                self.map.load(
                    tile.address + tile.offset(row, column),
                    corner,
                    vacancy.filled,
                    self.policy,
                )
            };
        }
        warp::sync();
    }

    /// Gathers the visible rows of a tile. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn load_rows(&mut self, rows: Rows, first_key: u32, visible: Visible) {
        let vacancy = self.ring.await_vacancy();
        let tile =
            Tile { address: vacancy.address, rows: self.tiling.keys, columns: self.tiling.dim };
        for group in 0..math::opaque(tile.rows / warp::LANES) {
            let key = first_key + group * warp::LANES + warp::lane();
            let (page, token) =
                if visible.contains(key) { self.locate(rows.sequence, key) } else { (u32::MAX, 0) };
            let source = if page < self.p.pages {
                self.cache.tensor.at(page, token, rows.kv_head)
            } else {
                0
            };
            // SAFETY: the slot is empty, and every source is a row of a page in the pool.
            unsafe { gather::rows(tile, group * warp::LANES, warp::LANES, source, self.cache.dim) };
        }
        vacancy.filled.hold_for_copies();
        warp::sync();
        vacancy.filled.arrive_if(warp::lane() == 0);
    }

    /// Loads a tile of a transposed V, which is never paged.
    #[inline(always)]
    fn load_transposed(&mut self, rows: Rows, first_key: u32, visible: Visible) {
        let vacancy = self.ring.await_vacancy();
        let tile =
            Tile { address: vacancy.address, rows: self.tiling.dim, columns: self.tiling.keys };
        if !self.suits_tma(first_key, visible) {
            let v = &self.cache.tensor;
            let source = v.at(rows.sequence, 0, rows.kv_head);
            // SAFETY: the slot is empty, and lengths are clamped to the length of a row.
            unsafe { gather::transposed(tile, source, v.row, self.cache.dim, first_key, visible) };
            warp::sync();
            vacancy.filled.arrive_if(warp::lane() == 0);
        } else if warp::lane() == 0 {
            vacancy.filled.arrive_expecting(tile.bytes());
            for panel in 0..tile.panels() {
                let column = panel * PANEL_COLUMNS;
                let corner = [first_key + column, 0, rows.kv_head, rows.sequence];
                // SAFETY: the slot is empty.
                unsafe {
                    self.map.load(
                        tile.address + tile.offset(0, column),
                        corner,
                        vacancy.filled,
                        self.policy,
                    )
                };
            }
        }
        warp::sync();
    }
}
