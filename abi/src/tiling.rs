//! Tile sizes, and the shared memory that follows from them.

/// Rows that a warp holds. A row is one query token of one head, and the rows of a block share a
/// KV head.
pub const WARP_ROWS: u32 = 16;

/// Columns in a panel: the 128 bytes that the swizzle permutes, and so the width of a TMA box.
pub const PANEL_COLUMNS: u32 = 64;

/// The fewest keys that are worth a TMA box: one period of the swizzle.
pub const MIN_BOX_KEYS: u32 = 8;

/// Shared memory ahead of the tiles, for barriers. The swizzle needs tiles aligned to this much.
pub const BARRIER_BYTES: u32 = 1024;

/// How a decode kernel cuts up its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Columns of a Q, K or V tile. Narrower heads are filled with zeros as they are loaded.
    pub dim: u32,
    /// Rows of the Q tile: 16, which the four consumer warps share, or 64, which they divide.
    pub rows: u32,
    /// Keys in a tile.
    pub keys: u32,
    /// Blocks that fit on an SM.
    pub blocks_per_sm: u32,
    /// Slots in the ring, each for one K or V tile.
    pub stages: u32,
}

impl Tiling {
    /// Threads in a block: one warpgroup loads and one computes.
    pub const THREADS: u32 = 256;

    /// The tiling for heads of up to `dim` columns, a multiple of [`PANEL_COLUMNS`].
    pub const fn of(dim: u32, rows: u32) -> Self {
        // A tile is 16 KiB or more, so that the fixed cost of a softmax step stays small beside it.
        let keys = if dim <= 64 { 128 } else { 64 };
        // Past 128 columns, the output alone takes most of the registers that two blocks would get.
        let blocks_per_sm = if dim <= 128 { 2 } else { 1 };
        Self { dim, rows, keys, blocks_per_sm, stages: 6 }
    }

    /// How many warps hold the same rows, each for a part of every tile's keys.
    pub const fn parts(self) -> u32 {
        4 * WARP_ROWS / self.rows
    }

    /// The size of the Q tile.
    pub const fn query_bytes(self) -> u32 {
        self.rows * self.dim * 2
    }

    /// The size of a K or V tile.
    pub const fn tile_bytes(self) -> u32 {
        self.keys * self.dim * 2
    }

    /// Shared memory per block: barriers, then Q, then the ring.
    pub const fn shared_bytes(self) -> u32 {
        BARRIER_BYTES + self.query_bytes() + self.stages * self.tile_bytes()
    }
}
