//! How a warp loads one tile of K or V.
//!
//! TMA loads a tile whose keys are all visible. It can only take whole boxes, and hidden slots may
//! hold NaN, so the tiles at the edges are gathered; so are listed keys, and a cache that
//! TMA cannot describe.

use core::hint::select_unpredictable;

use fmha_abi::{Cache, PANEL_COLUMNS, Paging, Params, SLAB_COLUMNS, Storage, Tiling};

use super::gather;
use super::ring::{Ring, Stage, Vacancy};
use super::tile::Tile;
use crate::attention::sparse::{NO_KEY, Part};
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{global, math, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

/// A kernel's tensor maps.
#[derive(Clone, Copy)]
pub struct TensorMaps {
    /// Over column, token, head and page.
    pub k: TensorMap,
    /// Likewise; if V is transposed, over token, column, head and sequence.
    pub v: TensorMap,
    /// As for K.
    pub compressed: TensorMap,
    /// Over column, head, token and sequence.
    pub q: TensorMap,
}

impl TensorMaps {
    /// Fetches those of K and V ahead of their first use.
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

/// Waits for the next tile, for tensor cores that read it by themselves. Unless all its keys are visible
/// (`whole`) it may have come by ordinary writes, which they see only after a fence. Prefill's loaders
/// have made that.
#[inline(always)]
pub fn await_tile_for_tensor_cores(
    p: &Params,
    tiling: Tiling,
    ring: &mut Ring,
    whole: bool,
) -> Stage {
    let stage = ring.await_stage();
    let pool_is_gathered =
        tiling.sparse & (p.compressed_slots != 0) & (p.compressed.cache.box_keys == 0);
    let is_gathered = !whole | (p.k.box_keys == 0) | (p.v.box_keys == 0) | pool_is_gathered;
    if !tiling.is_prefill() && is_gathered {
        shared::fence_async_proxy();
    }
    stage
}

/// One K or V tile to be loaded, or a slab of one.
#[derive(Clone, Copy)]
pub struct Load<'a> {
    p: &'a Params,
    piece: &'a Piece,
    tiling: Tiling,
    part: Part,
    cache: Cache,
    paging: Paging,
    map: TensorMap,
    first_slot: u32,
    first_column: u32,
    columns: u32,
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
        let first_slot = piece.first_key(tiling, index);
        let part = Part::of(p, tiling, first_slot);
        let (cache, paging, map) = match part.is_compressed {
            true => (p.compressed.cache, p.compressed.paging, maps.compressed),
            false => (p.k, p.paging, maps.k),
        };
        let (first_column, columns, is_guess) = (0, tiling.words(tiling.dim), false);
        Self {
            p,
            piece,
            tiling,
            part,
            cache,
            paging,
            map,
            first_slot,
            first_column,
            columns,
            is_guess,
        }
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
        let keys = Self {
            columns: tiling.words(tiling.value_dim),
            ..Self::keys(p, tiling, maps, piece, index)
        };
        if keys.part.is_compressed { keys } else { Self { cache: p.v, map: maps.v, ..keys } }
    }

    /// One slab of it. V's is filled with zeros to the width of K's, so that one code loads both.
    #[inline(always)]
    pub fn slab(self, slab: u32) -> Self {
        Self { first_column: slab * SLAB_COLUMNS, columns: self.tiling.slab_columns(slab), ..self }
    }

    /// Waits for the ring's next slot, and starts filling it.
    #[inline(always)]
    pub fn start<V: Variant>(&self, ring: &mut Ring, policy: CachePolicy) {
        if self.suits_tma() { self.boxes(ring, policy) } else { self.rows::<V>(ring) }
    }

    #[inline(always)]
    fn suits_tma(&self) -> bool {
        (self.cache.box_keys != 0)
            & self.piece.sequence.visible.covers(self.first_slot, self.tiling.keys)
    }

    #[inline(always)]
    fn tile(&self, vacancy: &Vacancy) -> Tile {
        Tile { address: vacancy.address, rows: self.tiling.keys, columns: self.columns }
    }

    /// The words of a row that come before the first column to be loaded.
    #[inline(always)]
    fn first_word(&self) -> u32 {
        let is_widened = self.tiling.storage == Storage::Widened && self.p.cache_is_e4m3 != 0;
        self.first_column >> u32::from(is_widened)
    }

    /// Those from there on.
    #[inline(always)]
    fn live_words(&self) -> u32 {
        self.cache.words.saturating_sub(self.first_word())
    }

    /// The key in a row of a tile that is not listed.
    #[inline(always)]
    fn key(&self, row: u32) -> u32 {
        self.first_slot - self.part.origin + row
    }

    /// That key if it is visible.
    #[inline(always)]
    fn visible_key(&self, row: u32) -> u32 {
        if self.piece.sequence.visible.contains(self.first_slot + row) {
            self.key(row)
        } else {
            NO_KEY
        }
    }

    /// The page that holds a visible `key`, and its row there. The page id is not to be trusted.
    #[inline(always)]
    fn locate(&self, key: u32) -> (u32, u32) {
        let (paging, sequence) = (&self.paging, self.piece.rows.sequence);
        if paging.table == 0 {
            // A packed cache is one page.
            let is_packed = self.p.keys.offsets != 0 && !self.part.is_compressed;
            return if is_packed {
                (0, self.piece.sequence.keys.start + key)
            } else {
                (sequence, key)
            };
        }
        let (entry, row) = paging.page_size.div_rem(key);
        let address =
            paging.table + u64::from(sequence) * paging.table_stride + u64::from(entry) * 4;
        // SAFETY: lengths are clamped to what a row of the table can hold.
        let page = unsafe {
            if self.is_guess { global::load_u32(address) } else { global::load_u32_cached(address) }
        };
        (page, row)
    }

    /// Where the columns of `key` lie, or zero if there is no such key or its page is outside the pool.
    #[inline(always)]
    fn source(&self, key: u32) -> u64 {
        let (page, token) = if key != NO_KEY { self.locate(key) } else { (u32::MAX, 0) };
        if page < self.paging.pages {
            self.cache.tensor.at(page, token, self.piece.rows.kv_head)
                + u64::from(self.first_word()) * 2
        } else {
            0
        }
    }

    /// Has L2 fetch the tile, as the page table stands before the previous kernel has ended.
    #[inline(always)]
    pub fn prefetch(mut self) {
        self.is_guess = true;
        let (lane, panels) = (warp::lane(), self.columns.div_ceil(PANEL_COLUMNS));
        let (row, column) = (lane / panels * self.cache.box_keys, lane % panels * PANEL_COLUMNS);
        let visible = self.piece.sequence.visible.contains(self.first_slot + row);
        if (self.cache.box_keys != 0) & (row < self.tiling.keys) & visible {
            let (page, token) = self.locate(self.key(row));
            let corner = [self.first_column + column, token, self.piece.rows.kv_head, page];
            // SAFETY: a cache with boxes has a map.
            unsafe { self.map.prefetch_box(corner) };
        }
        warp::sync();
    }

    /// Loads by TMA. A page outside the pool arrives as zeros, and the validator finds it.
    #[inline(always)]
    fn boxes(&self, ring: &mut Ring, policy: CachePolicy) {
        // Each lane asks for the page of one box before the wait, so the answers are in after it.
        let own_row = (warp::lane() * self.cache.box_keys).min(self.tiling.keys - 1);
        let (page, token) = self.locate(self.key(own_row));

        let vacancy = ring.await_vacancy();
        let tile = self.tile(&vacancy);
        vacancy.filled.arrive_expecting_if(warp::elect(), tile.bytes());
        let (mut lane, mut row) = (0, 0);
        while row < tile.rows {
            math::keep_rolled();
            let (page, token) = (warp::from_lane(page, lane), warp::from_lane(token, lane));
            for column in (0..tile.columns).step_by(PANEL_COLUMNS as usize) {
                let corner = [self.first_column + column, token, self.piece.rows.kv_head, page];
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

    /// Gathers the visible rows, likewise.
    #[inline(always)]
    fn rows<V: Variant>(&self, ring: &mut Ring) {
        // A list and a page table are two loads in a row, so a sparse kernel makes them before the wait.
        let early = if self.tiling.sparse { self.sources() } else { [0; 2] };
        let vacancy = ring.await_vacancy();
        let source = #[inline(always)]
        |row| match self.tiling.sparse {
            true => select_unpredictable(row < warp::LANES, early[0], early[1]),
            false => self.source(self.visible_key(row)),
        };
        let (tile, is_e4m3) = (self.tile(&vacancy), self.p.cache_is_e4m3);
        // SAFETY: every source is a row of a page in the pool.
        unsafe { gather::fill::<V>(vacancy, tile, self.live_words(), is_e4m3, source) };
    }

    /// The sources of this lane's two rows in a sparse kernel's tile.
    #[inline(always)]
    fn sources(&self) -> [u64; 2] {
        let keys = if self.part.is_listed() {
            self.part.picks(self.piece.own_rows(self.p, self.tiling), self.first_slot)
        } else {
            [self.visible_key(warp::lane()), self.visible_key(warp::lane() + warp::LANES)]
        };
        let sources = [self.source(keys[0]), self.source(keys[1])];
        warp::sync();
        sources
    }

    /// [`Self::start`] for a transposed V, which is always dense.
    #[inline(always)]
    pub fn start_transposed(&self, ring: &mut Ring, policy: CachePolicy) {
        let vacancy = ring.await_vacancy();
        let tile = Tile { address: vacancy.address, rows: self.columns, columns: self.tiling.keys };
        let (v, rows) = (&self.p.v.tensor, self.piece.rows);
        if !self.suits_tma() {
            let source = v.at(rows.sequence, self.first_column, rows.kv_head);
            let visible = self.piece.sequence.visible;
            // SAFETY: the slot is empty, and lengths are clamped to the length of a row.
            unsafe {
                gather::transposed(tile, source, v.row, self.live_words(), self.first_slot, visible)
            };
            return vacancy.publish(self.tiling);
        }
        vacancy.filled.arrive_expecting_if(warp::elect(), tile.bytes());
        for column in (0..tile.columns).step_by(PANEL_COLUMNS as usize) {
            let corner = [self.first_slot + column, self.first_column, rows.kv_head, rows.sequence];
            // SAFETY: the slot is empty.
            unsafe {
                self.map.load(tile.address + tile.offset(0, column), corner, vacancy.filled, policy)
            };
        }
    }
}
