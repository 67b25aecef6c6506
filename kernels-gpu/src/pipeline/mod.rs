//! What flows between the warps of a block: pieces of work, and tiles of Q, K and V.
//!
//! ```text
//! scheduler ──pieces──► producers ──K and V──► consumer
//!     └─────────────pieces, and Q────────────────►┘
//! ```

mod gather;
pub mod load;
pub mod memory;
pub mod pieces;
mod producer;
pub mod query;
pub mod ring;
mod scheduler;
pub mod tile;

use fmha_abi::{PRODUCERS, Params, Tiling};

use self::load::TensorMaps;
use crate::variant::Variant;

/// The first warps of a block are the producers and the scheduler.
pub const LOADERS: u32 = PRODUCERS + 1;

/// Sets up decode's rings, for so many warps that read pieces and that read tiles. Every warp calls this,
/// and then the block synchronises.
#[inline(always)]
pub fn init(p: &Params, tiling: Tiling, warp: u32, piece_readers: u32, tile_readers: u32) {
    match warp {
        0 => memory::piece_ring(tiling).init(1, piece_readers),
        1 => memory::query_ring(p, tiling).init(1, tile_readers),
        2 => memory::key_ring(p, tiling).init(1, tile_readers),
        _ => {}
    }
}

/// Runs one of decode's [`LOADERS`].
#[inline(always)]
pub fn load<V: Variant>(p: &Params, maps: TensorMaps, warp: u32) {
    if warp < PRODUCERS {
        producer::produce::<V>(p, maps, warp)
    } else {
        scheduler::schedule(p, V::TILING)
    }
}
