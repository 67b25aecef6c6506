//! Rows of e4m3, which are widened where they land.

use core::array;

use fmha_abi::{AppendParams, PANEL_BYTES};

use super::{CacheFormat, NewPiece, Row};
use crate::arch::element::Element;
use crate::arch::{e4m3, global, math, shared, warp};
use crate::kernel::Kernel;
use crate::kv::gather::{self, PIECE_LANES};
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// e4m3, whose [scale](crate::kv::scale) is the same for all of a sequence's tokens.
pub struct E4m3;

impl CacheFormat for E4m3 {
    const HAS_8_BITS: bool = true;

    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        let bytes = row.first_column..row.bytes;
        // SAFETY: the caller's promise, and the copies are those of pieces.
        unsafe { gather::copy_rows::<K, S>(tile, bytes, PIECE_LANES, 2, |row| source(row)[0]) };
    }

    unsafe fn dequantise<K: Kernel, S: Shape>(tile: &SharedTile<S>, first_row: u32, _: Row) {
        // SAFETY: the caller's promise.
        unsafe { widen_in_place::<S, _, 2>(tile, first_row, S::PANELS, |_| K::Element::from_e4m3) };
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

/// Widens this lane's [piece](gather::PIECE_LANES) of the first `panels`, from its first place into both.
/// `widener(panel)` is what turns four of its bytes into two pairs. Reading several `AT_ONCE` hides more latency,
/// and needs more registers.
///
/// # Safety
/// As for [`CacheFormat::dequantise`].
pub(super) unsafe fn widen_in_place<S: Shape, W: Fn(u32) -> [u32; 2], const AT_ONCE: usize>(
    tile: &SharedTile<S>,
    first_row: u32,
    panels: u32,
    widener: impl Fn(u32) -> W,
) {
    let (own, mut first) = (gather::own_piece(tile) + first_row * PANEL_BYTES, 0);
    while first < math::opaque(panels) {
        math::keep_rolled();
        // Past the last panel, that one is read again.
        let pieces: [_; AT_ONCE] = array::from_fn(|nth| {
            let panel = if nth == 0 { first } else { (first + nth as u32).min(panels - 1) };
            let place = own + panel * S::PANEL_STRIDE;
            // SAFETY: the place lies in the tile.
            (place, unsafe { shared::load_u32x4(place) }, widener(panel))
        });
        warp::sync();
        for (place, vector, widen) in &pieces {
            // SAFETY: both places are this lane's, and all lanes have read what they held.
            unsafe { gather::store_piece(*place, vector.map(widen)) };
        }
        first += AT_ONCE as u32;
    }
}
