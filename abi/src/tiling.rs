//! Tile sizes, and the shared memory that follows from them.

use crate::Chip;

/// Rows that a warp holds. A row is one query token of one head, and the rows of a block share a
/// KV head.
pub const WARP_ROWS: u32 = 16;

/// Up to so many queries of a sequence are a decode step. Their blocks of rows all read the same tiles.
pub const DECODE_TOKENS: u32 = 16;

/// Columns in a panel: the 128 bytes that the swizzle permutes, and so the width of a TMA box.
pub const PANEL_COLUMNS: u32 = 64;

/// The fewest keys that are worth a TMA box: one period of the swizzle.
pub const MIN_BOX_KEYS: u32 = 8;

/// Shared memory ahead of the tiles, for barriers and messages. The swizzle needs tiles aligned so.
pub const CONTROL_BYTES: u32 = 1024;

/// Warps that load. One more schedules, and together they are a warpgroup.
pub const PRODUCERS: u32 = 3;

/// Warps in a warpgroup that computes.
pub const CONSUMERS: u32 = 4;

/// Rows that such a warpgroup holds.
pub const GROUP_ROWS: u32 = CONSUMERS * WARP_ROWS;

/// Rows of Blackwell's largest product: one in each lane of tensor memory.
const TENSOR_LANES: u32 = 128;

/// The most slots for Q.
pub const MAX_QUERY_SLOTS: u32 = 6;

/// The most slots for K and V together.
pub const MAX_STAGES: u32 = 12;

/// The most columns of V that one warpgroup, or one product, can sum.
pub const SLAB_COLUMNS: u32 = 256;

/// The slots in the ring of each slab. Shared memory has room for no more.
pub const SLAB_SLOTS: u32 = 2;

/// The slot through which Hopper's two warpgroups share a wide head's weights: for each thread, a
/// tile's and two factors.
const RELAY_BYTES: u32 = 128 * (64 + 8);

/// The slots through which a wide head's scores pass where it has few rows, and the size of one.
pub const SCORE_SLOTS: (u32, u32) = (2, WARP_ROWS * 64 * 4);

/// The design of a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Few rows, with each sequence's keys shared out among the blocks.
    Decode,
    /// Many rows, with several warpgroups to a block.
    Prefill,
    /// Heads of more than [`SLAB_COLUMNS`] columns, whose tiles are cut into two slabs.
    Wide,
    /// Prefill on the 8-bit tensor cores.
    EightBit,
}

/// How K and V come to lie in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// As the 16-bit values that they are.
    Words,
    /// Likewise, or widened from e4m3 as they are loaded. So is Q.
    Widened,
    /// As the 8-bit values that they are, two to a word.
    Bytes,
}

/// How a kernel cuts up its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Where it runs.
    pub chip: Chip,
    /// Its design.
    pub family: Family,
    /// Columns of a Q or K tile. Narrower heads are filled with zeros as they are loaded.
    pub dim: u32,
    /// Columns of a V tile.
    pub value_dim: u32,
    /// Rows in a block: 16, which all consumer warps share, or 64 for each warpgroup.
    pub rows: u32,
    /// Keys in a tile.
    pub keys: u32,
    /// Blocks that fit on an SM.
    pub blocks_per_sm: u32,
    /// Whether it reads lists of keys and a compressed pool. It then serves prefill as well as decode.
    pub sparse: bool,
    /// The form of K and V.
    pub storage: Storage,
}

impl Tiling {
    /// The tiling with the `sizes` that the list of kernels gives.
    pub const fn new(chip: Chip, family: Family, sizes: &[u32]) -> Self {
        let [dim, value_dim, rows, keys] = match (family, sizes) {
            (Family::Decode, &[dim, rows]) => {
                let value_dim = if dim < 2 * SLAB_COLUMNS { dim } else { 2 * SLAB_COLUMNS };
                [dim, value_dim, rows, decode_keys(chip, dim, rows)]
            }
            (Family::Prefill | Family::EightBit, &[dim, value_dim, rows, keys]) => {
                [dim, value_dim, rows, keys]
            }
            (Family::Wide, &[dim]) => [dim, 2 * SLAB_COLUMNS, GROUP_ROWS, 64],
            _ => panic!("these sizes are not of this family"),
        };
        // Past 128 columns, the sums alone take most of the registers that two blocks would get. On
        // Blackwell a block takes all of tensor memory.
        let are_two = matches!((chip, family), (Chip::Sm90, Family::Decode)) && dim <= 128;
        let (blocks_per_sm, sparse) = (1 + are_two as u32, matches!(family, Family::Wide));
        let storage = match family {
            Family::Decode | Family::Prefill => Storage::Words,
            Family::Wide => Storage::Widened,
            Family::EightBit => Storage::Bytes,
        };
        Self { chip, family, dim, value_dim, rows, keys, blocks_per_sm, sparse, storage }
    }

