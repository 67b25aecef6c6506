//! Fills tiles without TMA: it reads exactly what is asked for, and writes zeros for the rest.

use fmha_abi::{PANEL_COLUMNS, Tiling};

use super::tile::{CHUNK_COLUMNS, ROW_CHUNKS, Tile};
use crate::attention::visible::Visible;
use crate::ptx::{global, math, shared, warp};

/// Rows that a warp covers with one instruction, when eight lanes share a row of a panel.
const ROWS_AT_ONCE: u32 = warp::LANES / ROW_CHUNKS;

/// Starts filling a tile. `source(row)` is where a row lies, or zero for a row of zeros; it is also
/// asked about rows past the tile.
///
/// # Safety
/// The tile is this warp's to write, and each source holds `columns` values.
#[inline(always)]
pub unsafe fn rows(tiling: Tiling, tile: Tile, columns: u32, source: impl Fn(u32) -> u64) {
    let batch = if tile.rows.is_multiple_of(warp::LANES) { warp::LANES } else { warp::LANES / 2 };
    // Prefill leaves its loaders too few registers to unroll a whole batch.
    let unrolled = if tiling.groups() > 1 { ROWS_AT_ONCE } else { batch };
    let mut first = 0;
    while first < math::opaque(tile.rows) {
        math::keep_rolled();
        let own_source = source(first + warp::lane());
        let mut done = 0;
        loop {
            if unrolled < batch {
                math::keep_rolled();
            }
            let lane = warp::lane();
            for round in 0..unrolled / ROWS_AT_ONCE {
                let row = done + round * ROWS_AT_ONCE + lane / ROW_CHUNKS;
                let from = warp::u64_from_lane(own_source, row);
                for panel in 0..tile.panels() {
                    let column = panel * PANEL_COLUMNS + lane % ROW_CHUNKS * CHUNK_COLUMNS;
                    let bytes = if from != 0 && column < columns { 16 } else { 0 };
                    let to = tile.swizzled(first + row, column);
                    // SAFETY: the caller's promise.
                    unsafe { shared::copy_async(to, from + u64::from(column) * 2, bytes) };
                }
            }
            done += unrolled;
            if unrolled == batch || done == math::opaque(batch) {
                break;
            }
        }
        first += batch;
    }
}

/// Copies the keys from `first_key` on of a transposed V, whose `rows` rows lie `stride` apart.
///
/// # Safety
/// The tile is this warp's to write, and each row holds every `visible` key.
#[inline(always)]
pub unsafe fn transposed(
    tile: Tile,
    source: u64,
    stride: u64,
    rows: u32,
    first_key: u32,
    visible: Visible,
) {
    // Rows may start at any even address, so values come one by one. Many loads in flight hide that.
    const IN_FLIGHT: u32 = 8;
    for panel in 0..math::opaque(tile.panels()) {
        // Each lane has one pair of keys in every row.
        let column = panel * PANEL_COLUMNS + warp::lane() * 2;
        let key = first_key + column;
        let (mut from, mut first_row) = (source + u64::from(key) * 2, 0);
        while first_row < math::opaque(tile.rows) {
            let seen = if first_row < rows { visible.bits(key) } else { 0 };
            let mut pairs = [[0; 2]; IN_FLIGHT as usize];
            for pair in &mut pairs {
                for (index, value) in pair.iter_mut().enumerate() {
                    // SAFETY: the caller's promise; `rows` is a multiple of `IN_FLIGHT`.
                    *value = unsafe {
                        global::load_if::<16>(seen & (1 << index) != 0, from + index as u64 * 2)
                    };
                }
                from += stride;
            }
            for (row, &[low, high]) in (first_row..).zip(&pairs) {
                let to = tile.swizzled(row, column);
                // SAFETY: the caller's promise.
                unsafe { shared::store(to, low | (high << 16)) };
            }
            first_row += IN_FLIGHT;
        }
    }
}
