//! How a warp loads one tile of K or V.
//!
//! TMA loads a tile whose keys are all visible. It can only take whole boxes, and hidden slots may
//! hold NaN, so the tiles at the edges are gathered; so is a cache that TMA cannot describe.

use fmha_abi::{Cache, PANEL_COLUMNS, Params, Tiling};

use super::gather;
use super::ring::{Ring, Stage, Vacancy};
use super::tile::Tile;
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{global, math, shared, warp};
use crate::schedule::Piece;

/// The tensor maps of the cache.
#[derive(Clone, Copy)]
pub struct TensorMaps {
    /// Over column, token, head and page.
    pub k: TensorMap,
    /// Likewise; if V is transposed, over token, column, head and sequence.
    pub v: TensorMap,
}

impl TensorMaps {
    /// Fetches them ahead of their first use.
    #[inline(always)]
    pub fn prefetch(self, p: &Params) {
        for (cache, map) in [(&p.k, self.k), (&p.v, self.v)] {
            if cache.box_keys != 0 {
                // SAFETY: a cache with boxes has a map.
                unsafe { map.prefetch() };
            }
        }
    }
}

/// Waits for decode's next tile, for tensor cores that read it by themselves. Unless all its keys are
/// visible (`whole`) it may have come by ordinary writes, which they see only after a fence.
#[inline(always)]
pub fn await_tile_for_tensor_cores(p: &Params, ring: &mut Ring, whole: bool) -> Stage {
    let stage = ring.await_stage();
    if !whole | (p.k.box_keys == 0) | (p.v.box_keys == 0) {
        shared::fence_async_proxy();
    }
    stage
}

/// One K or V tile to be loaded.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    p: &'a Params,
    piece: &'a Piece,
    cache: Cache,
    map: TensorMap,
    tiling: Tiling,
    columns: u32,
    first_key: u32,
    /// Whether the kernel before this one may still be writing the page table.
    is_guess: bool,
}

impl<'a> Load<'a> {
    /// The keys of a piece's tile `index`.
    #[inline(always)]
    pub fn keys(
        p: &'a Params,
        tiling: Tiling,
        maps: TensorMaps,
        piece: &'a Piece,
        index: u32,
    ) -> Self {
        let (columns, first_key) = (tiling.dim, piece.first_key(tiling, index));
        Self { p, piece, cache: p.k, map: maps.k, tiling, columns, first_key, is_guess: false }
    }

    /// Its values.
    #[inline(always)]
    pub fn values(
        p: &'a Params,
        tiling: Tiling,
        maps: TensorMaps,
        piece: &'a Piece,
        index: u32,
    ) -> Self {
        Self {
            cache: p.v,
            map: maps.v,
            columns: tiling.value_dim,
            ..Self::keys(p, tiling, maps, piece, index)
        }
    }

    /// Waits for the ring's next slot, and starts filling it.
    #[inline(always)]
    pub fn start(&self, ring: &mut Ring, policy: CachePolicy) {
        if self.suits_tma() { self.boxes(ring, policy) } else { self.rows(ring) }
    }

    #[inline(always)]
    fn suits_tma(&self) -> bool {
        (self.cache.box_keys != 0)
            & self.piece.sequence.visible.covers(self.first_key, self.tiling.keys)
    }

    #[inline(always)]
    fn tile(&self, vacancy: &Vacancy) -> Tile {
        Tile { address: vacancy.address, rows: self.tiling.keys, columns: self.columns }
    }

