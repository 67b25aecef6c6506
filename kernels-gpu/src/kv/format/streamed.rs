//! Dequantises rows on their way from global memory to a tile, so that they pass through shared memory only once.
//!
//! A warp has 16 rows, and goes through their panels from the last to the first. A lane has a
//! [piece](gather::PIECE_LANES) of two rows in each. It loads a *pair* of panels while it converts the pair before,
//! which takes about as long as L2 takes to answer.

use core::marker::PhantomData;

use fmha_abi::{PANEL_BYTES, PIECE_COLUMNS};

use super::{CacheFormat, PANEL_COLUMNS, Panel, Row};
use crate::arch::element::Element;
use crate::arch::{global, math, warp};
use crate::kv::gather::{self, PERIOD_ROWS, PIECE_LANES};
use crate::tile::{Shape, SharedTile};

/// What a lane has of one row in a pair of panels: the bytes of its pieces, and the word that has both their scales.
#[derive(Clone, Copy)]
struct Pieces([[u32; 4]; 2], u32);

/// A warp's rows on their way.
pub struct Streamed<F, S> {
    row: Row,
    /// It is asked anew for each pair, which spares registers.
    source: S,
    lane: u32,
    /// The panels in a row, and those that are yet to be stored.
    panels: u32,
    left: u32,
    /// This pair and the next.
    loaded: [[Pieces; 2]; 2],
    format: PhantomData<F>,
}

impl<F: CacheFormat, S: Fn(u32) -> [u64; 2]> Streamed<F, S> {
    /// Starts on so many `panels` of the rows that `source` gives for the numbers below 16. The `row` starts at a pair.
    ///
    /// # Safety
    /// As for [`CacheFormat::load`].
    pub unsafe fn start(row: Row, panels: u32, source: S) -> Self {
        let (lane, loaded) = (warp::lane(), [[Pieces([[0; 4]; 2], 0); 2]; 2]);
        let mut rows =
            Self { row, source, lane, panels, left: panels, loaded, format: PhantomData };
        rows.loaded = [1, 2].map(|back| rows.load(panels.div_ceil(2) - back));
        rows
    }

    /// Fills this warp's rows of a `tile`, from `first_row` on, with the next panels. Those that have 16 bits
    /// already come by `cp.async`.
    ///
    /// # Safety
    /// No one else is using those rows, and there are so many panels left.
    pub unsafe fn store<E: Element, T: Shape>(&mut self, tile: &mut SharedTile<T>, first_row: u32) {
        let own = gather::own_piece(tile) + first_row * PANEL_BYTES;
        for in_tile in (0..T::PANELS).rev() {
            if self.left.is_multiple_of(2) && self.left < self.panels {
                self.next_pair();
            }
            self.left -= 1;
            let column = self.row.first_column + self.left * PANEL_COLUMNS;
            let place = |nth: u32| own + tile.offset(nth * PERIOD_ROWS, in_tile * PANEL_BYTES);
            if let Panel::Half { offset } = F::panel(self.row, column) {
                for nth in 0..2 {
                    let [row, _] = self.source(nth);
                    let from = row + u64::from(offset + 2 * self.own_column());
                    // SAFETY: the caller's promise. The piece is this lane's, and a live one is in its row.
                    unsafe { gather::copy_piece(place(nth), from, self.has(row, column)) };
                }
                continue;
            }
            for nth in 0..2 {
                let Pieces([even, odd], word) = self.loaded[0][nth as usize];
                let bytes = if self.left.is_multiple_of(2) { even } else { odd };
                let pairs = bytes.map(F::widener::<E>(self.row, column, word));
                // SAFETY: likewise.
                unsafe { gather::store_piece(place(nth), pairs) };
            }
        }
    }

    fn next_pair(&mut self) {
        self.loaded[0] = self.loaded[1];
        if let Some(pair) = (self.left / 2).checked_sub(2) {
            // A wait for one load is a wait for all that have been started. So the new addresses seem to depend on
            // the pair that is due: the top bit of a size is clear.
            self.lane |= self.loaded[0][0].0[0][0] & (math::opaque(self.row.bytes) >> 31);
            self.loaded[1] = self.load(pair);
        }
    }

    /// Starts loading this lane's pieces of a `pair`. Those that do not exist, or have 16 bits, are zeros.
    fn load(&self, pair: u32) -> [Pieces; 2] {
        let start = self.row.first_column;
        let columns = [0, 1].map(|nth| start + (2 * pair + nth) * PANEL_COLUMNS);
        [0, 1].map(|nth| {
            let [row, side] = self.source(nth);
            let piece = |column: u32| {
                let has_bytes = column < start + self.panels * PANEL_COLUMNS
                    && matches!(F::panel(self.row, column), Panel::Bytes { .. });
                let from = row + u64::from(self.own_column()) + u64::from(column);
                // SAFETY: a live piece is in its row.
                unsafe { global::load_u32x4_cached_if(has_bytes & self.has(row, column), from) }
            };
            let offset = match F::panel(self.row, columns[0]) {
                Panel::Bytes { scale_offset } => scale_offset,
                Panel::Half { .. } => None,
            };
            let is_live = offset.is_some() & self.has(row, columns[0]);
            // SAFETY: and it has a scale.
            let word =
                unsafe { global::load_if::<32>(is_live, side + u64::from(offset.unwrap_or(0))) };
            Pieces(columns.map(piece), word)
        })
    }

    /// Where the `nth` of this lane's rows lies.
    fn source(&self, nth: u32) -> [u64; 2] {
        (self.source)(nth * PERIOD_ROWS + self.lane / PIECE_LANES)
    }

    fn own_column(&self) -> u32 {
        self.lane % PIECE_LANES * PIECE_COLUMNS
    }

    /// Whether the `row` at this address has this lane's piece of the panel from `column` on.
    fn has(&self, row: u64, column: u32) -> bool {
        (row != 0) & (column + self.own_column() < self.row.bytes)
    }
}
