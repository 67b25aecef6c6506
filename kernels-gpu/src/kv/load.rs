//! How a warp loads one tile of K or V.
//!
//! TMA loads a tile whose keys are all visible, or lie past the tensor. It can only take whole boxes, and hidden keys may hold
//! NaN, so the tiles at the edges are gathered. So are listed keys, and a cache that TMA cannot describe.

use core::hint::select_unpredictable;
use core::marker::PhantomData;

use fmha_abi::{Cache, Loaders, PANEL_BYTES, Paging};

use super::format::{CacheFormat, Half, with_format};
use super::gather::copy_transposed;
use super::paging::{SequenceKeys, entry_address};
use super::tiles::{KvTile, Values, slab_start};
use super::top_k::Pool;
use crate::arch::tma::{CachePolicy, TensorMap};
use crate::arch::{global, math, shared, warp};
use crate::attention::mask::NO_KEY;
use crate::attention::pack_gqa::RowBlock;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::{Empty, Producer};
use crate::tile::{Shape, SharedTile};

/// Fetches the tensor maps of K and V ahead of their first use.
pub fn prefetch_maps(params: &Params, maps: TensorMaps) {
    for (cache, map) in [(&params.k, maps.k), (&params.v, maps.v)] {
        if cache.box_keys != 0 {
            // SAFETY: a cache with boxes has a map.
            unsafe { map.prefetch() };
        }
    }
}

/// Comes between the wait for a tile and an asynchronous MMA that reads it. Unless all its keys are visible
/// (`is_whole`) it may have been gathered, and the tensor cores see ordinary writes only after a fence.
pub fn fence_if_gathered<K: Kernel>(params: &Params, is_whole: bool) {
    let has_pool = K::CONFIG.sparse & (params.compressed_columns != 0);
    let has_no_map = (params.k.box_keys == 0)
        | (params.v.box_keys == 0)
        | (has_pool & (params.compressed.cache.box_keys == 0));
    if !K::CONFIG.gather.fences && (!is_whole | has_no_map) {
        shared::fence_async_proxy();
    }
}

