//! The layout of a matrix in shared memory.
//!
//! A tile is a run of panels, each 64 columns (128 bytes) wide and as tall as the tile. Within a row
//! of a panel the 16-byte chunks are swizzled by the row number, which spreads them over the banks.
//! A tile of 32 columns has one panel of half that width, with two rows to each step of the swizzle.

use fmha_abi::PANEL_COLUMNS;

use crate::ptx::descriptor::Descriptor;

/// Bytes in one row of a whole panel.
pub const ROW_BYTES: u32 = PANEL_COLUMNS * 2;

/// Columns in a 16-byte chunk.
pub const CHUNK_COLUMNS: u32 = 8;

/// A matrix of 16-bit values in shared memory. Of 8-bit values, each column holds two.
#[derive(Clone, Copy)]
pub struct Tile {
    /// Its start, aligned to 1024.
    pub address: u32,
    /// Its height, a multiple of 8.
    pub rows: u32,
    /// Its width, a multiple of [`PANEL_COLUMNS`] or half of that.
    pub columns: u32,
}

impl Tile {
    /// Its size.
    #[inline(always)]
    pub fn bytes(self) -> u32 {
        self.rows * self.columns * 2
    }

    /// How many panels it has.
    #[inline(always)]
    pub fn panels(self) -> u32 {
        self.columns.div_ceil(PANEL_COLUMNS)
    }

    /// Bytes in one row of a panel.
    #[inline(always)]
    pub fn row_bytes(self) -> u32 {
        ROW_BYTES.min(self.columns * 2)
    }

    /// The size of a panel.
    #[inline(always)]
    pub fn panel_bytes(self) -> u32 {
        self.rows * self.row_bytes()
    }

    /// The offset of an element before swizzling, which is how TMA and descriptors name places.
    #[inline(always)]
    pub fn offset(self, row: u32, column: u32) -> u32 {
        column / PANEL_COLUMNS * self.panel_bytes()
            + row * self.row_bytes()
            + column % PANEL_COLUMNS * 2
    }

    /// The tensor cores' name for the operand whose corner is `row`, `column`.
    #[inline(always)]
    pub fn descriptor(self, row: u32, column: u32) -> Descriptor {
        Descriptor::new(self.address, self.panel_bytes()).offset(self.offset(row, column))
    }

    /// Where an element really lies.
    #[inline(always)]
    pub fn swizzled(self, row: u32, column: u32) -> u32 {
        let within_row =
            (column % PANEL_COLUMNS * 2) ^ (row % 8 / (ROW_BYTES / self.row_bytes()) * 16);
        self.address
            + row * self.row_bytes()
            + within_row
            + column / PANEL_COLUMNS * self.panel_bytes()
    }
}