    /// The page that holds a visible `key`, and its row there. The page id is not to be trusted.
    #[inline(always)]
    fn locate(&self, key: u32) -> (u32, u32) {
        let (p, sequence) = (self.p, self.piece.rows.sequence);
        if p.page_table == 0 {
            // A packed cache is one page.
            let page = if p.keys.offsets == 0 { sequence } else { 0 };
            return (page, self.piece.sequence.keys.start + key);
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

    /// Has L2 fetch the tile, as the page table stands before the previous kernel has ended.
    #[inline(always)]
    pub fn prefetch(mut self) {
        self.is_guess = true;
        let (lane, panels) = (warp::lane(), self.columns / PANEL_COLUMNS);
        let (row, column) = (lane / panels * self.cache.box_keys, lane % panels * PANEL_COLUMNS);
        let visible = self.piece.sequence.visible.contains(self.first_key + row);
        if (self.cache.box_keys != 0) & (row < self.tiling.keys) & visible {
            let (page, token) = self.locate(self.first_key + row);
            // SAFETY: a cache with boxes has a map.
            unsafe { self.map.prefetch_box([column, token, self.piece.rows.kv_head, page]) };
        }
        warp::sync();
    }

    /// Loads by TMA. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn boxes(&self, ring: &mut Ring, policy: CachePolicy) {
        // Each lane asks for the page of one box before the wait, so the answers are in after it.
        let own_row = (warp::lane() * self.cache.box_keys).min(self.tiling.keys - 1);
        let (page, token) = self.locate(self.first_key + own_row);
        let vacancy = ring.await_vacancy();
        let tile = self.tile(&vacancy);
        vacancy.filled.arrive_expecting_if(warp::elect(), tile.bytes());
        let (mut lane, mut row) = (0, 0);
        while row < tile.rows {
            math::keep_rolled();
            let (page, token) = (warp::from_lane(page, lane), warp::from_lane(token, lane));
            for column in (0..tile.columns).step_by(PANEL_COLUMNS as usize) {
                let corner = [column, token, self.piece.rows.kv_head, page];
                // SAFETY: the slot is empty, and the boxes do not overlap.
                unsafe {
                    self.map.load(
                        tile.address + tile.offset(row, column),
                        corner,
                        vacancy.filled,
                        policy,
                    )
                };
            }
            (lane, row) = (lane + 1, row + self.cache.box_keys);
        }
    }

    /// Gathers the visible rows. A page outside the pool arrives as zeros.
    #[inline(always)]
    fn rows(&self, ring: &mut Ring) {
        let vacancy = ring.await_vacancy();
        let source = #[inline(always)]
        |row| {
            let key = self.first_key + row;
            let (page, token) = if self.piece.sequence.visible.contains(key) {
                self.locate(key)
            } else {
                (u32::MAX, 0)
            };
            if page < self.p.pages {
                self.cache.tensor.at(page, token, self.piece.rows.kv_head)
            } else {
                0
            }
        };
        // SAFETY: the slot is empty, and every source is a row of a page in the pool.
        unsafe { gather::rows(self.tiling, self.tile(&vacancy), self.cache.dim, source) };
        vacancy.publish(self.tiling);
    }

    /// [`Self::start`] for a transposed V, which is always dense.
    #[inline(always)]
    pub fn start_transposed(&self, ring: &mut Ring, policy: CachePolicy) {
        let vacancy = ring.await_vacancy();
        let tile = Tile { address: vacancy.address, rows: self.columns, columns: self.tiling.keys };
        let (v, rows) = (&self.p.v, self.piece.rows);
        if !self.suits_tma() {
            let (source, visible) =
                (v.tensor.at(rows.sequence, 0, rows.kv_head), self.piece.sequence.visible);
            // SAFETY: the slot is empty, and lengths are clamped to the length of a row.
            unsafe {
                gather::transposed(tile, source, v.tensor.row, v.dim, self.first_key, visible)
            };
            return vacancy.publish(self.tiling);
        }
        vacancy.filled.arrive_expecting_if(warp::elect(), tile.bytes());
        for column in (0..tile.columns).step_by(PANEL_COLUMNS as usize) {
            let corner = [self.first_key + column, 0, rows.kv_head, rows.sequence];
            // SAFETY: the slot is empty.
            unsafe {
                self.map.load(tile.address + tile.offset(0, column), corner, vacancy.filled, policy)
            };
        }
    }
}
