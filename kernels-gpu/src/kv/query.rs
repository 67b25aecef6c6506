//! Loads Q, whose rows run through the heads of a group and then through tokens.
//!
//! TMA takes a tile that is a box of whole groups, or that lies within one. The rest are gathered, and so
//! is a packed sequence's last, short tile: the rows past it may hold anything, and would sway their warp's votes.

use fmha_abi::PANEL_BYTES;

use super::format::{CacheFormat, Half, Row, load_and_dequantise, with_format};
use super::tiles::{QTile, Queries};
use crate::arch::tma::CachePolicy;
use crate::arch::{cluster, global, math, warp};
use crate::attention::pack_gqa::RowBlock;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Producer;
use crate::tile::Shape;

/// Loads a tile of `rows` from `first` on, and zeros below them; again and again if the tile is
/// taller than a row block. Each CTA of a pair loads its own half of the rows.
pub fn load<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    rows: RowBlock,
    first: u32,
    pipe: &mut Producer<QTile<K>>,
) {
    let mut stage = pipe.acquire();
    let first =
        if K::CONFIG.is_pair { cluster::rank_in_pair() * K::CONFIG.q_tile_rows } else { first };
    // TMA gives zeros for the rows past the tensor's last token.
    let ends_with_tensor =
        (!K::CONFIG.sparse | (params.row_blocks == 1)) & (params.queries.offsets == 0);
    let is_whole = (first + K::CONFIG.q_tile_rows <= rows.count()) | ends_with_tensor;
    if K::CONFIG.q_by_tma && params.q_box_heads != 0 && is_whole {
        let [head, token, sequence] = rows.coordinates(params, first);
        if head + params.q_box_heads <= (rows.kv_head() + 1) * params.group.get() {
            stage.commit_tma(Queries::<K>::BYTES, |tile, full| {
                for byte in (0..Queries::<K>::ROW_BYTES).step_by(PANEL_BYTES as usize) {
                    let (to, corner) =
                        (tile.address() + tile.offset(0, byte), [byte / 2, head, token, sequence]);
                    // SAFETY: Q has a map, whose box is one panel.
                    unsafe { maps.q.load(to, corner, full, CachePolicy::evict_first()) };
                }
            });
            return warp::sync();
        }
    }
    gather::<K>(params, rows, first, &mut stage);
    stage.commit_copies(K::CONFIG.gather);
}

/// Starts the same by `cp.async`.
pub fn gather<K: Kernel>(params: &Params, rows: RowBlock, first: u32, tile: &mut QTile<K>) {
    let source = |row| {
        let row = first + row % K::CONFIG.rows;
        let address = |tensor| rows.get(params, row).address(tensor);
        [if row < rows.count() { address(&params.q) } else { 0 }, address(&params.q_side)]
    };
    let row = Row { bytes: params.q_row_bytes, first_column: 0, blocks: params.blocks };
    // SAFETY: every source is a row of Q.
    unsafe {
        match K::CONFIG.format {
            Some(_) => Half::load::<K, _>(tile, row, source),
            None => with_format!(
                params.q_format,
                [Half, TwoParts if K::CONFIG.takes_two_parts(), E4m3],
                F => load_and_dequantise::<F, K, _>(tile, row, source)
            ),
        }
    }
}

/// Fetches Q's tensor map ahead of its first use.
#[cfg(feature = "wgmma")]
pub fn prefetch_map(params: &Params, maps: TensorMaps) {
    if params.q_box_heads != 0 {
        // SAFETY: then Q has a map.
        unsafe { maps.q.prefetch() };
    }
}

/// Has L2 fetch `rows`, while there is no stage for them yet.
pub fn prefetch<K: Kernel>(params: &Params, rows: RowBlock) {
    for batch in 0..math::opaque(K::CONFIG.rows / warp::LANES) {
        let row = rows.get(params, batch * warp::LANES + warp::lane()).address(&params.q);
        for panel in 0..Queries::<K>::PANELS {
            let byte = (panel * PANEL_BYTES).min(params.q_row_bytes - 2);
            // SAFETY: the row has this byte.
            unsafe { global::prefetch(row + u64::from(byte)) };
        }
    }
}
