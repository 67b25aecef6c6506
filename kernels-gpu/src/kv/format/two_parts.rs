//! MLA's rows when the part that carries the position has a tensor of its own.

use fmha_abi::{AppendParams, PE_COLUMNS};

use super::{CacheFormat, Half, NewPiece, Row};
use crate::arch::element::Element;
use crate::kernel::Kernel;
use crate::kv::gather;
use crate::tile::{Shape, SharedTile};

/// The kernel's own 16-bit type, with the last [`PE_COLUMNS`] in the side tensor.
pub struct TwoParts;

impl CacheFormat for TwoParts {
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        gather::for_each_piece::<K, S>(tile, source, |place, [first, last], column| {
            let byte = 2 * (row.first_column + column);
            let from = match byte.checked_sub(row.bytes) {
                None => first + u64::from(byte),
                Some(byte) => last + u64::from(byte),
            };
            let is_live = (first != 0) & (byte < row.bytes + 2 * PE_COLUMNS);
            // SAFETY: both parts are whole pieces, and the place is this lane's.
            unsafe { gather::copy_piece(place, from, is_live) };
        });
    }

    /// Each part is appended as a row of its own.
    unsafe fn store<E: Element>(params: &AppendParams, piece: NewPiece) {
        // SAFETY: the caller's promise.
        unsafe { Half::store::<E>(params, piece) }
    }
}
