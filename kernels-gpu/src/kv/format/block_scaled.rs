//! Rows of e4m3 that bring their own scales: DeepSeek's, and those with one scale for each token and head.

use fmha_abi::{AppendParams, Blocks, PANEL_BYTES, PIECE_COLUMNS};

use super::e4m3::widen_in_place;
use super::{CacheFormat, E4m3, NewPiece, Row};
use crate::arch::element::{Element, F16};
use crate::arch::{e4m3, global, math, shared, warp};
use crate::kernel::Kernel;
use crate::kv::gather;
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

const PANEL_COLUMNS: u32 = PANEL_BYTES / 2;
const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// e4m3 with a scale for each of a row's [`Blocks`]. A value is the product, rounded to the kernel's type.
pub struct BlockScaled;

/// Where the scale of a `column` lies among its row's, in bytes.
fn scale_offset(blocks: Blocks, column: u32) -> u32 {
    let block = column >> blocks.columns_log2;
    if blocks.has_byte_scales != 0 { block } else { 4 * block }
}

impl CacheFormat for BlockScaled {
    /// A piece's bytes go to its first place, and the word that has its scale waits in the second.
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        Row { bytes: columns, first_column, blocks }: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        gather::for_each_piece::<K, S>(tile, source, |place, [row, side], column| {
            let column = first_column + column;
            let is_live = (row != 0) & (column < columns);
            // SAFETY: a live piece is in its row and has a scale, and both places are this lane's.
            unsafe {
                if let Some(past) = column.checked_sub(blocks.quantised_columns) {
                    let from = row + u64::from(blocks.rest_offset + 2 * past);
                    return gather::copy_piece(place, from, is_live);
                }
                let live = |bytes| if is_live { bytes } else { 0 };
                let word = side + u64::from(scale_offset(blocks, column) & !3);
                shared::copy_async(place, row + u64::from(column), live(VECTOR_BYTES));
                shared::copy_word_async(place ^ VECTOR_BYTES, word, live(4));
            }
        });
        let widener = |panel: u32, second_place| {
            // SAFETY: this lane's copy has landed there.
            let word = unsafe { shared::load(second_place) };
            let byte = scale_offset(blocks, first_column + panel * PANEL_COLUMNS) % 4;
            let power = (word >> (8 * byte) & 0xff) << MANTISSA_BITS;
            let scale = f32::from_bits(if blocks.has_byte_scales != 0 { power } else { word });
            move |bytes| {
                e4m3::to_f16(bytes)
                    .map(F16::unpack)
                    .map(|[a, b]| K::Element::pack(a * scale, b * scale))
            }
        };
        let panels = blocks.quantised_columns.saturating_sub(first_column) / PANEL_COLUMNS;
        // SAFETY: the copies have just been started.
        unsafe { widen_in_place::<K, S, _>(tile, panels.min(S::PANELS), false, widener) };
    }

    /// The lanes of a block are neighbours, and find its largest magnitude together.
    unsafe fn store<E: Element>(params: &AppendParams, piece: NewPiece) {
        let (blocks, mut largest) = (params.blocks, 0.0);
        for &pair in piece.values.as_flattened() {
            let [a, b] = E::unpack(pair);
            largest = math::max(largest, math::max_magnitude(a, b));
        }
        let block_lanes = piece.lanes.min((1 << blocks.columns_log2) / PIECE_COLUMNS);
        let mut distance = 1;
        while distance < block_lanes {
            math::keep_rolled();
            largest = math::max(largest, warp::from_partner(largest, distance));
            distance *= 2;
        }

        let mut bits = math::max(largest / e4m3::MAX, params.least_scale).to_bits();
        if params.has_power_scales != 0 {
            bits = bits.next_multiple_of(1 << MANTISSA_BITS);
        }
        let to = piece.side + u64::from(scale_offset(blocks, piece.vectors[0] * PIECE_COLUMNS / 2));
        // SAFETY: the caller's promise, and each of the row's blocks has a scale.
        unsafe {
            if piece.exists[0] & (warp::lane() & (block_lanes - 1) == 0) {
                match blocks.has_byte_scales {
                    0 => global::store_u32(to, bits),
                    _ => global::store_u8(to, bits >> MANTISSA_BITS),
                }
            }
            E4m3::store::<E>(params, NewPiece { scale: f32::from_bits(bits), ..piece });
        }
    }
}
