//! Rows of e4m3, which are widened where they land.

use fmha_abi::{AppendParams, PANEL_BYTES};

use super::{CacheFormat, NewPiece, Row};
use crate::arch::element::Element;
use crate::arch::{e4m3, global, math, shared};
use crate::kernel::Kernel;
use crate::kv::gather::{self, PIECE_LANES};
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// e4m3, whose [scale](crate::kv::scale) is the same for all of a sequence's tokens.
pub struct E4m3;

impl CacheFormat for E4m3 {
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        let bytes = row.first_column..row.bytes;
        // SAFETY: the caller's promise, and the copies are those of pieces.
        unsafe {
            gather::copy_rows::<K, S>(tile, bytes, PIECE_LANES, 2, |row| source(row)[0]);
            widen_in_place::<K, S, _>(tile, S::PANELS, true, |_, _| K::Element::from_e4m3);
        }
    }

    unsafe fn store<E: Element>(_: &AppendParams, piece: NewPiece) {
        for half in (0..2).filter(|&half| piece.exists[half]) {
            // It divides, as a product with the reciprocal would round some ties the other way.
            let word = |[a, b]: [f32; 2], [c, d]: [f32; 2]| {
                e4m3::pack([a, b, c, d].map(|x| x / piece.scale))
            };
            let [a, b, c, d] = piece.values[half].map(E::unpack);
            let to = piece.row + u64::from(piece.vectors[half] * VECTOR_BYTES / 2);
            // SAFETY: the caller's promise.
            unsafe { global::store_u32x2_if(true, to, [word(a, b), word(c, d)]) };
        }
    }
}

/// Waits for this lane's copies, and widens each of its pieces in the first `panels` into both its places.
/// `widener(panel, second place)` is what turns four of a piece's bytes into two pairs. Taking pieces
/// `in_pairs` hides more latency, and needs more registers.
///
/// # Safety
/// The lane has started a copy to the first place of each of its [pieces](gather::for_each_piece).
pub(super) unsafe fn widen_in_place<K: Kernel, S: Shape, W: Fn(u32) -> [u32; 2]>(
    tile: &mut SharedTile<S>,
    panels: u32,
    in_pairs: bool,
    widener: impl Fn(u32, u32) -> W,
) {
    // Panels follow one another, so every eight rows of any are one period of the swizzle.
    const PERIOD_BYTES: u32 = 8 * PANEL_BYTES;
    shared::wait_copies();
    let (own, end) = (gather::own_piece(tile), panels * S::PANEL_STRIDE);
    // Each warp finds the periods that it has copied at this distance. A pair lies in one panel.
    let (turn, warps) = (gather::own_turn::<K>(), K::CONFIG.gathering_warps().min(S::ROWS / 8));
    let (spacing, are_paired) =
        (warps * PERIOD_BYTES, in_pairs && (S::ROWS / 8 / warps).is_multiple_of(2));
    let mut offset = if turn < warps { turn * PERIOD_BYTES } else { end };
    while offset < math::opaque(end) {
        math::keep_rolled();
        let places = [own + offset, own + offset + spacing];
        let places = &places[..if are_paired { 2 } else { 1 }];
        let pieces = [places[0], places[places.len() - 1]].map(|place| {
            // SAFETY: the place lies in the tile, and this lane has copied to it.
            let vector = unsafe { shared::load_u32x4(place) };
            (vector, widener(offset / S::PANEL_STRIDE, place ^ VECTOR_BYTES))
        });
        for (&place, (vector, widen)) in places.iter().zip(&pieces) {
            for half in 0..2 {
                let [[a, b], [c, d]] = [widen(vector[2 * half]), widen(vector[2 * half + 1])];
                // SAFETY: no other lane uses either place.
                unsafe { shared::store_u32x4(place ^ (half as u32 * VECTOR_BYTES), [a, b, c, d]) };
            }
        }
        offset += places.len() as u32 * spacing;
    }
}
