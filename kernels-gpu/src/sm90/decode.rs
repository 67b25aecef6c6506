//! Decode: one warpgroup loads, and one computes.

use fmha_abi::DecodeParams;

use crate::attention::fragment::Fragment;
use crate::attention::schedule::{Piece, Place, Schedule};
use crate::attention::score::Scorer;
use crate::attention::softmax::Mass;
use crate::merge::{finish, inbox::Inbox};
use crate::pipeline::memory::WARPS;
use crate::pipeline::producer::{TensorMaps, produce};
use crate::pipeline::query;
use crate::pipeline::ring::Ring;
use crate::pipeline::tile::Tile;
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{block, cluster, warp};
use crate::variant::Variant;

/// With two blocks on an SM, the roles share 256 registers for each pair of threads.
const PRODUCER_REGISTERS: u32 = 56;
const CONSUMER_REGISTERS: u32 = 256 - PRODUCER_REGISTERS;

/// The kernel for up to 16 rows.
#[inline(always)]
pub fn narrow<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &DecodeParams,
    maps: TensorMaps,
) {
    run::<V, _>(p, maps, #[inline(always)] |piece, scorer, q, ring| super::narrow::attend::<V, DIM_STEPS, KEY_STEPS>(piece, scorer, q, ring));
}

/// The kernel for up to 64 rows.
#[inline(always)]
pub fn wide<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &DecodeParams,
    maps: TensorMaps,
) where
    [[f32; 8]; DIM_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    run::<V, _>(p, maps, #[inline(always)] |piece, scorer, q, ring| super::wide::attend::<V, DIM_STEPS, KEY_STEPS>(piece, scorer, q, ring));
}

#[inline(always)]
fn run<V: Variant, const DIM_STEPS: usize>(
    p: &DecodeParams,
    maps: TensorMaps,
    attend: impl Fn(&Piece, &Scorer, Tile, &mut Ring) -> (Fragment<DIM_STEPS>, [Mass; 2]),
) {
    let place = Place::of_block(p);
    let (mut ring, mut inbox) = (Ring::new(p, V::TILING), Inbox::new(place));
    if place.ranks() > 1 {
        cluster::sync_after_init();
    }
    block::sync();

    let warp = warp::index();
    if warp < WARPS {
        if V::TILING.blocks_per_sm > 1 {
            block::release_registers::<PRODUCER_REGISTERS>();
        }
        return produce::<V>(p, maps, ring, warp);
    }
    if V::TILING.blocks_per_sm > 1 {
        block::claim_registers::<CONSUMER_REGISTERS>();
    }
    block::await_earlier_kernels();
    if p.flags & 2 != 0 {
        block::let_next_kernel_start();
    }
    for piece in Schedule::new(p, V::TILING.keys) {
        let scorer = Scorer::new(p, V::TILING, &piece);
        // SAFETY: `finish` ends with every warp done with Q.
        let q = unsafe { query::load(p, V::TILING, piece.rows) };
        let (sums, masses) = attend(&piece, &scorer, q, &mut ring);
        finish::<V, _>(p, &piece, &mut inbox, &sums, masses);
    }
}
