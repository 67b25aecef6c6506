//! The KV tiles that a mask does not wholly hide from a row block, as an earlier kernel has listed them.

use fmha_abi::Scores;

use crate::arch::{global, math, warp};
use crate::attention::pack_gqa::RowBlock;
use crate::kernel::{Kernel, Params};

/// One list in the workspace. Its tiles ascend, and the rest of it holds a tile that is past all keys.
#[derive(Clone, Copy)]
pub struct TileList {
    first_entry: u32,
}

impl TileList {
    /// For a launch without lists.
    pub const NONE: Self = Self { first_entry: 0 };

    /// Whether the launch has lists. Only the persistent scheduler uses them.
    pub fn is_on<K: Kernel>(params: &Params) -> bool {
        let is_persistent = K::CONFIG.is_prefill() || K::CONFIG.sparse;
        is_persistent
            && K::CONFIG.scores == Scores::Full
            && math::opaque(params.tile_lists.tiles) != 0
    }

    /// That of `rows`.
    pub fn of(params: &Params, rows: RowBlock) -> Self {
        let lists = &params.tile_lists;
        let number = rows.sequence() * lists.per_sequence
            + rows.kv_head() * lists.per_head
            + (rows.index(params) >> lists.blocks_log2);
        Self { first_entry: number * (lists.tiles + 1) }
    }

    /// The tile at `index`, or past the end one that has no keys. The launch must have lists.
    pub fn get(self, params: &Params, index: u32) -> u32 {
        let lists = &params.tile_lists;
        let entry = self.first_entry + index.min(lists.tiles);
        // SAFETY: every row block has a list, with one more entry than there are tiles.
        unsafe { global::load_u32_cached(lists.address + u64::from(entry) * 4) }.min(lists.tiles)
    }

    /// How many of its tiles come before `tile`. The whole warp calls this together.
    pub fn rank(self, params: &Params, tile: u32) -> u32 {
        let (tile, mut rank) = (tile.min(params.tile_lists.tiles), 0);
        loop {
            math::keep_rolled();
            let more = warp::count(self.get(params, rank + warp::lane()) < tile);
            rank += more;
            if (more < warp::LANES) | (rank >= tile) {
                return rank;
            }
        }
    }
}
