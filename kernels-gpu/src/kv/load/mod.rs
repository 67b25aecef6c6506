//! Where the rows of one tile of K or V lie, and how they are gathered.
//!
//! Hidden keys may hold NaN, and must arrive as zeros. So a load warp takes a tile in boxes only if all its keys are
//! visible, and gathers those at the edges row by row. Listed keys, and a cache that has no boxes, are always gathered.

#[cfg(feature = "sm80")]
mod by_cta;
mod by_warp;

use core::hint::select_unpredictable;
use core::marker::PhantomData;

use fmha_abi::{Cache, Paging};

#[cfg(feature = "sm80")]
pub use self::by_cta::Run;
pub use self::by_warp::*;
use super::format::{CacheFormat, Half, with_format};
use super::gather::transpose;
use super::paging::{SequenceKeys, entry_address, page_without_table};
use super::tiles::slab_start;
use super::top_k::Pool;
use crate::arch::tma::TensorMap;
use crate::arch::{global, warp};
use crate::attention::mask::NO_KEY;
use crate::attention::pack_gqa::RowBlock;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::tile::{Shape, SharedTile};

/// Starts filling a tile from rows of the format with this code.
///
/// # Safety
/// As for [`CacheFormat::load`].
pub(super) unsafe fn gather<K: Kernel, S: Shape>(
    tile: &mut SharedTile<S>,
    format: u32,
    row_bytes: u32,
    source: impl Fn(u32) -> u64,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match K::CONFIG.format {
            // The kernel takes the bytes as they are.
            Some(_) => Half::load::<K, S>(tile, row_bytes, source),
            None => with_format!(format, F => F::load::<K, S>(tile, row_bytes, source)),
        }
    }
}

/// One K or V tile to be loaded, or a slab of one.
#[derive(Clone, Copy)]
pub struct TileLoad<'a, K> {
    params: &'a Params,
    rows: RowBlock,
    keys: &'a SequenceKeys,
    pool: Pool,
    cache: Cache,
    paging: Paging,
    map: TensorMap,
    first_column: u32,
    /// Where the slab starts in a row of the whole tile.
    first_byte: u32,
    /// Whether it is of a V that has to be turned round.
    is_transposed: bool,
    kernel: PhantomData<K>,
}

impl<'a, K: Kernel> TileLoad<'a, K> {
    /// The keys behind the columns of S from `first_column` on.
    pub fn keys(
        params: &'a Params,
        maps: TensorMaps,
        rows: RowBlock,
        keys: &'a SequenceKeys,
        first_column: u32,
    ) -> Self {
        let pool = Pool::of::<K>(params, first_column);
        let (cache, paging, map) = match pool.is_compressed {
            true => (params.compressed.cache, params.compressed.paging, maps.compressed),
            false => (params.k, params.paging, maps.k),
        };
        let (first_byte, is_transposed, kernel) = (0, false, PhantomData);
        Self {
            params,
            rows,
            keys,
            pool,
            cache,
            paging,
            map,
            first_column,
            first_byte,
            is_transposed,
            kernel,
        }
    }

    /// Their values. A compressed entry is both.
    pub fn values(self, maps: TensorMaps) -> Self {
        if self.pool.is_compressed {
            self
        } else {
            let is_transposed = K::CONFIG.transposes_v && self.params.transposes_v != 0;
            Self { cache: self.params.v, map: maps.v, is_transposed, ..self }
        }
    }

    /// One slab of it.
    pub fn slab(self, slab: u32) -> Self {
        Self { first_byte: slab_start(slab), ..self }
    }

    /// The bytes of a row in global memory that come before the slab.
    fn skipped_bytes(&self) -> u32 {
        match K::CONFIG.format {
            Some(_) => self.first_byte,
            None => with_format!(self.params.cache_format, F => self.first_byte * F::BITS / 16),
        }
    }

    /// Those from there on.
    fn live_bytes(&self) -> u32 {
        self.cache.row_bytes.saturating_sub(self.skipped_bytes())
    }

    /// The key in a row of a tile that is not listed.
    fn key(&self, row: u32) -> u32 {
        self.first_column - self.pool.origin + row
    }

    /// That key if it is visible.
    fn visible_key(&self, row: u32) -> u32 {
        if self.keys.visible().contains(self.first_column + row) { self.key(row) } else { NO_KEY }
    }

    /// The page that holds a visible `key`, and its row there. The page id is not to be trusted.
    fn locate(&self, key: u32) -> (u32, u32) {
        if self.paging.table == 0 {
            return self.locate_unpaged(key);
        }
        let (address, row) = self.entry(key);
        // SAFETY: spans are clamped to what the table holds.
        (unsafe { global::load_u32_cached(address) }, row)
    }

    /// The address of the page table's entry for `key`, and its row in that page.
    fn entry(&self, key: u32) -> (u64, u32) {
        let (entry, row) = self.paging.page_size.div_rem(self.pool.place(self.keys, key));
        (entry_address(&self.paging, self.rows.sequence(), entry), row)
    }

    /// [`Self::locate`] in a cache with no page table.
    fn locate_unpaged(&self, key: u32) -> (u32, u32) {
        (page_without_table(&self.paging, self.rows.sequence()), self.pool.place(self.keys, key))
    }

    /// Where the slab of `key` lies, or zero if there is no such key or its page is outside the pool.
    fn source(&self, key: u32) -> u64 {
        let (page, token) = if key != NO_KEY { self.locate(key) } else { (u32::MAX, 0) };
        if page < self.paging.pages {
            self.cache.tensor.at(page, token, self.rows.kv_head()) + u64::from(self.skipped_bytes())
        } else {
            0
        }
    }

    /// Starts gathering the tile. A sparse kernel has looked up its [sources](Self::early_sources).
    fn gather<S: Shape>(&self, tile: &mut SharedTile<S>, early: [u64; 2]) {
        if self.is_transposed {
            let v = &self.cache.tensor;
            let (source, rows) =
                (v.at(self.rows.sequence(), 0, self.rows.kv_head()), self.live_bytes() / 2);
            // SAFETY: a transposed V is dense, and lengths are clamped to the length of a row.
            return unsafe {
                transpose::<K, S>(tile, source, v.row, rows, self.first_column, self.keys.visible())
            };
        }
        let source = |row| match K::CONFIG.sparse {
            true => select_unpredictable(row < warp::LANES, early[0], early[1]),
            false => self.source(self.visible_key(row)),
        };
        // SAFETY: every source is a row of a page in the pool.
        unsafe { gather::<K, S>(tile, self.params.cache_format, self.live_bytes(), source) };
    }

    /// The sources of this lane's two rows in a sparse kernel's tile. A list and a page table are two loads
    /// in a row, so they are best made before the wait for a stage.
    fn early_sources(&self) -> [u64; 2] {
        if !K::CONFIG.sparse {
            return [0; 2];
        }
        let keys = if self.pool.is_listed() {
            self.pool
                .read_list(self.keys.thread_rows::<K>(self.params, self.rows), self.first_column)
        } else {
            // Past a short tile's end, columns may be those of the other pool.
            let is_in_tile = |row| K::CONFIG.keys >= 2 * warp::LANES || row < K::CONFIG.keys;
            let key = |row| if is_in_tile(row) { self.visible_key(row) } else { NO_KEY };
            [key(warp::lane()), key(warp::lane() + warp::LANES)]
        };
        let sources = [self.source(keys[0]), self.source(keys[1])];
        warp::sync();
        sources
    }
}
