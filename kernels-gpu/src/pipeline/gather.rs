//! Fills tiles without TMA: it reads exactly what is asked for, and writes zeros for the rest.

use fmha_abi::PANEL_COLUMNS;

use super::tile::{CHUNK_COLUMNS, ROW_CHUNKS, Tile};
use crate::attention::visible::Visible;
use crate::ptx::{global, math, shared, warp};

/// Rows that a warp covers with one instruction, when eight lanes share a row of a panel.
const ROWS_AT_ONCE: u32 = warp::LANES / ROW_CHUNKS;

/// Starts copying `count` rows, at most 32, to those from `first_row` on. Lane `i` gives the
/// `source` of row `i`, or zero for a row of zeros.
///
/// # Safety
/// The rows of the tile are this warp's to write, and each source holds `columns` values.
#[inline(always)]
pub unsafe fn rows(tile: Tile, first_row: u32, count: u32, source: u64, columns: u32) {
    let lane = warp::lane();
    let chunk = lane % ROW_CHUNKS;
    for group in 0..count / ROWS_AT_ONCE {
        let row = group * ROWS_AT_ONCE + lane / ROW_CHUNKS;
        let (low, high) =
            (warp::from_lane(source as u32, row), warp::from_lane((source >> 32) as u32, row));
        let source = (u64::from(high) << 32) | u64::from(low);
        for panel in 0..tile.panels() {
            let column = panel * PANEL_COLUMNS + chunk * CHUNK_COLUMNS;
            let bytes = if source != 0 && column < columns { 16 } else { 0 };
            let to = tile.swizzled(first_row + row, column);
            // SAFETY: the caller's promise.
            unsafe { shared::copy_async(to, source + u64::from(column) * 2, bytes) };
        }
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
                    if seen & (1 << index) != 0 {
                        // SAFETY: the caller's promise; `rows` is a multiple of `IN_FLIGHT`.
                        *value = unsafe { global::load_u16(from + index as u64 * 2) };
                    }
                }
                from += stride;
            }
            for (row, &[low, high]) in (first_row..).zip(&pairs) {
                let to = tile.swizzled(row, column);
                // SAFETY: the caller's promise.
                unsafe { shared::store(to, u32::from(low) | (u32::from(high) << 16)) };
            }
            first_row += IN_FLIGHT;
        }
    }
}
