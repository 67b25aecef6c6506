//! A tile of 16-bit rows, held in a CTA's registers.
//!
//! A warp has 16 tokens. Each eight lanes have four of those, and read a whole line of a row at a time.

use core::hint::select_unpredictable as select;

use fmha_abi::{QUANTISE_THREADS, QUANTISE_TOKENS, UNBOUNDED};

use super::head::Head;
use super::live;
use crate::arch::element::Element;
use crate::arch::{cta, global, math, warp};

/// Columns in a panel: one line of memory.
pub const PANEL_COLUMNS: u32 = 64;
/// The adjacent columns that a lane has of each panel.
pub const LANE_COLUMNS: usize = 8;
/// The lanes that share a row.
pub const ROW_LANES: u32 = PANEL_COLUMNS / LANE_COLUMNS as u32;
/// The adjacent tokens that a lane has a part of.
pub const LANE_ROWS: usize = (QUANTISE_TOKENS * ROW_LANES / QUANTISE_THREADS) as usize;

/// The token of one of this lane's rows, in the tile that starts at `first`.
pub fn token(first: u32, row: usize) -> u32 {
    first + cta::thread() / ROW_LANES * LANE_ROWS as u32 + row as u32
}

/// This lane's first column in a panel.
pub fn column(panel: usize) -> u32 {
    panel as u32 * PANEL_COLUMNS + cta::thread() % ROW_LANES * LANE_COLUMNS as u32
}

/// Gives each row to one of the lanes that share it: that lane's token, and its one of `values`. The
/// other lanes get a token past every bound.
pub fn deal(first: u32, [a, b, c, d]: [f32; LANE_ROWS]) -> (u32, f32) {
    let row = cta::thread() % ROW_LANES;
    let value = select(row & 2 == 0, select(row & 1 == 0, a, b), select(row & 1 == 0, c, d));
    (select(row < LANE_ROWS as u32, token(first, 0) + row, UNBOUNDED), value)
}

/// Joins the values of the lanes that share a row.
pub fn across_row(mut value: f32, join: impl Fn(f32, f32) -> f32) -> f32 {
    for mask in [1, 2, 4] {
        value = join(value, warp::from_partner(value, mask));
    }
    value
}

/// This lane's part of a tile. Rows that are not live, and columns past the last, are zeros.
pub struct Tile<const PANELS: usize> {
    /// The tile's first token.
    pub first: u32,
    /// A bit for each row that is wanted, and above those one for each that is also live.
    flags: u32,
    pairs: [[[u32; LANE_COLUMNS / 2]; PANELS]; LANE_ROWS],
}

impl<const PANELS: usize> Tile<PANELS> {
    /// Starts all its loads at once. `AGAIN` says that it will be loaded again soon.
    pub fn load<const AGAIN: bool>(head: &Head, first: u32) -> Self {
        let (first_token, first_column) = (token(math::opaque(first), 0), column(0));
        let (head, wanted) = (head.after(first), head.wanted.bits(first_token) % (1 << LANE_ROWS));
        let live = wanted & live::bits(&head, first_token);
        let sources = head.sources::<LANE_ROWS>(first_token, live);
        let mut pairs = [[[0; _]; PANELS]; LANE_ROWS];
        for row in 0..LANE_ROWS {
            for panel in 0..PANELS {
                let column = first_column + panel as u32 * PANEL_COLUMNS;
                let chosen = (sources[row] != 0) & (column < head.tensor.dim);
                let address = sources[row] + u64::from(column) * 2;
                // SAFETY: a row has `dim` columns.
                pairs[row][panel] = unsafe { global::load_u32x4_if::<AGAIN>(chosen, address) };
            }
        }
        Self { first, flags: math::opaque(wanted | (live << LANE_ROWS)), pairs }
    }

    /// Whether one of this lane's rows is wanted.
    pub fn has(&self, row: usize) -> bool {
        self.flags & (1 << row) != 0
    }

    /// Whether some query sees it, too.
    pub fn is_live(&self, row: usize) -> bool {
        self.has(LANE_ROWS + row)
    }

    /// This lane's values in a row and panel.
    pub fn values<E: Element>(&self, row: usize, panel: usize) -> [f32; LANE_COLUMNS] {
        let [a, b, c, d] = self.pairs[row][panel];
        let ([a, b], [c, d], [e, f], [g, h]) =
            (E::unpack(a), E::unpack(b), E::unpack(c), E::unpack(d));
        [a, b, c, d, e, f, g, h]
    }

    /// The same tile, made to depend on a `scale` by its sign, which is clear. ptxas then widens the
    /// values again, and does not keep them from before in twice the registers.
    pub fn after(mut self, scale: f32) -> Self {
        let zero = math::opaque(scale.to_bits()) >> 31;
        for pair in self.pairs.as_flattened_mut().as_flattened_mut() {
            *pair ^= zero;
        }
        self
    }
}
