//! MLA, and any other head past 256 columns. An O of 64 rows by 512 columns would fill a warpgroup's
//! registers, so two hold a slab each. The *leader* also computes P, and relays it to the *follower*.
//!
//! ```text
//! leader     │ QK, both slabs │ softmax │ PV, slab 1 │ QK, both slabs │
//! follower                              │ PV, slab 0 │
//! ```
//!
//! Only two tiles fit in shared memory. So a tile is finished and released before the next is begun, and
//! its successor has the time of a whole tile to arrive.

mod consumers;
mod relay;

use fmha_abi::WARPGROUP_WARPS;

use self::consumers::{Follower, Leader};
use crate::arch::{cta, warp};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer::storage::SharedStorage;
use crate::producer::{self, gather, interleaved};

/// The registers of a thread in each warpgroup, without gatherers and with them. They add up to 504 and to 512.
const PRODUCER_REGISTERS: [u32; 2] = [104, 88];
const LEADER_REGISTERS: [u32; 2] = [232, 208];
const FOLLOWER_REGISTERS: [u32; 2] = [168, 160];
const GATHERER_REGISTERS: u32 = 56;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the scratch starts with the relay's one stage, and the combiner synchronises the CTA. Each stage of
    // slab 0 is released by one of its two consumers, as they say.
    unsafe {
        let relay = || Pipeline::new(storage.spare_barrier(0), storage.scratch(), 0, 1);
        interleaved::init(storage, warp, 2 * WARPGROUP_WARPS, WARPGROUP_WARPS);
        if warp == producer::WARPS {
            relay().init(WARPGROUP_WARPS, WARPGROUP_WARPS);
        }
        let combiner = Combiner::<K>::new(params, storage.combine(), warp);

        if warp < producer::WARPS {
            match K::CONFIG.gathers {
                false => cta::release_registers::<{ PRODUCER_REGISTERS[0] }>(),
                true => cta::release_registers::<{ PRODUCER_REGISTERS[1] }>(),
            }
            interleaved::run_by_slab::<K>(params, maps, warp);
        } else if warp < producer::WARPS + WARPGROUP_WARPS {
            match K::CONFIG.gathers {
                false => cta::claim_registers::<{ LEADER_REGISTERS[0] }>(),
                true => cta::claim_registers::<{ LEADER_REGISTERS[1] }>(),
            }
            let (q, own, other) =
                (storage.q().consumer(), storage.kv().consumer(), storage.kv().consumer());
            let leader = Leader { q, own, other, relay: relay().producer() };
            leader.run(params, storage.work_receiver(), combiner);
        } else if K::CONFIG.gathers && warp >= producer::WARPS + 2 * WARPGROUP_WARPS {
            cta::release_registers::<GATHERER_REGISTERS>();
            gather::run::<K>(params);
        } else {
            match K::CONFIG.gathers {
                false => cta::claim_registers::<{ FOLLOWER_REGISTERS[0] }>(),
                true => cta::claim_registers::<{ FOLLOWER_REGISTERS[1] }>(),
            }
            let follower = Follower { own: storage.kv().consumer(), relay: relay().consumer() };
            follower.run(params, storage.work_receiver(), combiner);
        }
    }
}
