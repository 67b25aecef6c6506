//! Dequantises rows on their way from global memory to a tile, so that they pass through shared memory only once.
//!
//! A warp has 16 rows, and a lane has a [piece](gather::PIECE_LANES) of two of them in each panel. It loads a *pair*
//! of panels while it converts the pair before, which takes about as long as L2 takes to answer. Unrolled, that loop
//! would not fit in the instruction cache beside the consumers'.

use core::marker::PhantomData;

use fmha_abi::{PANEL_BYTES, PIECE_COLUMNS};

use super::{CacheFormat, PANEL_COLUMNS, Panel, Row};
use crate::arch::element::Element;
use crate::arch::{global, math, warp};
use crate::kv::gather::{self, PERIOD_ROWS, PIECE_LANES};

/// The bytes of a lane's pieces, for each panel of a pair and each of its rows.
type Pair = [[[u32; 4]; 2]; 2];

/// A warp's rows on their way.
pub struct Streamed<F> {
    row: Row,
    /// The panel after their last, counted from the start of a whole row.
    end: u32,
    /// Where this lane's first piece of each of its two rows lies, and the columns from there on.
    sources: [(u64, u32); 2],
    /// For each, the word that has the scales of one pair. A quad so holds those of all that a row can have.
    words: [u32; 2],
    next: Pair,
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
        let lane = warp::lane();
        let sources = [0, PERIOD_ROWS].map(|first| source(first + lane / PIECE_LANES));
        let own = |[address, _]: [u64; 2]| {
            let room = if address == 0 { 0 } else { row.bytes.saturating_sub(own_column()) };
            (address + u64::from(own_column()), room)
        };
        let mut rows = Self {
            row,
            end: row.first_column / PANEL_COLUMNS + panels,
            sources: sources.map(own),
            words: [0; 2],
            next: [[[0; 4]; 2]; 2],
            format: PhantomData,
        };
        rows.next = rows.load(row.first_column / PANEL_COLUMNS);
        let column = lane % PIECE_LANES * 2 * PANEL_COLUMNS;
        let offset = match F::panel(row, column) {
            Panel::Bytes { scale_offset } => scale_offset,
            Panel::Half { .. } => None,
        };
        rows.words = sources.map(|[address, side]| {
            let is_live = offset.is_some() & (address != 0) & (column < row.bytes);
            // SAFETY: a panel that a row has, has a scale.
            unsafe { global::load_if::<32>(is_live, side + u64::from(offset.unwrap_or(0))) }
        });
        rows
    }

    /// Stores them. `place(nth)` is the first place of this lane's upper piece in their `nth` panel. Those that have
    /// 16 bits already come by `cp.async`.
    ///
    /// # Safety
    /// No one else is using the warp's rows of those panels.
    pub unsafe fn store<E: Element>(mut self, place: impl Fn(u32) -> u32) {
        let start = self.row.first_column / PANEL_COLUMNS;
        let place =
            |panel: u32, nth: usize| place(panel - start) + nth as u32 * PERIOD_ROWS * PANEL_BYTES;
        let mut end = math::opaque(self.end);
        while end > start
            && let Panel::Half { offset } = F::panel(self.row, (end - 1) * PANEL_COLUMNS)
        {
            math::keep_rolled();
            end -= 1;
            for (nth, (piece, room)) in self.sources.into_iter().enumerate() {
                let (from, is_live) =
                    (piece + u64::from(offset + own_column()), end * PANEL_COLUMNS < room);
                // SAFETY: the caller's promise. The piece is this lane's, and a live one is in its row.
                unsafe { gather::copy_piece(place(end, nth), from, is_live) };
            }
        }
        let mut first = start;
        while first < end {
            math::keep_rolled();
            let (due, row) = (self.next, self.row);
            let words = self.words.map(|word| warp::from_quad_lane(word, first / 2));
            let convert = |further: usize, nth: usize| {
                let panel = first + further as u32;
                let widen = F::widener::<E>(row, panel * PANEL_COLUMNS, words[nth]);
                // SAFETY: likewise.
                unsafe { gather::store_piece(place(panel, nth), due[further][nth].map(widen)) };
            };
            self.prefetch(first + 2, end);
            convert(0, 0);
            convert(0, 1);
            self.next = self.load(first + 2);
            if first + 1 < end {
                convert(1, 0);
                convert(1, 1);
            }
            first += 2;
        }
    }

    /// Has L1 fetch the pair from the panel `first` on. There are no registers for it until half of this one is done.
    fn prefetch(&self, first: u32, end: u32) {
        for panel in [first, first + 1] {
            for (piece, room) in self.sources {
                let column = panel * PANEL_COLUMNS;
                // SAFETY: the piece is in its row.
                unsafe {
                    global::prefetch_to_l1_if(
                        (column < room) & (panel < end),
                        piece + u64::from(column),
                    )
                };
            }
        }
    }

    /// Starts loading the pair from the panel `first` on. What does not exist, or has 16 bits, is zeros.
    fn load(&self, first: u32) -> Pair {
        [first, first + 1].map(|panel| {
            let column = panel * PANEL_COLUMNS;
            let has_bytes =
                (panel < self.end) & matches!(F::panel(self.row, column), Panel::Bytes { .. });
            self.sources.map(|(piece, room)| {
                let (is_live, from) = (has_bytes & (column < room), piece + u64::from(column));
                // SAFETY: a live piece is in its row.
                unsafe { global::load_u32x4_cached_if(is_live, from) }
            })
        })
    }
}
