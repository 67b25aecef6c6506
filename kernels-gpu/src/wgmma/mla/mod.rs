//! MLA, and any other head past 256 columns. An O of 64 rows by 512 columns would fill a warpgroup's
//! registers, so two hold a slab each. Whichever computes a tile's P relays it to the other.
//!
//! They take turns at that in a [`seesaw`], which takes most of the registers. With score modifiers or a fourth warpgroup,
//! the *leader* does it for every tile, and the *follower* for none:
//!
//! ```text
//! leader     │ QK, both slabs │ softmax │ PV, slab 1 │ QK, both slabs │
//! follower                              │ PV, slab 0 │
//! ```
//!
//! Only two tiles fit in shared memory, so each slab is released as soon as its PV is done.

mod consumers;
mod relay;
mod seesaw;
mod slab;

use fmha_abi::WARPGROUP_WARPS;

use self::consumers::{Follower, Leader};
use self::relay::Relay;
use self::seesaw::Side;
use crate::arch::{cluster, cta, warp};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer::storage::SharedStorage;
use crate::producer::{self, by_pair, gather, interleaved};

/// The registers of a thread in each warpgroup, without gatherers and with them. They add up to 504 and to 512.
const PRODUCER_REGISTERS: [u32; 2] = [104, 88];
const LEADER_REGISTERS: [u32; 2] = [240, 208];
const FOLLOWER_REGISTERS: u32 = 160;
const GATHERER_REGISTERS: u32 = 56;
/// Those on each side of a seesaw.
const SIDE_REGISTERS: [u32; 2] = [208, 216];

/// The first warps of the two consumer warpgroups, and of the gatherers.
const FIRST: u32 = producer::WARPS;
const SECOND: u32 = FIRST + WARPGROUP_WARPS;
const GATHERERS: u32 = SECOND + WARPGROUP_WARPS;

/// The kernel with a leader and a follower.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: each stage of slab 0 is released by one of its two consumers, as they say.
    unsafe {
        let combiner = init::<K>(params, warp);
        if warp < FIRST {
            cta::release_registers!(PRODUCER_REGISTERS[K::CONFIG.gathers as usize]);
            interleaved::run_by_slab::<K>(params, maps, warp);
        } else if warp < SECOND {
            cta::claim_registers!(LEADER_REGISTERS[K::CONFIG.gathers as usize]);
            let (q, own, other) =
                (storage.q().consumer(), storage.kv().consumer(), storage.kv().consumer());
            let leader = Leader { q, own, other, relay: relay(storage, 0).producer() };
            leader.run(params, storage.work_receiver(), combiner);
        } else if K::CONFIG.gathers && warp >= GATHERERS {
            cta::release_registers!(GATHERER_REGISTERS);
            if K::CONFIG.is_pair { by_pair::run::<K>(params) } else { gather::run::<K>(params) }
        } else {
            // Three warpgroups start with 168 each, and four with 128.
            match K::CONFIG.gathers {
                false => cta::release_registers!(FOLLOWER_REGISTERS),
                true => cta::claim_registers!(FOLLOWER_REGISTERS),
            }
            let (own, relay) = (storage.kv().consumer(), relay(storage, 0).consumer());
            Follower { own, relay }.run(params, storage.work_receiver(), combiner);
        }
    }
}

/// The kernel with a [`seesaw`].
///
/// # Safety
/// Likewise.
pub unsafe fn run_seesaw<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: each stage of a slab is released by the warpgroup that has that slab of O.
    unsafe {
        let combiner = init::<K>(params, warp);
        if warp < FIRST {
            cta::release_registers!(504 - SIDE_REGISTERS[0] - SIDE_REGISTERS[1]);
            interleaved::run_by_slab::<K>(params, maps, warp);
        } else if warp < SECOND {
            cta::claim_registers!(SIDE_REGISTERS[0]);
            side::<K, 1, 0>(storage).run(params, storage.work_receiver(), combiner);
        } else {
            cta::claim_registers!(SIDE_REGISTERS[1]);
            side::<K, 0, 1>(storage).run(params, storage.work_receiver(), combiner);
        }
    }
}

/// Sets up the pipelines, and synchronises the CTA.
///
/// # Safety
/// Every warp calls this once, before all else.
unsafe fn init<K: Kernel>(params: &Params, warp: u32) -> Combiner<'_, K> {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: one warp has the relays, and the combiner synchronises the CTA.
    unsafe {
        interleaved::init(storage, warp, 2 * WARPGROUP_WARPS, WARPGROUP_WARPS);
        if warp == FIRST {
            for number in 0..=K::CONFIG.alternates.into() {
                relay(storage, number).init(WARPGROUP_WARPS, WARPGROUP_WARPS);
            }
        }
    }
    let combiner = Combiner::new(params, storage.combine(), warp);
    if K::CONFIG.is_pair {
        cluster::arrive();
    }
    combiner
}

/// The relay from the warpgroup with this `number`.
fn relay<K: Kernel>(storage: SharedStorage<K>, number: u32) -> Pipeline<Relay> {
    // SAFETY: the scratch starts with its one stage. Where there are two, they use it in turn.
    unsafe { Pipeline::new(storage.spare_barrier(2 * number), storage.scratch(), 0, 1) }
}

/// The ends of the side that has slab `OWN`.
///
/// # Safety
/// Each warp of that side calls this once.
unsafe fn side<K: Kernel, const OWN: u32, const OTHER: u32>(
    storage: SharedStorage<K>,
) -> Side<K, OWN, OTHER> {
    // SAFETY: `init` has counted these ends.
    unsafe {
        Side {
            q: storage.q().consumer(),
            own: storage.kv().consumer(),
            other: storage.kv().consumer(),
            outgoing: relay(storage, OTHER).producer(),
            incoming: relay(storage, OWN).consumer(),
        }
    }
}
