//! Loads Q, whose rows run through the heads of a group and then through tokens.
//!
//! TMA takes a tile that is a box of whole groups, or that lies within one. The rest are gathered, and so
//! is a block's last, short tile: the rows past it may hold anything, and would sway their warp's votes.

use fmha_abi::{PANEL_COLUMNS, Params, Tiling};

use super::gather;
use super::ring::Ring;
use crate::attention::rows::Rows;
use crate::ptx::tma::{CachePolicy, TensorMap};
use crate::ptx::{global, math, warp};
use crate::variant::Variant;

/// Loads a tile of `rows` from `first` on, and zeros below them; again and again if the tile is
/// taller than a block.
#[inline(always)]
pub fn load<V: Variant>(p: &Params, map: TensorMap, rows: Rows, first: u32, ring: &mut Ring) {
    let vacancy = ring.await_vacancy();
    let tile = V::queries(vacancy.address);
    if V::TILING.has_query_map() && p.q_box_heads != 0 && first + tile.rows <= rows.count() {
        let [head, token, sequence] = rows.get(p, first).coordinates(p);
        if head + p.q_box_heads <= (rows.kv_head + 1) * p.group.get() {
            vacancy.filled.arrive_expecting_if(warp::elect(), tile.bytes());
            for column in (0..tile.columns).step_by(PANEL_COLUMNS as usize) {
                let (to, corner) =
                    (tile.address + tile.offset(0, column), [column, head, token, sequence]);
                // SAFETY: Q has a map, and the slot is empty.
                unsafe { map.load(to, corner, vacancy.filled, CachePolicy::evict_first()) };
            }
            return warp::sync();
        }
    }
    let source = #[inline(always)]
    |row| {
        let row = first + row % V::TILING.rows;
        if row < rows.count() { rows.get(p, row).address(&p.q) } else { 0 }
    };
    // SAFETY: every source is a row of Q.
    unsafe { gather::fill::<V>(vacancy, tile, p.q_words, p.q_is_e4m3, source) };
}

/// Has L2 fetch `rows`, while there is no slot for them yet.
#[inline(always)]
pub fn prefetch(p: &Params, tiling: Tiling, rows: Rows) {
    for group in 0..math::opaque(tiling.rows / warp::LANES) {
        let row = rows.get(p, group * warp::LANES + warp::lane()).address(&p.q);
        for panel in 0..tiling.query_words() / PANEL_COLUMNS {
            let column = (panel * PANEL_COLUMNS).min(p.q_words - 1);
            // SAFETY: the row has this column.
            unsafe { global::prefetch(row + u64::from(column) * 2) };
        }
    }
}
