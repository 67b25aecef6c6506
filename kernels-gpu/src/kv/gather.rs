//! Fills tiles without TMA: it reads exactly what is asked for, and writes zeros for the rest.

use core::ops::Range;

use fmha_abi::{MIN_BOX_KEYS, PANEL_BYTES, PIECE_COLUMNS};

use crate::arch::{global, math, shared, warp};
use crate::attention::mask::KeySet;
use crate::kernel::Kernel;
use crate::tile::{STEP, STEP_BYTES, Shape, SharedTile, VECTOR_BYTES};

/// The lanes that fill a panel of one row, with a *piece* of 16 columns each. A piece has two places, whose
/// addresses differ in one bit. Taken so, a warp's accesses have no bank conflicts.
pub const PIECE_LANES: u32 = PANEL_BYTES / 2 / PIECE_COLUMNS;

/// The rows of which a warp then has one panel, which are one period of the swizzle.
pub const PERIOD_ROWS: u32 = warp::LANES / PIECE_LANES;

/// This warp's number among those that gather a tile, which take batches of its rows in turn.
fn own_turn<K: Kernel>() -> u32 {
    match K::CONFIG.gather.warps {
        1 => 0,
        _ if K::CONFIG.gathers => warp::index() % K::CONFIG.gather.warps,
        _ => warp::index(),
    }
}

/// The rows of such a batch.
fn batch_rows<K: Kernel, S: Shape>() -> u32 {
    let warps = K::CONFIG.gather.warps;
    let share = if warps > 1 { (S::ROWS / warps).max(MIN_BOX_KEYS) } else { warp::LANES };
    let most = K::CONFIG.gather.batch_rows.min(share);
    if S::ROWS.is_multiple_of(most) { most } else { warp::LANES / 2 }
}

/// Gives `visit` the first row of each batch that this warp gathers, and their number.
pub fn for_each_batch<K: Kernel, S: Shape>(mut visit: impl FnMut(u32, u32)) {
    let batch = batch_rows::<K, S>();
    let mut first = own_turn::<K>() * batch;
    while first < math::opaque(S::ROWS) {
        math::keep_rolled();
        visit(first, batch);
        first += batch * K::CONFIG.gather.warps;
    }
}

/// Likewise the first row of each period in those.
pub fn for_each_period<K: Kernel, S: Shape>(mut visit: impl FnMut(u32)) {
    let batch = batch_rows::<K, S>();
    let mut row = own_turn::<K>() * batch;
    while row < math::opaque(S::ROWS) {
        math::keep_rolled();
        visit(row);
        row += PERIOD_ROWS;
        if row.is_multiple_of(batch) {
            row += batch * (K::CONFIG.gather.warps - 1);
        }
    }
}

/// Starts copying these `bytes` of rows by `cp.async`, with `row_lanes` lanes to each. `source(row)` is where a row lies, or
/// zero for a row of zeros; it is also asked about rows past the tile. Each vector lands `spread` times as
/// far along its row as it was.
///
/// # Safety
/// Each source holds those bytes.
pub unsafe fn copy_rows<K: Kernel, S: Shape>(
    tile: &mut SharedTile<S>,
    bytes: Range<u32>,
    row_lanes: u32,
    spread: u32,
    source: impl Fn(u32) -> u64,
) {
    for_each_batch::<K, S>(|first, batch| {
        let lane = warp::lane();
        let (own_row, own_byte) = (lane / row_lanes, lane % row_lanes * VECTOR_BYTES);
        let own_source = source(first + lane);
        for skipped in (0..batch).step_by((warp::LANES / row_lanes) as usize) {
            let row = warp::u64_from_lane(own_source, skipped + own_row);
            let room = if row == 0 { 0 } else { bytes.end.saturating_sub(bytes.start + own_byte) };
            let from = row + u64::from(bytes.start + own_byte);
            for byte in (0..S::ROW_BYTES / spread).step_by((row_lanes * VECTOR_BYTES) as usize) {
                let (panel, within) = (byte * spread / PANEL_BYTES, byte * spread % PANEL_BYTES);
                let in_first_panel = tile
                    .swizzled(skipped % 8 + own_row, own_byte * spread + within)
                    + first * S::PANEL_ROW_BYTES;
                let to = in_first_panel + tile.offset(skipped - skipped % 8, panel * PANEL_BYTES);
                let live = if byte < room { VECTOR_BYTES } else { 0 };
                // SAFETY: the caller's promise, and `to` lies in the tile.
                unsafe { shared::copy_async(to, from + u64::from(byte), live) };
            }
        }
    });
}

/// The first place of this lane's piece in the first rows of the first panel.
pub fn own_piece<S: Shape>(tile: &SharedTile<S>) -> u32 {
    let lane = warp::lane();
    tile.swizzled(lane / PIECE_LANES, lane % PIECE_LANES * 2 * VECTOR_BYTES)
}

