//! Rows of e4m3 that bring their own scales: DeepSeek's, and those with one scale for each token and head.

use core::array;

use fmha_abi::{AppendParams, Blocks, PANEL_BYTES, PIECE_COLUMNS};

use super::e4m3::widen_in_place;
use super::{CacheFormat, E4m3, NewPiece, PANEL_COLUMNS, Row};
use crate::arch::element::{Element, F16};
use crate::arch::{e4m3, global, math, shared, warp};
use crate::kernel::Kernel;
use crate::kv::gather::{self, PERIOD_ROWS, PIECE_LANES};
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

const MANTISSA_BITS: u32 = f32::MANTISSA_DIGITS - 1;

/// e4m3 with a scale for each of a row's [`Blocks`]. A value is the product, rounded to the kernel's type.
pub struct BlockScaled;

/// Where the scale of a `column` lies among its row's, in bytes.
fn scale_offset(blocks: Blocks, column: u32) -> u32 {
    let block = column >> blocks.columns_log2;
    if blocks.has_byte_scales != 0 { block } else { 4 * block }
}

/// Where the scale of a `row` waits in the first panel.
fn scale_place<S: Shape>(tile: &SharedTile<S>, row: u32) -> u32 {
    tile.swizzled(row, VECTOR_BYTES)
}

impl BlockScaled {
    /// Four `bytes` with this `scale` as two pairs.
    pub(super) fn widen<E: Element>(bytes: u32, scale: f32) -> [u32; 2] {
        e4m3::to_f16(bytes).map(F16::unpack).map(|[a, b]| E::pack(a * scale, b * scale))
    }
}

impl CacheFormat for BlockScaled {
    const HAS_8_BITS: bool = true;

    /// A piece's bytes go to its first place. The word that has a panel's scale waits in the row's second.
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        Row { bytes: columns, first_column, blocks }: Row,
        source: impl Fn(u32) -> [u64; 2],
    ) {
        gather::for_each_batch::<K, S>(|first_row, rows| {
            let (lane, [own_row, side]) = (warp::lane(), source(first_row + warp::lane()));
            let (first_piece, own_column) =
                (gather::own_piece(tile), lane % PIECE_LANES * PIECE_COLUMNS);
            let own_rows: [_; 4] = array::from_fn(|nth| match nth as u32 * PERIOD_ROWS {
                skipped if skipped < rows => {
                    warp::u64_from_lane(own_row, skipped + lane / PIECE_LANES)
                }
                _ => 0,
            });
            let (mut column, mut offset) = (0, first_row * PANEL_BYTES);
            while column < math::opaque(S::PANELS * PANEL_COLUMNS) {
                math::keep_rolled();
                let room = columns.saturating_sub(first_column + column);
                let piece = |nth: usize| {
                    let place = first_piece + offset + nth as u32 * PERIOD_ROWS * PANEL_BYTES;
                    (place, own_rows[nth], (own_rows[nth] != 0) & (own_column < room))
                };
                let pieces = (0..(rows / PERIOD_ROWS) as usize).map(piece);
                let start = first_column + column;
                if let Some(past) = start.checked_sub(blocks.quantised_columns) {
                    let byte = u64::from(blocks.rest_offset + 2 * (past + own_column));
                    for (place, row, is_live) in pieces {
                        // SAFETY: a live piece is in its row, and the place lies in the tile.
                        unsafe { gather::copy_piece(place, row + byte, is_live) };
                    }
                } else {
                    for (place, row, is_live) in pieces {
                        let from = row + u64::from(start + own_column);
                        // SAFETY: likewise.
                        unsafe {
                            shared::copy_async(place, from, VECTOR_BYTES * u32::from(is_live))
                        };
                    }
                    let word = side + u64::from(scale_offset(blocks, start) & !3);
                    let (to, live) =
                        (scale_place(tile, lane) + offset, (own_row != 0) & (room != 0));
                    // SAFETY: likewise, and each live panel has a scale.
                    unsafe {
                        shared::copy_word_async_if(lane < rows, to, word, 4 * u32::from(live))
                    };
                }
                (column, offset) = (column + PANEL_COLUMNS, offset + S::PANEL_STRIDE);
            }
        });
    }

    unsafe fn dequantise<K: Kernel, S: Shape>(
        tile: &SharedTile<S>,
        first_row: u32,
        row @ Row { first_column, blocks, .. }: Row,
    ) {
        let place = scale_place(tile, warp::lane() / PIECE_LANES) + first_row * PANEL_BYTES;
        let widener = |panel: u32| {
            // SAFETY: the copy has landed there.
            let word = unsafe { shared::load(place + panel * S::PANEL_STRIDE) };
            Self::widener::<K::Element>(row, first_column + panel * PANEL_COLUMNS, word)
        };
        let panels =
            (blocks.quantised_columns.saturating_sub(first_column) / PANEL_COLUMNS).min(S::PANELS);
        // SAFETY: the caller's promise. A load warp has registers for only one panel at a time.
        unsafe { widen_in_place::<S, _, 1>(tile, first_row, panels, widener) };
    }

    #[cfg(feature = "tma")]
    fn quantised_columns(row: Row) -> u32 {
        row.blocks.quantised_columns
    }

    #[cfg(feature = "tma")]
    fn scale_word(row: Row, column: u32) -> Option<u32> {
        Some(scale_offset(row.blocks, column) & !3)
    }

    fn widener<E: Element>(
        Row { blocks, .. }: Row,
        column: u32,
        word: u32,
    ) -> impl Fn(u32) -> [u32; 2] {
        let power = (word >> (8 * (scale_offset(blocks, column) % 4)) & 0xff) << MANTISSA_BITS;
        let scale = f32::from_bits(if blocks.has_byte_scales != 0 { power } else { word });
        move |bytes| Self::widen::<E>(bytes, scale)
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
