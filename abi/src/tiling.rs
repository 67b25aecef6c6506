//! Tile sizes, and the shared memory that follows from them.

use crate::Chip;

/// Rows that a warp holds. A row is one query token of one head, and the rows of a block share a
/// KV head.
pub const WARP_ROWS: u32 = 16;

/// Columns in a panel: the 128 bytes that the swizzle permutes, and so the width of a TMA box.
pub const PANEL_COLUMNS: u32 = 64;

/// The fewest keys that are worth a TMA box: one period of the swizzle.
pub const MIN_BOX_KEYS: u32 = 8;

/// Shared memory ahead of the tiles, for barriers and messages. The swizzle needs tiles aligned so.
pub const CONTROL_BYTES: u32 = 1024;

/// Warps that load. One more schedules, and together they are a warpgroup.
pub const PRODUCERS: u32 = 3;

/// Warps in a warpgroup that computes. Decode has one such group, and prefill two or three.
pub const CONSUMERS: u32 = 4;

/// Rows that such a warpgroup holds.
pub const GROUP_ROWS: u32 = CONSUMERS * WARP_ROWS;

/// The most slots for Q.
pub const MAX_QUERY_SLOTS: u32 = 6;

/// The most slots for K and V together.
pub const MAX_STAGES: u32 = 12;

/// How a kernel cuts up its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Where it runs.
    pub chip: Chip,
    /// Columns of a Q or K tile. Narrower heads are filled with zeros as they are loaded.
    pub dim: u32,
    /// Columns of a V tile.
    pub value_dim: u32,
    /// Rows in a block: 16, which the four consumer warps share, or 64 for each warpgroup.
    pub rows: u32,
    /// Keys in a tile.
    pub keys: u32,
    /// Blocks that fit on an SM.
    pub blocks_per_sm: u32,
}

impl Tiling {
    /// Decode's tiling for heads of up to `dim` columns, a multiple of [`PANEL_COLUMNS`].
    pub const fn decode(chip: Chip, dim: u32, rows: u32) -> Self {
        let narrow = rows == WARP_ROWS;
        // A longer tile spreads the fixed cost of a softmax step, where registers allow one.
        let (long_tiles, blocks_per_sm) = match chip {
            // Past 128 columns, the sums alone take most of the registers that two blocks would get.
            Chip::Sm90 => (narrow && dim <= 64, if dim <= 128 { 2 } else { 1 }),
            // The sums are in tensor memory, and a block takes all of that.
            Chip::Sm100 => (dim <= if narrow { 64 } else { 128 }, 1),
        };
        let keys = if long_tiles { 128 } else { 64 };
        Self { chip, dim, value_dim: dim, rows, keys, blocks_per_sm }
    }

    /// Prefill's tiling, whose sizes the list of kernels gives.
    pub const fn prefill(chip: Chip, [dim, value_dim, rows, keys]: [u32; 4]) -> Self {
        Self { chip, dim, value_dim, rows, keys, blocks_per_sm: 1 }
    }

    /// Warpgroups that compute.
    pub const fn groups(self) -> u32 {
        self.rows.div_ceil(GROUP_ROWS)
    }

    /// Threads in a block: a warpgroup that loads, those that compute, and on Blackwell one more for
    /// the warp that issues the products.
    pub const fn threads(self) -> u32 {
        match self.chip {
            Chip::Sm90 => 128 * (1 + self.groups()),
            Chip::Sm100 => 128 * (2 + self.groups()),
        }
    }

    /// Rows of a Q tile, which serves one warpgroup. Blackwell multiplies no fewer than 64, so a
    /// narrow block repeats its own.
    pub const fn query_rows(self) -> u32 {
        match self.chip {
            Chip::Sm90 => self.rows / self.groups(),
            Chip::Sm100 => GROUP_ROWS,
        }
    }

    /// How many warps hold the same rows, each for a part of every tile's keys.
    pub const fn parts(self) -> u32 {
        GROUP_ROWS.div_ceil(self.rows)
    }

    /// Whether blocks can share a piece as a cluster. Many rows are too slow to send between SMs.
    pub const fn may_cluster(self) -> bool {
        self.parts() > 1
    }

    /// The fewest slots in decode's ring. The producers take slots in turn, and with fewer, one
    /// could get two laps ahead, which a barrier's parity cannot tell from none. A consumer that
    /// overlaps two tiles frees their slots out of order, and needs two more.
    pub const fn min_stages(self) -> u32 {
        if self.parts() > 1 && matches!(self.chip, Chip::Sm90) { PRODUCERS } else { PRODUCERS + 2 }
    }

    /// The size of a Q tile.
    pub const fn query_bytes(self) -> u32 {
        self.query_rows() * self.dim * 2
    }

    /// The size of a K tile.
    pub const fn key_bytes(self) -> u32 {
        self.keys * self.dim * 2
    }

    /// The size of a V tile.
    pub const fn value_bytes(self) -> u32 {
        self.keys * self.value_dim * 2
    }

    /// The size of a row of bias, as prefill stages it: whole periods of the swizzle.
    pub const fn bias_row_bytes(self, element_bytes: u32) -> u32 {
        (self.keys * element_bytes).next_multiple_of(128)
    }

    /// Shared memory up to the end of so many slots for Q, K and V, which lie in that order.
    pub const fn shared_bytes(self, [queries, keys, values]: [u32; 3]) -> u32 {
        CONTROL_BYTES
            + queries * self.query_bytes()
            + keys * self.key_bytes()
            + values * self.value_bytes()
    }
}
