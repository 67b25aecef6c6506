//! Decode: one warpgroup schedules and loads, and one or two compute.

use fmha_abi::{CONSUMERS, Params};

use crate::attention::fragment::{self, Fragment};
use crate::attention::softmax::Mass;
use crate::merge::Merger;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::Ring;
use crate::pipeline::{LOADERS, decode, memory};
use crate::ptx::{block, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

const LOADER_REGISTERS: u32 = 72;
/// With two blocks on an SM, their warpgroups start with 128 registers a thread.
const REGISTERS_OF_TWO_BLOCKS: u32 = 2 * 128 - LOADER_REGISTERS;
/// The three warpgroups of one block start with 168.
const REGISTERS_OF_TWO_GROUPS: u32 = (3 * 168 - LOADER_REGISTERS) / 2;

/// The kernel. For each piece, `attend` takes its Q from one ring and its K and V from the other.
#[inline(always)]
pub fn run<V: Variant, const DIM_STEPS: usize>(
    p: &Params,
    maps: TensorMaps,
    attend: impl Fn(&Piece, &mut Ring, &mut Ring) -> (Fragment<DIM_STEPS>, [Mass; 2]),
) {
    let (warp, groups) = (warp::index(), V::TILING.groups());
    decode::init(p, V::TILING, warp, groups * CONSUMERS, groups * CONSUMERS);
    let mut merger = Merger::new(p, V::TILING);

    if warp < LOADERS {
        if V::TILING.blocks_per_sm > 1 || groups > 1 {
            block::release_registers::<LOADER_REGISTERS>();
        }
        return decode::load::<V>(p, maps, warp);
    }
    if V::TILING.blocks_per_sm > 1 {
        block::claim_registers::<REGISTERS_OF_TWO_BLOCKS>();
    } else if groups > 1 {
        block::claim_registers::<REGISTERS_OF_TWO_GROUPS>();
    }
    let (mut queries, mut cache) =
        (memory::query_ring(p, V::TILING), memory::key_ring(p, V::TILING));
    let mut pieces = Pieces::of_consumer(V::TILING);
    while let (piece, true) = pieces.receive() {
        merger.begin(&piece);
        let (sums, masses) = attend(&piece, &mut queries, &mut cache);
        merger.take::<V, _>(&piece, fragment::own_columns(V::TILING), sums, masses);
        merger.finish::<V>(&piece);
    }
}
