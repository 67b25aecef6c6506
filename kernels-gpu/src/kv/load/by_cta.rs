//! How all the warps of a CTA load a tile together, by `cp.async`.
//!
//! These warps also compute, so every instruction counts. Eight threads have a *run* of neighbouring rows,
//! which lies within a box. Each finds its page by itself, once for both K and V, and with no branch, so that
//! ptxas can fit that work between the MMAs.

use core::hint::{cold_path, select_unpredictable};
use core::marker::PhantomData;

use fmha_abi::{Cache, MIN_BOX_KEYS, PANEL_BYTES};

use super::TileLoad;
use crate::arch::{cta, global, math, shared, warp};
use crate::kernel::Kernel;
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// So many threads copy one panel of a row.
const PANEL_THREADS: u32 = PANEL_BYTES / VECTOR_BYTES;

/// This thread's run of a KV tile.
pub struct Run<K> {
    /// Its first row in the tile, and the thread's first byte there.
    corner: [u32; 2],
    /// That byte's address in K and in V.
    sources: [u64; 2],
    /// A bit for each row that is to be read. Hidden keys, and those of a page outside the pool, become zeros.
    live_rows: u32,
    /// A cache without boxes has no runs either, and is gathered.
    exists: bool,
    kernel: PhantomData<K>,
}

impl<K: Kernel> Run<K> {
    /// Rows in a run, and its threads. Where a tile has few rows, those share the panels of one.
    const ROWS: u32 = (K::CONFIG.keys * PANEL_THREADS).div_ceil(K::CONFIG.threads);
    const THREADS: u32 = K::CONFIG.threads * Self::ROWS / K::CONFIG.keys;

    /// Before any tile.
    pub fn new() -> Self {
        const { assert!(MIN_BOX_KEYS.is_multiple_of(Self::ROWS)) };
        let thread = cta::thread();
        let [row, vector] = [thread / Self::THREADS, thread % Self::THREADS].map(warp::keep);
        let corner = [
            row % (K::CONFIG.keys / Self::ROWS) * Self::ROWS,
            vector % Self::THREADS * VECTOR_BYTES,
        ];
        Self { corner, sources: [0; 2], live_rows: 0, exists: false, kernel: PhantomData }
    }

    /// Looks it up in the tile of these `keys`, if that `is_wanted`.
    pub fn find(&mut self, keys: TileLoad<K>, is_wanted: bool) {
        let TileLoad { params, rows, paging, .. } = keys;
        let has_boxes = (params.k.box_keys != 0) & (params.v.box_keys != 0);
        self.exists = is_wanted & has_boxes;

        let (key, is_paged) = (keys.key(self.corner[0]), paging.table != 0);
        let (entry, row) = keys.entry(key);
        // SAFETY: the sequence has that key, and spans are clamped to what the table holds.
        let page =
            unsafe { global::load_if::<32>(is_paged & (key < keys.keys.span().count), entry) };
        let (page, token) = select_unpredictable(is_paged, (page, row), keys.locate_unpaged(key));
        self.live_rows = if page < paging.pages { keys.keys.visible().bits(key) } else { 0 };
        let source = |cache: &Cache| {
            cache.tensor.at(page, token, rows.kv_head()) + u64::from(self.corner[1])
        };
        self.sources = [&params.k, &params.v].map(|cache| math::opaque_address(source(cache)));
    }

    /// Starts this thread's part of filling `tile` with the `keys` that were last found, if they were wanted.
    ///
    /// # Safety
    /// Both arguments are those of [`Self::find`].
    pub unsafe fn start_k<S: Shape>(
        &self,
        keys: TileLoad<K>,
        is_wanted: bool,
        tile: &mut SharedTile<S>,
    ) {
        // SAFETY: the caller's promise.
        unsafe { self.start(keys, is_wanted, self.sources[0], tile) }
    }

    /// The same for their `values`.
    ///
    /// # Safety
    /// The keys that were last found are theirs, and were wanted.
    pub unsafe fn start_v<S: Shape>(&self, values: TileLoad<K>, tile: &mut SharedTile<S>) {
        // SAFETY: the caller's promise.
        unsafe { self.start(values, true, self.sources[1], tile) }
    }

    /// # Safety
    /// `from` is the source that was found for this `load`.
    unsafe fn start<S: Shape>(
        &self,
        load: TileLoad<K>,
        is_wanted: bool,
        mut from: u64,
        tile: &mut SharedTile<S>,
    ) {
        let [first_row, own_byte] = self.corner;
        for row in 0..Self::ROWS {
            let room = load.cache.row_bytes.saturating_sub(own_byte);
            let room = math::opaque(if self.live_rows >> row & 1 != 0 { room } else { 0 });
            for byte in (0..S::ROW_BYTES).step_by((Self::THREADS * VECTOR_BYTES) as usize) {
                let to = tile.swizzled(first_row + row, own_byte) + tile.offset(0, byte);
                let is_live = byte < room;
                // SAFETY: a live row lies within a page of the pool, and `to` within the tile.
                unsafe { shared::copy_async_if(self.exists, is_live, to, from + u64::from(byte)) };
            }
            from += load.cache.tensor.row;
        }
        if is_wanted & !self.exists {
            cold_path();
            load.gather(tile, load.early_slots());
        }
    }
}