    /// Whether it serves nothing but prefill.
    #[inline(always)]
    pub const fn is_prefill(self) -> bool {
        matches!(self.family, Family::Prefill | Family::EightBit)
    }

    /// Whether all warps that compute hold the same rows.
    #[inline(always)]
    pub const fn has_few_rows(self) -> bool {
        self.rows == WARP_ROWS
    }

    /// Whether those warps each sum some columns, because one cannot hold all. Otherwise they each take
    /// some keys.
    #[inline(always)]
    pub const fn splits_columns(self) -> bool {
        self.has_few_rows() && self.value_dim > SLAB_COLUMNS
    }

    /// The 16-bit words that so many columns of K or V take in a tile.
    #[inline(always)]
    pub const fn words(self, columns: u32) -> u32 {
        match self.storage {
            Storage::Bytes if columns <= PANEL_COLUMNS => columns / 2,
            Storage::Bytes => (columns / 2).next_multiple_of(PANEL_COLUMNS),
            _ => columns,
        }
    }

    /// The words in a row of a Q tile.
    #[inline(always)]
    pub const fn query_words(self) -> u32 {
        if matches!(self.family, Family::EightBit) { self.words(self.dim) } else { self.dim }
    }

    /// Warpgroups that hold sums.
    #[inline(always)]
    pub const fn groups(self) -> u32 {
        match (self.chip, self.family) {
            (Chip::Sm90, Family::Wide) => 2,
            _ => self.rows.div_ceil(GROUP_ROWS),
        }
    }

    /// How many runs of columns a tile is cut into. Each has a ring of its own.
    #[inline(always)]
    pub const fn slabs(self) -> u32 {
        if matches!(self.family, Family::Wide) { 2 } else { 1 }
    }

    /// The words in a row of a slab of K, which starts at `slab` times [`SLAB_COLUMNS`].
    #[inline(always)]
    pub const fn slab_columns(self, slab: u32) -> u32 {
        if slab + 1 < self.slabs() {
            SLAB_COLUMNS
        } else {
            self.words(self.dim) - slab * SLAB_COLUMNS
        }
    }

    /// Threads in a block: a warpgroup that loads, and those that hold sums. One more computes the scores
    /// where the columns are split. On Blackwell it issues the products, unless prefill's loaders do.
    #[inline(always)]
    pub const fn threads(self) -> u32 {
        let has_third_kind =
            self.splits_columns() || (matches!(self.chip, Chip::Sm100) && !self.is_prefill());
        128 * (1 + self.groups() + has_third_kind as u32)
    }

    /// Rows of a Q tile, which are those of one product. Blackwell multiplies no fewer than 64, so a
    /// block with fewer repeats its own.
    #[inline(always)]
    pub const fn query_rows(self) -> u32 {
        match self.chip {
            Chip::Sm90 if self.has_few_rows() => self.rows,
            Chip::Sm100 if self.is_prefill() => TENSOR_LANES,
            _ => GROUP_ROWS,
        }
    }

    /// Q tiles in a block.
    #[inline(always)]
    pub const fn query_tiles(self) -> u32 {
        self.rows.div_ceil(self.query_rows())
    }

    /// Whether Q comes by TMA, where its rows make a box.
    #[inline(always)]
    pub const fn has_query_map(self) -> bool {
        matches!(self.family, Family::Prefill) || (matches!(self.chip, Chip::Sm100) && self.sparse)
    }

