//! Where the rows of one tile of K or V lie, and how they are gathered.
//!
//! Hidden keys may hold NaN, and must arrive as zeros. So a load warp takes a tile in boxes only if all its keys are
//! visible, and gathers those at the edges row by row. Listed keys, and a cache that has no boxes, are always gathered.

#[cfg(feature = "sm80")]
mod by_cta;
mod by_warp;

use core::hint::select_unpredictable;
use core::marker::PhantomData;

use fmha_abi::{Cache, Paging, Tensor};

#[cfg(feature = "sm80")]
pub use self::by_cta::Run;
pub use self::by_warp::*;
use super::format::{CacheFormat, Half, Row, load_and_dequantise, with_format};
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

/// A page and a row in it. A page outside the pool stands for no key.
type Slot = [u32; 2];

const NO_SLOT: Slot = [u32::MAX, 0];

/// One K or V tile to be loaded, or a slab of one.
#[derive(Clone, Copy)]
pub struct TileLoad<'a, K> {
    params: &'a Params,
    rows: RowBlock,
    keys: &'a SequenceKeys,
    pool: Pool,
    cache: Cache,
    paging: Paging,
    side: Tensor,
    map: TensorMap,
    /// That of the last part, if the rows have two.
    last_map: TensorMap,
    first_column: u32,
    /// Where the slab starts in a row of the whole tile.
    first_byte: u32,
    /// The first of the tile's rows that are loaded.
    first_row: u32,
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
        let compressed = &params.compressed;
        let (cache, paging, side, map) = match pool.is_compressed {
            true => (compressed.cache, compressed.paging, compressed.side, maps.compressed),
            false => (params.k, params.paging, params.k_side, maps.k),
        };
        let (first_byte, is_transposed, kernel) = (0, false, PhantomData);
        Self {
            params,
            rows,
            keys,
            pool,
            cache,
            paging,
            side,
            map,
            last_map: maps.compressed,
            first_column,
            first_byte,
            first_row: 0,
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
            let (cache, side) = (self.params.v, self.params.v_side);
            Self { cache, side, map: maps.v, is_transposed, ..self }
        }
    }

    /// One slab of it.
    pub fn slab(self, slab: u32) -> Self {
        Self { first_byte: slab_start(slab), ..self }
    }

    /// One half of its rows.
    #[cfg(feature = "tcgen05")]
    pub fn half(self, half: u32) -> Self {
        Self { first_row: half * (K::CONFIG.keys / 2), ..self }
    }

    /// The bytes of a 16-bit row from the slab on.
    fn live_bytes(&self) -> u32 {
        self.cache.row_bytes.saturating_sub(self.first_byte)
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

    /// The slot of a `key`, or of an entry in a list of slots.
    fn slot(&self, key: u32) -> Slot {
        match key {
            NO_KEY => NO_SLOT,
            _ if self.pool.names_slots() => self.paging.page_size.div_rem(key).into(),
            _ => self.locate(key).into(),
        }
    }

    /// Where the row in a slot lies, or zero if there is none; and where it is in the side tensor.
    fn addresses(&self, [page, token]: Slot) -> [u64; 2] {
        let [row, side] =
            [self.cache.tensor, self.side].map(|it| it.at(page, token, self.rows.kv_head()));
        [if page < self.paging.pages { row } else { 0 }, side]
    }

    /// Those of this lane's two rows in a sparse kernel's tile, and the size of a row.
    #[cfg(feature = "tma")]
    pub fn look_up(&self) -> ([[u64; 2]; 2], u32) {
        (self.early_slots().map(|slot| self.addresses(slot)), self.cache.row_bytes)
    }

    /// The scale in each of these side `tensors` for the token in a `row`, or zeros if that arrives as zeros.
    pub fn token_scales<const N: usize>(&self, tensors: [Tensor; N], row: u32) -> [f32; N] {
        let [page, token] = self.slot(self.visible_key(row));
        tensors.map(|scales| {
            let address = scales.at(page, token, self.rows.kv_head());
            // SAFETY: every slot of the pool has both.
            f32::from_bits(unsafe { global::load_if::<32>(page < self.paging.pages, address) })
        })
    }

    /// Starts gathering the tile. A sparse kernel has looked up its [slots](Self::early_slots).
    fn gather<S: Shape>(&self, tile: &mut SharedTile<S>, early: [Slot; 2]) {
        if self.is_transposed {
            let v = &self.cache.tensor;
            let (source, rows) =
                (v.at(self.rows.sequence(), 0, self.rows.kv_head()), self.live_bytes() / 2);
            // SAFETY: a transposed V is dense, and lengths are clamped to the length of a row.
            return unsafe {
                transpose::<K, S>(tile, source, v.row, rows, self.first_column, self.keys.visible())
            };
        }
        let source = |row| {
            let row = self.first_row + row;
            self.addresses(match K::CONFIG.sparse {
                true => [0, 1]
                    .map(|i| select_unpredictable(row < warp::LANES, early[0][i], early[1][i])),
                false => self.slot(self.visible_key(row)),
            })
        };
        let (params, config) = (self.params, K::CONFIG);
        let row = Row {
            bytes: self.cache.row_bytes,
            first_column: self.first_byte / 2,
            blocks: params.blocks,
        };
        // SAFETY: every source is a row of a page in the pool.
        unsafe {
            match config.format {
                // The kernel takes the bytes as they are.
                Some(_) => Half::load::<K, S>(tile, row, source),
                None if config.alternates => with_format!(
                    params.cache_format,
                    [TwoParts if config.takes_two_parts(), Half],
                    F => F::load::<K, S>(tile, row, source)
                ),
                None => with_format!(
                    params.cache_format,
                    [Half, TwoParts if config.takes_two_parts(), BlockScaled if !config.v_transposed, E4m3],
                    F => load_and_dequantise::<F, K, S>(tile, row, source)
                ),
            }
        }
    }

    /// The slots of this lane's two rows in a sparse kernel's tile. A list and a page table are two loads
    /// in a row, so they are best made before the wait for a stage.
    fn early_slots(&self) -> [Slot; 2] {
        if !K::CONFIG.sparse {
            return [NO_SLOT; 2];
        }
        let keys = if self.pool.is_listed() {
            let rows = self.keys.thread_rows::<K>(self.params, self.rows);
            self.pool.read_list(rows, self.first_column)
        } else {
            // Past a short tile's end, columns may be those of the other pool.
            let is_in_tile = |row| K::CONFIG.keys >= 2 * warp::LANES || row < K::CONFIG.keys;
            let key = |row| if is_in_tile(row) { self.visible_key(row) } else { NO_KEY };
            [key(warp::lane()), key(warp::lane() + warp::LANES)]
        };
        let slots = [self.slot(keys[0]), self.slot(keys[1])];
        warp::sync();
        slots
    }
}
