//! Rows that need no conversion.

use fmha_abi::AppendParams;

use super::{CacheFormat, NewPiece, Row};
use crate::arch::element::Element;
use crate::arch::global;
use crate::kernel::Kernel;
use crate::kv::gather;
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// The kernel's own 16-bit type.
pub struct Half;

impl CacheFormat for Half {
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        let row_lanes = K::CONFIG.gather.row_lanes.min(S::ROW_BYTES / VECTOR_BYTES);
        let bytes = 2 * row.first_column..row.bytes;
        // SAFETY: the caller's promise.
        unsafe { gather::copy_rows::<K, S>(tile, bytes, row_lanes, 1, |row| source(row)[0]) };
    }

    unsafe fn store<E: Element>(_: &AppendParams, piece: NewPiece) {
        for half in 0..2 {
            let to = piece.row + u64::from(piece.vectors[half] * VECTOR_BYTES);
            // SAFETY: the caller's promise.
            unsafe { global::store_u32x4_if(piece.exists[half], to, piece.values[half]) };
        }
    }
}
