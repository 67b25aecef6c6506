//! The first warpgroup of decode: three producers and a scheduler.

mod producer;
mod scheduler;

use fmha_abi::{Family, PRODUCERS, Params, Tiling};

use self::producer::Round;
use super::load::TensorMaps;
use super::memory;
use crate::variant::Variant;

/// Sets up the rings, for so many warps beside the producers that read pieces, and for so many
/// that free a tile. Every warp calls this, and then the block synchronises.
#[inline(always)]
pub fn init(p: &Params, tiling: Tiling, warp: u32, piece_readers: u32, tile_readers: u32) {
    match warp {
        0 => memory::piece_ring(tiling).init(1, PRODUCERS + piece_readers),
        1 => memory::query_ring(p, tiling).init(1, tile_readers),
        2 if tiling.family == Family::Wide => {
            memory::slab_ring(tiling, 0).init(1, tile_readers);
            memory::slab_ring(tiling, 1).init(1, tile_readers);
        }
        2 => memory::key_ring(p, tiling).init(1, tile_readers),
        _ => {}
    }
}

/// Runs one of the four warps.
#[inline(always)]
pub fn load<V: Variant>(p: &Params, maps: TensorMaps, warp: u32) {
    match (V::TILING.family, warp) {
        (_, PRODUCERS) => scheduler::schedule::<V>(p, maps.q),
        (Family::Wide, 0) => producer::produce::<V>(p, maps, Round::of_slab(p, V::TILING, 0)),
        (Family::Wide, 1) => producer::produce::<V>(p, maps, Round::of_slab(p, V::TILING, 1)),
        (Family::Wide, _) => producer::produce_queries::<V>(p, maps.q),
        _ => producer::produce::<V>(p, maps, Round::in_turns(p, V::TILING, warp)),
    }
}