/// Fills a stage from rows of the format with this code, and commits it.
///
/// # Safety
/// As for [`CacheFormat::load`].
pub(super) unsafe fn gather<K: Kernel, S: Shape>(
    mut stage: Empty<SharedTile<S>>,
    format: u32,
    row_bytes: u32,
    source: impl Fn(u32) -> u64,
) {
    // SAFETY: the caller's promise.
    unsafe {
        match K::CONFIG.format {
            // The kernel takes the bytes as they are.
            Some(_) => Half::load::<K, S>(&mut stage, row_bytes, source),
            None => with_format!(format, F => F::load::<K, S>(&mut stage, row_bytes, source)),
        }
    }
    stage.commit_copies(K::CONFIG.gather);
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
        let (first_byte, kernel) = (0, PhantomData);
        Self { params, rows, keys, pool, cache, paging, map, first_column, first_byte, kernel }
    }

    /// Their values. A compressed entry is both.
    pub fn values(self, maps: TensorMaps) -> Self {
        if self.pool.is_compressed {
            self
        } else {
            Self { cache: self.params.v, map: maps.v, ..self }
        }
    }

    /// One slab of it.
    pub fn slab(self, slab: u32) -> Self {
        Self { first_byte: slab_start(slab), ..self }
    }

    /// Waits for the next stage, and starts filling it.
    pub fn start<S: Shape>(&self, pipe: &mut Producer<SharedTile<S>>, policy: CachePolicy) {
        if self.suits_tma() { self.by_tma(pipe, policy) } else { self.by_gathering(pipe) }
    }

    /// [`Self::start`] for a transposed V, which is always dense.
    pub fn start_transposed<const SLAB: u32>(
        &self,
        pipe: &mut Producer<KvTile<K, SLAB>>,
        policy: CachePolicy,
    ) {
        let mut stage = pipe.acquire();
        let (v, first_row) = (&self.params.v.tensor, self.first_byte / 2);
        let (sequence, kv_head) = (self.rows.sequence(), self.rows.kv_head());
        if !self.suits_tma() {
            let (source, rows) = (v.at(sequence, first_row, kv_head), self.live_bytes() / 2);
            // SAFETY: lengths are clamped to the length of a row.
            unsafe {
                copy_transposed(
                    stage.reshape_mut::<Values<K>>(),
                    source,
                    v.row,
                    rows,
                    self.first_column,
                    self.keys.visible(),
                )
            };
            return stage.commit_copies(K::CONFIG.gather);
        }
        stage.commit_tma(Values::<K>::BYTES, |tile, full| {
            let tile = tile.reshape_mut::<Values<K>>();
            for byte in (0..Values::<K>::ROW_BYTES).step_by(PANEL_BYTES as usize) {
                let corner = [self.first_column + byte / 2, first_row, kv_head, sequence];
                // SAFETY: the box is one panel.
                unsafe {
                    self.map.load(tile.address() + tile.offset(0, byte), corner, full, policy)
                };
            }
        });
    }

    fn suits_tma(&self) -> bool {
        // TMA gives zeros for the rows past the tensor's last.
        let first = self.keys.span().start + self.first_column;
        let in_tensor = match K::CONFIG.loaders {
            Loaders::ByOperand => self.params.tensor_keys.wrapping_sub(first).min(K::CONFIG.keys),
            _ => K::CONFIG.keys,
        };
        (self.cache.box_keys != 0) & self.keys.visible().covers(self.first_column, in_tensor)
    }

    /// A place in the tensor map, which counts 16-bit columns whatever they hold.
    fn corner(&self, byte: u32, token: u32, page: u32) -> [u32; 4] {
        [(self.first_byte + byte) / 2, token, self.rows.kv_head(), page]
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
            // A packed cache is one page.
            let is_packed = self.params.keys.offsets != 0 && !self.pool.is_compressed;
            return if is_packed {
                (0, self.keys.span().start + key)
            } else {
                (self.rows.sequence(), key)
            };
        }
        let (entry, row) = self.paging.page_size.div_rem(key);
        let address = entry_address(&self.paging, self.rows.sequence(), entry);
        // SAFETY: lengths are clamped to what a row of the table can hold.
        (unsafe { global::load_u32_cached(address) }, row)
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

    /// A page outside the pool arrives as zeros, and the validator finds it.
    fn by_tma<S: Shape>(&self, pipe: &mut Producer<SharedTile<S>>, policy: CachePolicy) {
        // Each lane asks for the page of one box before the wait, so the answers are in after it.
        let own_row = (warp::lane() * self.cache.box_keys).min(S::ROWS - 1);
        let (page, token) = self.locate(self.key(own_row));
        pipe.acquire().commit_tma(S::BYTES, |tile, full| {
            let (mut lane, mut row) = (0, 0);
            while row < S::ROWS {
                math::keep_rolled();
                let (page, token) = (warp::from_lane(page, lane), warp::from_lane(token, lane));
                for byte in (0..S::ROW_BYTES).step_by(PANEL_BYTES as usize) {
                    let to = tile.address() + tile.offset(row, byte);
                    // SAFETY: the boxes fill the tile, and do not overlap.
                    unsafe { self.map.load(to, self.corner(byte, token, page), full, policy) };
                }
                (lane, row) = (lane + 1, row + self.cache.box_keys);
            }
        });
    }

    fn by_gathering<S: Shape>(&self, pipe: &mut Producer<SharedTile<S>>) {
        // A list and a page table are two loads in a row, so a sparse kernel makes them before the wait.
        let early = if K::CONFIG.sparse { self.sources() } else { [0; 2] };
        let stage = pipe.acquire();
        let source = |row| match K::CONFIG.sparse {
            true => select_unpredictable(row < warp::LANES, early[0], early[1]),
            false => self.source(self.visible_key(row)),
        };
        // SAFETY: every source is a row of a page in the pool.
        unsafe { gather::<K, S>(stage, self.params.cache_format, self.live_bytes(), source) };
    }

    /// The sources of this lane's two rows in a sparse kernel's tile.
    fn sources(&self) -> [u64; 2] {
        let keys = if self.pool.is_listed() {
            self.pool
                .read_list(self.keys.thread_rows::<K>(self.params, self.rows), self.first_column)
        } else {
            [self.visible_key(warp::lane()), self.visible_key(warp::lane() + warp::LANES)]
        };
        let sources = [self.source(keys[0]), self.source(keys[1])];
        warp::sync();
        sources
    }
}