/// Gives `visit` the first place of each of this lane's pieces, the `source` of its row, and its first column.
/// They are those that [`copy_rows`] gives it with [`PIECE_LANES`] to a row.
pub fn for_each_piece<K: Kernel, S: Shape>(
    tile: &mut SharedTile<S>,
    source: impl Fn(u32) -> [u64; 2],
    visit: impl Fn(u32, [u64; 2], u32),
) {
    let (batch, mut own_source) = (batch_rows::<K, S>(), [0; 2]);
    for_each_period::<K, S>(|row| {
        let lane = warp::lane();
        if row % batch == 0 {
            own_source = source(row + lane);
        }
        let from = own_source.map(|it| warp::u64_from_lane(it, row % batch + lane / PIECE_LANES));
        let mut place = own_piece(tile) + row * PANEL_BYTES;
        let mut column = lane % PIECE_LANES * PIECE_COLUMNS;
        for _ in 0..math::opaque(S::PANELS) {
            math::keep_rolled();
            visit(place, from, column);
            (place, column) = (place + S::PANEL_STRIDE, column + PANEL_BYTES / 2);
        }
    });
}

/// Starts copying a 16-bit piece to its two places, or zeros unless it `is_live`.
///
/// # Safety
/// `place` is the first, and no one else is using them. A live piece has 32 bytes at `from`.
pub unsafe fn copy_piece(place: u32, from: u64, is_live: bool) {
    for byte in [0, VECTOR_BYTES] {
        let live = if is_live { VECTOR_BYTES } else { 0 };
        // SAFETY: the caller's promise.
        unsafe { shared::copy_async(place ^ byte, from + u64::from(byte), live) };
    }
}

/// Stores a 16-bit piece in its two places.
///
/// # Safety
/// `place` is the first, and no one else is using them.
pub unsafe fn store_piece(place: u32, [[a, b], [c, d], [e, f], [g, h]]: [[u32; 2]; 4]) {
    // SAFETY: the caller's promise.
    unsafe {
        shared::store_u32x4(place, [a, b, c, d]);
        shared::store_u32x4(place ^ VECTOR_BYTES, [e, f, g, h]);
    }
}

/// Copies the keys from `first_key` on of a transposed V, whose `rows` rows lie `stride` apart.
///
/// # Safety
/// Each row holds every `visible` key.
pub unsafe fn copy_transposed<S: Shape>(
    tile: &mut SharedTile<S>,
    source: u64,
    stride: u64,
    rows: u32,
    first_key: u32,
    visible: KeySet,
) {
    // Rows may start at any even address, so values come one by one. Many loads in flight hide that.
    const IN_FLIGHT: u32 = 8;
    for panel in 0..math::opaque(S::PANELS) {
        // Each lane has one pair of keys in every row.
        let byte = panel * PANEL_BYTES + warp::lane() * 4;
        let key = first_key + byte / 2;
        let (mut from, mut first_row) = (source + u64::from(key) * 2, 0);
        while first_row < math::opaque(S::ROWS) {
            let seen = if first_row < rows { visible.bits(key) } else { 0 };
            let mut pairs = [[0; 2]; IN_FLIGHT as usize];
            for pair in &mut pairs {
                for (index, value) in pair.iter_mut().enumerate() {
                    let (exists, address) = (seen & (1 << index) != 0, from + index as u64 * 2);
                    // SAFETY: the caller's promise; `rows` is a multiple of `IN_FLIGHT`.
                    *value = unsafe { global::load_if::<16>(exists, address) };
                }
                from += stride;
            }
            for (row, &[low, high]) in (first_row..).zip(&pairs) {
                // SAFETY: the place lies in the tile.
                unsafe { shared::store(tile.swizzled(row, byte), low | (high << 16)) };
            }
            first_row += IN_FLIGHT;
        }
    }
}

/// The same into a tile that has a row for each key.
///
/// # Safety
/// Likewise.
pub unsafe fn transpose<K: Kernel, S: Shape>(
    tile: &mut SharedTile<S>,
    source: u64,
    stride: u64,
    rows: u32,
    first_key: u32,
    visible: KeySet,
) {
    // A task is one step of a key's columns, and neighbouring lanes have neighbouring keys.
    let mut task = own_turn::<K>() * warp::LANES + warp::lane();
    while task < math::opaque(S::BYTES / STEP_BYTES) {
        math::keep_rolled();
        let (key, first_row) = (task % S::ROWS, task / S::ROWS * STEP);
        let mut from = source + u64::from(first_key + key) * 2 + u64::from(first_row) * stride;
        let mut pairs = [0; STEP as usize / 2];
        for row in 0..STEP {
            let exists = visible.contains(first_key + key) & (first_row + row / 8 * 8 < rows);
            // SAFETY: the caller's promise; `rows` is a multiple of eight.
            pairs[row as usize / 2] |=
                unsafe { global::load_if::<16>(exists, from) } << (row % 2 * 16);
            from += stride;
        }
        let [a, b, c, d, e, f, g, h] = pairs;
        // SAFETY: the places lie in the tile, and are this task's.
        unsafe {
            shared::store_u32x4(tile.swizzled(key, 2 * first_row), [a, b, c, d]);
            shared::store_u32x4(tile.swizzled(key, 2 * first_row + VECTOR_BYTES), [e, f, g, h]);
        }
        task += K::CONFIG.gather.warps * warp::LANES;
    }
    warp::sync();
}