    /// The first of the rows that number `warp` of those that compute holds.
    #[inline(always)]
    pub const fn first_row(self, warp: u32) -> u32 {
        let place = match self.family {
            Family::Wide => warp % CONSUMERS,
            _ if self.has_few_rows() => 0,
            // A warp reaches one quarter of tensor memory, which it shares with one of the next warpgroup.
            _ if self.query_rows() == TENSOR_LANES => warp / 8 * 8 + warp % 4 * 2 + warp / 4 % 2,
            _ => warp,
        };
        place * WARP_ROWS
    }

    /// How many warps hold the same rows, each for a part of every tile's keys.
    #[inline(always)]
    pub const fn parts(self) -> u32 {
        if self.has_few_rows() && !self.splits_columns() { CONSUMERS } else { 1 }
    }

    /// Whether blocks can share a piece as a cluster. Many rows are too slow to send between SMs.
    #[inline(always)]
    pub const fn may_cluster(self) -> bool {
        self.parts() > 1
    }

    /// The fewest slots in decode's ring. The producers take slots in turn, and with fewer, one
    /// could get two laps ahead, which a barrier's parity cannot tell from none. A consumer that
    /// overlaps two tiles frees their slots out of order, and needs two more.
    #[inline(always)]
    pub const fn min_stages(self) -> u32 {
        if self.has_few_rows() && matches!(self.chip, Chip::Sm90) {
            PRODUCERS
        } else {
            PRODUCERS + 2
        }
    }

    /// The size of a Q tile.
    #[inline(always)]
    pub const fn query_bytes(self) -> u32 {
        self.query_rows() * self.query_words() * 2
    }

    /// The size of a K tile.
    #[inline(always)]
    pub const fn key_bytes(self) -> u32 {
        self.keys * self.words(self.dim) * 2
    }

    /// The size of a V tile.
    #[inline(always)]
    pub const fn value_bytes(self) -> u32 {
        self.keys * self.words(self.value_dim) * 2
    }

    /// The size of a V tile once the 8-bit kernel has transposed it: a panel with a row for each column.
    #[inline(always)]
    pub const fn transposed_bytes(self) -> u32 {
        if matches!(self.family, Family::EightBit) { self.value_dim * PANEL_COLUMNS * 2 } else { 0 }
    }

    /// The size of a row of bias in shared memory: whole periods of the swizzle. Only Hopper's 16-bit
    /// prefill stages it there.
    #[inline(always)]
    pub const fn bias_row_bytes(self, element_bytes: u32) -> u32 {
        match (self.chip, self.family) {
            (Chip::Sm90, Family::Prefill) => (self.keys * element_bytes).next_multiple_of(128),
            _ => 0,
        }
    }

    /// The size of the slots for scores.
    pub const fn score_bytes(self) -> u32 {
        if self.splits_columns() { SCORE_SLOTS.0 * SCORE_SLOTS.1 } else { 0 }
    }

    /// The least shared memory that a block can work with.
    pub const fn min_shared_bytes(self) -> u32 {
        match (self.family, self.chip) {
            (Family::Decode, _) => {
                self.shared_bytes([1, self.min_stages(), 0]) + self.score_bytes()
            }
            (Family::Prefill | Family::EightBit, _) => {
                self.shared_bytes([self.query_tiles(), 2, 2])
            }
            (Family::Wide, Chip::Sm90) => self.shared_bytes([1, SLAB_SLOTS, 0]) + RELAY_BYTES,
            (Family::Wide, Chip::Sm100) => self.shared_bytes([1, SLAB_SLOTS, 0]),
        }
    }

    /// Shared memory up to the end of so many slots for Q, K and V, which lie in that order.
    #[inline(always)]
    pub const fn shared_bytes(self, [queries, keys, values]: [u32; 3]) -> u32 {
        CONTROL_BYTES
            + queries * self.query_bytes()
            + keys * self.key_bytes()
            + values * (self.value_bytes() + self.transposed_bytes())
    }
}

/// A longer tile spreads the fixed cost of a softmax step, where registers allow one.
const fn decode_keys(chip: Chip, dim: u32, rows: u32) -> u32 {
    let widest = match (chip, rows) {
        (_, WARP_ROWS) => 64,
        (Chip::Sm90, _) => 0,
        (Chip::Sm100, _) => 128,
    };
    if dim <= widest { 128 } else { 64 }
}
