//! How a load warp fills a stage of a pipeline. TMA loads the boxes, where the chip has it.

use fmha_abi::{CacheFormat, LATENT_COLUMNS, Loaders, PANEL_BYTES};

use super::TileLoad;
use crate::arch::tma::{CachePolicy, TensorMap};
use crate::arch::{IS_HOPPER_OR_LATER, math, shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::gather::copy_transposed;
use crate::kv::tiles::{KvTile, Values};
use crate::pipeline::Producer;
use crate::tile::{Shape, SharedTile};

/// Fetches the tensor maps of K and V ahead of their first use.
pub fn prefetch_maps(params: &Params, maps: TensorMaps) {
    for (cache, map) in [(&params.k, maps.k), (&params.v, maps.v)] {
        if IS_HOPPER_OR_LATER && cache.box_keys != 0 {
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

impl<K: Kernel> TileLoad<'_, K> {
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
        IS_HOPPER_OR_LATER
            & (self.cache.box_keys != 0)
            & self.keys.visible().covers(self.first_column, in_tensor)
    }

    /// The tensor map that has a panel, and its place there. A map counts 16-bit columns whatever they hold.
    fn corner(&self, byte: u32, token: u32, page: u32) -> (TensorMap, [u32; 4]) {
        let byte = self.first_byte + byte;
        let is_last_part = K::CONFIG.takes_two_parts()
            && byte / 2 == LATENT_COLUMNS
            && self.params.cache_format == CacheFormat::TwoParts as u32;
        let (map, column) = if is_last_part { (self.last_map, 0) } else { (self.map, byte / 2) };
        (map, [column, token, self.rows.kv_head(), page])
    }

    /// A page outside the pool arrives as zeros, and the validator finds it.
    fn by_tma<S: Shape>(&self, pipe: &mut Producer<SharedTile<S>>, policy: CachePolicy) {
        // Each lane asks for the page of one box before the wait, so the answers are in after it.
        let own_row = (warp::lane() * self.cache.box_keys).min(S::ROWS - 1);
        let (page, token) = self.locate(self.key(self.first_row + own_row));
        pipe.acquire().commit_tma(S::BYTES, |tile, full| {
            let (mut lane, mut row) = (0, 0);
            while row < S::ROWS {
                math::keep_rolled();
                let (page, token) = (warp::from_lane(page, lane), warp::from_lane(token, lane));
                for byte in (0..S::ROW_BYTES).step_by(PANEL_BYTES as usize) {
                    let to = tile.address() + tile.offset(row, byte);
                    let (map, corner) = self.corner(byte, token, page);
                    // SAFETY: the boxes fill the tile, and do not overlap.
                    unsafe { map.load(to, corner, full, policy) };
                }
                (lane, row) = (lane + 1, row + self.cache.box_keys);
            }
        });
    }

    fn by_gathering<S: Shape>(&self, pipe: &mut Producer<SharedTile<S>>) {
        let (early, mut stage) = (self.early_slots(), pipe.acquire());
        self.gather(&mut stage, early);
        stage.commit_copies(K::CONFIG.gather);
    }
}
