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
mod dequantise;
mod relay;

use fmha_abi::WARPGROUP_WARPS;

use self::consumers::{Follower, Leader};
use self::dequantise::Dequantiser;
use crate::arch::{cta, warp};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer::storage::SharedStorage;
use crate::producer::{self, interleaved};

/// The three warpgroups start with 168 registers a thread.
const PRODUCER_REGISTERS: u32 = 88;
const FOLLOWER_REGISTERS: u32 = 184;
const LEADER_REGISTERS: u32 = 3 * 168 - PRODUCER_REGISTERS - FOLLOWER_REGISTERS;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the scratch is the relay's one stage, and the combiner synchronises the CTA. Each stage of
    // slab 0 is released by one of its two consumers, as they say, and the dequantiser releases none.
    unsafe {
        let relay = || Pipeline::new(storage.spare_barrier(0), storage.scratch(), 0, 1);
        let ready = || Pipeline::new(storage.spare_barrier(2), 0, 0, 2);
        interleaved::init(storage, warp, 2 * WARPGROUP_WARPS, WARPGROUP_WARPS);
        if warp == producer::WARPS {
            relay().init(WARPGROUP_WARPS, WARPGROUP_WARPS);
            ready().init(WARPGROUP_WARPS, WARPGROUP_WARPS);
        }
        let combiner = Combiner::<K>::new(params, storage.combine(), warp);

        if warp < producer::WARPS {
            cta::release_registers::<PRODUCER_REGISTERS>();
            interleaved::run_by_slab::<K>(params, maps, warp);
        } else if warp < producer::WARPS + WARPGROUP_WARPS {
            cta::claim_registers::<LEADER_REGISTERS>();
            let (q, own, other) =
                (storage.q().consumer(), storage.kv().consumer(), storage.kv().consumer());
            Leader { q, own, other, relay: relay().producer(), ready: ready().consumer() }.run(
                params,
                storage.work_receiver(),
                combiner,
            );
        } else {
            cta::claim_registers::<FOLLOWER_REGISTERS>();
            let slabs = (storage.kv().consumer(), storage.kv().consumer());
            let dequantiser = Dequantiser { slabs, ready: ready().producer() };
            let follower =
                Follower { own: storage.kv().consumer(), relay: relay().consumer(), dequantiser };
            follower.run(params, storage.work_receiver(), combiner);
        }
    }
}
