//! Decode: one warpgroup schedules and loads, and the other computes.

use fmha_abi::{CONSUMERS, Params};

use crate::attention::fragment::Fragment;
use crate::attention::softmax::Mass;
use crate::merge::Merger;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::Ring;
use crate::pipeline::{LOADERS, decode, memory};
use crate::ptx::{block, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

/// With two blocks on an SM, the warpgroups share 256 registers for each pair of threads.
const LOADER_REGISTERS: u32 = 80;
const CONSUMER_REGISTERS: u32 = 256 - LOADER_REGISTERS;

/// The kernel. For each piece, `attend` takes its Q from one ring and its K and V from the other.
#[inline(always)]
pub fn run<V: Variant, const DIM_STEPS: usize>(
    p: &Params,
    maps: TensorMaps,
    attend: impl Fn(&Piece, &mut Ring, &mut Ring) -> (Fragment<DIM_STEPS>, [Mass; 2]),
) {
    let warp = warp::index();
    decode::init(p, V::TILING, warp, CONSUMERS, CONSUMERS);
    let mut merger = Merger::new(p, V::TILING);

    if warp < LOADERS {
        if V::TILING.blocks_per_sm > 1 {
            block::release_registers::<LOADER_REGISTERS>();
        }
        return decode::load::<V>(p, maps, warp);
    }
    if V::TILING.blocks_per_sm > 1 {
        block::claim_registers::<CONSUMER_REGISTERS>();
    }
    let (mut queries, mut cache) =
        (memory::query_ring(p, V::TILING), memory::key_ring(p, V::TILING));
    let mut pieces = Pieces::of_consumer(V::TILING);
    while let (piece, true) = pieces.receive() {
        merger.begin(&piece);
        let (sums, masses) = attend(&piece, &mut queries, &mut cache);
        merger.take::<V, _>(&piece, 0, sums, pieces.validated(masses));
        merger.finish::<V>(&piece);
    }
}
