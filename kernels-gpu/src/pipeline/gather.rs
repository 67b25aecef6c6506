//! Fills tiles without TMA: it reads exactly what is asked for, and writes zeros for the rest.

use fmha_abi::{Family, PANEL_COLUMNS, Storage};

use super::ring::Vacancy;
use super::tile::{CHUNK_COLUMNS, ROW_BYTES, Tile};
use crate::attention::element::Element;
use crate::attention::visible::Visible;
use crate::ptx::{global, math, shared, warp};
use crate::variant::Variant;

/// Fills an empty slot's `tile` and hands it over. `source(row)` is where a row lies, or zero for a
/// row of zeros; it is also asked about rows past the tile. The rows may be e4m3, to be widened.
///
/// # Safety
/// Each source holds `words` 16-bit words.
#[inline(always)]
pub unsafe fn fill<V: Variant>(
    vacancy: Vacancy,
    tile: Tile,
    words: u32,
    is_e4m3: u32,
    source: impl Fn(u32) -> u64,
) {
    // Eight lanes to a row ask memory for whole lines. Four take half the shuffles and registers,
    // of which prefill's loaders have few.
    let row_lanes = if V::TILING.is_prefill() || tile.columns < PANEL_COLUMNS { 4 } else { 8 };
    // SAFETY: the caller's promise, and the slot is empty.
    unsafe {
        if V::TILING.storage == Storage::Widened && is_e4m3 != 0 {
            copy_rows::<V>(tile, words, WIDENING_LANES, 2, source);
            shared::await_copies();
            widen::<V::Element>(tile);
        } else {
            copy_rows::<V>(tile, words, row_lanes, 1, source);
        }
    }
    vacancy.publish(V::TILING);
}

/// Lanes to a row that is widened. They then fill one panel at a time, with no bank conflicts.
const WIDENING_LANES: u32 = 4;

/// Starts the copies. Each chunk lands `spread` times as far along its row as it was.
#[inline(always)]
unsafe fn copy_rows<V: Variant>(
    tile: Tile,
    words: u32,
    row_lanes: u32,
    spread: u32,
    source: impl Fn(u32) -> u64,
) {
    // The 8-bit kernel has one warp for three rings, and registers for only half a batch.
    let is_whole = tile.rows.is_multiple_of(warp::LANES) && V::TILING.family != Family::EightBit;
    let batch = if is_whole { warp::LANES } else { warp::LANES / 2 };
    let mut first = 0;
    while first < math::opaque(tile.rows) {
        math::keep_rolled();
        let lane = warp::lane();
        let (own_row, own_word) = (lane / row_lanes, lane % row_lanes * CHUNK_COLUMNS);
        let own_source = source(first + lane);
        for skipped in (0..batch).step_by((warp::LANES / row_lanes) as usize) {
            let row = warp::u64_from_lane(own_source, skipped + own_row);
            let room = if row == 0 { 0 } else { words.saturating_sub(own_word) };
            let from = row + u64::from(own_word) * 2;
            for word in (0..tile.columns / spread).step_by((row_lanes * CHUNK_COLUMNS) as usize) {
                let column = word * spread;
                let in_first_panel = tile
                    .swizzled(skipped % 8 + own_row, own_word * spread + column % PANEL_COLUMNS)
                    + first * tile.row_bytes();
                let to = in_first_panel
                    + tile.offset(skipped - skipped % 8, column - column % PANEL_COLUMNS);
                // SAFETY: the caller's promise.
                unsafe {
                    shared::copy_async(
                        to,
                        from + u64::from(word) * 2,
                        if word < room { 16 } else { 0 },
                    )
                };
            }
        }
        first += batch;
    }
}

/// Widens in place the chunks that this lane has copied, each into itself and its neighbour.
#[inline(always)]
unsafe fn widen<E: Element>(tile: Tile) {
    // Panels follow one another, so every eight rows of any are one period of the swizzle.
    const PERIOD_BYTES: u32 = 8 * ROW_BYTES;
    let lane = warp::lane();
    let own = tile.swizzled(lane / WIDENING_LANES, lane % WIDENING_LANES * 2 * CHUNK_COLUMNS);
    let mut offset = 0;
    while offset < math::opaque(tile.bytes()) {
        math::keep_rolled();
        let places = [own + offset, own + offset + PERIOD_BYTES];
        // SAFETY: the caller's promise.
        unsafe {
            let chunks = [shared::load_f32x4(places[0]), shared::load_f32x4(places[1])];
            for (&place, chunk) in places.iter().zip(&chunks) {
                for half in 0..2 {
                    let [a, b] = E::from_e4m3(chunk[2 * half].to_bits());
                    let [c, d] = E::from_e4m3(chunk[2 * half + 1].to_bits());
                    shared::store_f32x4(
                        place ^ (half as u32 * 16),
                        [a, b, c, d].map(f32::from_bits),
                    );
                }
            }
        }
        offset += 2 * PERIOD_BYTES;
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
