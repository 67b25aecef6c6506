//! Loads and dequantises 16 rows of a tile, in a warp that does nothing else.
//!
//! A lane has a [piece](gather::PIECE_LANES) of two rows in each panel, and converts a *pair* of panels at a time.
//! The first pair comes to its registers, so it is on its way before the tile is free. The others come by `cp.async`
//! while that is converted, and are widened where they land. Taken through registers too, each would wait for L2.

use core::marker::PhantomData;
use core::ops::Range;

use fmha_abi::{PANEL_BYTES, PIECE_COLUMNS};

use super::{CacheFormat, PANEL_COLUMNS, Row};
use crate::arch::element::Element;
use crate::arch::{global, math, shared, warp};
use crate::kv::gather::{self, PERIOD_ROWS, PIECE_LANES};
use crate::tile::VECTOR_BYTES;

/// The bytes of a lane's pieces, for each panel of a pair and each of its rows.
type Pair = [[[u32; 4]; 2]; 2];

/// A warp's rows on their way.
pub struct Streamed<F> {
    row: Row,
    /// The panels that are wanted, counted from the start of a whole row.
    panels: Range<u32>,
    /// Where this lane's first piece of each of its two rows lies, and the columns from there on.
    sources: [(u64, u32); 2],
    /// For each, the word that has the scales of one pair. A quad so holds all that a row can have.
    words: [u32; 2],
    first_pair: Pair,
    format: PhantomData<F>,
}

fn own_column() -> u32 {
    warp::lane() % PIECE_LANES * PIECE_COLUMNS
}

impl<F: CacheFormat> Streamed<F> {
    /// Starts on so many `panels` of the rows that `source` gives for the numbers below 16. The first begins a pair.
    ///
    /// # Safety
    /// As for [`CacheFormat::load`].
    pub unsafe fn start(row: Row, panels: u32, source: impl Fn(u32) -> [u64; 2]) -> Self {
        let (lane, first) = (warp::lane(), row.first_column / PANEL_COLUMNS);
        let addresses = [0, PERIOD_ROWS].map(|upper| source(upper + lane / PIECE_LANES));
        let sources = addresses.map(|[address, _]| {
            let room = if address == 0 { 0 } else { row.bytes.saturating_sub(own_column()) };
            (address + u64::from(own_column()), room)
        });
        let first_pair = [first, first + 1].map(|panel| {
            let column = panel * PANEL_COLUMNS;
            sources.map(|(piece, room)| {
                let is_live = column < room.min(F::quantised_columns(row));
                // SAFETY: a live piece is in its row.
                unsafe { global::load_u32x4_cached_if(is_live, piece + u64::from(column)) }
            })
        });
        let mut words = [0; 2];
        let column = lane % PIECE_LANES * 2 * PANEL_COLUMNS;
        if let Some(offset) = F::scale_word(row, column) {
            let has_scale = column < row.bytes.min(F::quantised_columns(row));
            // SAFETY: the row exists, and has that scale.
            let load = |[address, side]: [u64; 2]| unsafe {
                global::load_if::<32>(has_scale & (address != 0), side + u64::from(offset))
            };
            words = addresses.map(load);
        }
        Self { row, panels: first..first + panels, sources, words, first_pair, format: PhantomData }
    }

    /// Stores them. `place(nth)` is the first place of this lane's upper piece in their `nth` panel.
    ///
    /// # Safety
    /// No one else is using the warp's rows of those panels.
    pub unsafe fn store<E: Element>(self, place: impl Fn(u32) -> u32) {
        let (start, end) = (self.panels.start, math::opaque(self.quantised_end()));
        let place =
            |panel: u32, nth: usize| place(panel - start) + nth as u32 * PERIOD_ROWS * PANEL_BYTES;
        // SAFETY: the caller's promise.
        unsafe { self.copy_others(place) };
        let (mut first, mut pair) = (start, self.first_pair);
        // Unrolled, this would not fit in the instruction cache beside the consumers' loops.
        while first < end {
            math::keep_rolled();
            let words = self.words.map(|word| warp::from_quad_lane(word, first / 2));
            for (panel, pieces) in [(first, pair[0]), (first + 1, pair[1])] {
                if panel == first || panel < end {
                    for nth in 0..2 {
                        let widen = F::widener::<E>(self.row, panel * PANEL_COLUMNS, words[nth]);
                        // SAFETY: the caller's promise, and the piece is this lane's.
                        unsafe { gather::store_piece(place(panel, nth), pieces[nth].map(widen)) };
                    }
                }
            }
            first += 2;
            shared::wait_copies();
            // Reading the last panel again is cheaper than a branch.
            pair = [first, first + 1].map(|panel| {
                // SAFETY: likewise, and this lane's copies have landed.
                [0, 1].map(|nth| unsafe { shared::load_u32x4(place(panel.min(end - 1), nth)) })
            });
        }
    }

    /// The first of the panels that is not quantised.
    fn quantised_end(&self) -> u32 {
        self.panels.end.min(F::quantised_columns(self.row) / PANEL_COLUMNS)
    }

    /// Starts copying the quantised panels after the first pair, and those that have 16 bits already.
    ///
    /// # Safety
    /// `place(panel, nth)` is this lane's in its `nth` row.
    unsafe fn copy_others(&self, place: impl Fn(u32, usize) -> u32) {
        for panel in self.panels.start + 2..self.panels.end {
            if panel >= self.quantised_end() {
                break;
            }
            let column = panel * PANEL_COLUMNS;
            for (nth, (piece, room)) in self.sources.into_iter().enumerate() {
                let live = if column < room { VECTOR_BYTES } else { 0 };
                // SAFETY: the caller's promise, and a live piece is in its row.
                unsafe { shared::copy_async(place(panel, nth), piece + u64::from(column), live) };
            }
        }
        let mut panel = self.quantised_end().max(self.panels.start);
        while panel < self.panels.end {
            math::keep_rolled();
            let column = panel * PANEL_COLUMNS;
            let past = column - F::quantised_columns(self.row);
            let offset = u64::from(self.row.blocks.rest_offset + 2 * past + own_column());
            for (nth, (piece, room)) in self.sources.into_iter().enumerate() {
                // SAFETY: likewise.
                unsafe { gather::copy_piece(place(panel, nth), piece + offset, column < room) };
            }
            panel = math::opaque(panel + 1);
        }
    }
}
