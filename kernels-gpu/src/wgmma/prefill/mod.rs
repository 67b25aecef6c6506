//! Prefill: one warpgroup schedules and loads, and two or three play ping-pong at the tensor cores.
//!
//! For short sequences there are kernels with only one, of which several CTAs share an SM.

mod bias;
pub(super) mod consumer;
mod vote;

use fmha_abi::WARPGROUP_WARPS;

use self::consumer::Pipes;
use crate::arch::wgmma::Accumulator;
use crate::arch::{cta, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::query;
use crate::kv::tiles::QTile;
use crate::pipeline::{Pipeline, Producer};
use crate::producer;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::scheduler::{SCHEDULER_WARP, WorkReceiver};
use crate::tile::{Shape, SharedTile};

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; S]: Accumulator,
    [[f32; 8]; O]: Accumulator,
{
    let (warp, storage, groups) =
        (warp::index(), SharedStorage::<K>::new(params), K::CONFIG.consumer_groups);
    let readers =
        Readers { q: WARPGROUP_WARPS, k: groups * WARPGROUP_WARPS, v: groups * WARPGROUP_WARPS };
    // SAFETY: each warp takes the ends that it is counted for, and an MMA holds its stage until it has ended.
    unsafe {
        by_operand::init::<K>(params, warp, readers);
        if warp < producer::WARPS {
            release_registers::<K>();
            produce::<K>(params, maps, warp, (storage.k(), storage.v()));
        } else {
            claim_registers::<K>();
            let group = (warp - producer::WARPS) / WARPGROUP_WARPS;
            let pipes = Pipes::new(storage, group);
            consumer::run::<K, S, O, _>(params, pipes, group, |_| |scales| scales);
        }
    }
}

/// Runs a warp of the producer warpgroup. K and V are loaded into these pipelines.
///
/// # Safety
/// Each calls this once, and has been counted for its pipeline.
pub(super) unsafe fn produce<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    warp: u32,
    (k, v): (Pipeline<SharedTile<impl Shape>>, Pipeline<SharedTile<impl Shape>>),
) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise.
    unsafe {
        match warp {
            SCHEDULER_WARP => by_operand::schedule::<K>(params),
            1 => by_operand::load_k::<K, _>(
                params,
                maps,
                storage.work_receiver(),
                k.producer(),
                |_, _| {},
            ),
            2 => by_operand::load_v::<K, _>(params, maps, storage.work_receiver(), v.producer()),
            _ => load_q(params, maps, storage.work_receiver(), storage.q().producer()),
        }
    }
}

fn load_q<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    mut pipe: Producer<QTile<K>>,
) {
    query::prefetch_map(params, maps);
    while let (work, true) = work_tiles.receive() {
        by_operand::load_q_tiles(params, maps, &work, &mut pipe);
    }
}

/// For the producers. A CTA starts with all the registers that its share of an SM has.
pub fn release_registers<K: Kernel>() {
    match (K::CONFIG.consumer_groups, K::CONFIG.ctas_per_sm) {
        (1, 2) | (2, _) => cta::release_registers!(40),
        _ => cta::release_registers!(32),
    }
}

/// For the consumers, which take the rest.
pub fn claim_registers<K: Kernel>() {
    match (K::CONFIG.consumer_groups, K::CONFIG.ctas_per_sm) {
        (1, 2) => cta::claim_registers!(216),
        (1, _) => cta::claim_registers!(128),
        (2, _) => cta::claim_registers!(232),
        _ => cta::claim_registers!(160),
    }
}
