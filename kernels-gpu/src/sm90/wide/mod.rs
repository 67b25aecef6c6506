//! Wide heads. The sums of 64 rows by 512 columns would fill a warpgroup's registers, so two hold a
//! slab each. The *leader* also computes the weights, and relays them to the *follower*.

mod consumers;
mod relay;

use fmha_abi::{CONSUMERS, Params, SLAB_COLUMNS};

use self::consumers::{FOLLOWER_SLAB, LEADER_SLAB};
use self::relay::Relay;
use crate::merge::Merger;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::{LOADERS, decode, memory};
use crate::ptx::{block, warp};
use crate::variant::Variant;

/// The three warpgroups start with 168 registers a thread.
const LOADER_REGISTERS: u32 = 88;
const FOLLOWER_REGISTERS: u32 = 184;
const LEADER_REGISTERS: u32 = 3 * 168 - LOADER_REGISTERS - FOLLOWER_REGISTERS;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant>(p: &Params, maps: TensorMaps) {
    let warp = warp::index();
    decode::init(p, V::TILING, warp, 2 * CONSUMERS, CONSUMERS);
    if warp == LOADERS {
        relay::ring(V::TILING).init(CONSUMERS, CONSUMERS);
    }
    let mut merger = Merger::new(p, V::TILING);
    let mut relay = Relay::new(V::TILING);

    if warp < LOADERS {
        block::release_registers::<LOADER_REGISTERS>();
        decode::load::<V>(p, maps, warp);
    } else if warp < LOADERS + CONSUMERS {
        block::claim_registers::<LEADER_REGISTERS>();
        let mut queries = memory::query_ring(p, V::TILING);
        let mut slabs = [memory::slab_ring(V::TILING, 0), memory::slab_ring(V::TILING, 1)];
        let mut pieces = Pieces::of_consumer(V::TILING);
        while let (piece, true) = pieces.receive() {
            let (sums, masses) =
                consumers::lead::<V>(p, &piece, &mut queries, &mut slabs, &mut relay);
            let masses = pieces.validated(masses);
            relay.send_masses(masses);
            merger.take::<V, _>(&piece, LEADER_SLAB * SLAB_COLUMNS, sums, masses);
            merger.finish::<V>(&piece);
        }
    } else {
        block::claim_registers::<FOLLOWER_REGISTERS>();
        let mut slab = memory::slab_ring(V::TILING, FOLLOWER_SLAB);
        let mut pieces = Pieces::of_consumer(V::TILING);
        while let (piece, true) = pieces.receive() {
            let (sums, masses) = consumers::follow::<V>(p, &piece, &mut slab, &mut relay);
            merger.take::<V, _>(&piece, FOLLOWER_SLAB * SLAB_COLUMNS, sums, masses);
            merger.finish::<V>(&piece);
        }
    }
}
