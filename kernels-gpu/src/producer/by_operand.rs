//! The persistent scheduler's warp, and the loading of Q, K and V into a pipeline each.
//!
//! A family that needs one of the four warps for something else has another do two jobs.

use fmha_abi::{LOAD_WARPS, WARPGROUP_WARPS};

use super::storage::SharedStorage;
use crate::arch::tma::CachePolicy;
use crate::arch::{cta, math, mbarrier, pdl};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::tiles::QTile;
use crate::kv::{load, query};
use crate::pipeline::Producer;
use crate::scheduler::{Persistent, SCHEDULER_WARP, WorkReceiver, WorkSender, WorkTile};
use crate::tile::{Shape, SharedTile};

/// The next work tile is chosen when so many K tiles are left to load: soon enough to hide the wait for
/// it, and late enough that it goes to the CTA that will really be free first. Where work tiles are
/// short, the scheduler is then as many ahead of the consumers as the pipeline of K holds.
const LEAD_TILES: u32 = 2;

/// How many warps release a stage of each pipeline.
pub struct Readers {
    pub q: u32,
    pub k: u32,
    pub v: u32,
}

/// Sets up the pipelines, and waits until memory may be used. The scheduler warp goes on at once.
///
/// # Safety
/// Every warp calls this once, and first.
pub unsafe fn init<K: Kernel>(params: &Params, warp: u32, readers: Readers) {
    let storage = SharedStorage::<K>::new(params);
    let groups = K::CONFIG.consumer_groups + u32::from(K::CONFIG.widens);
    let fillers = if K::CONFIG.widens { WARPGROUP_WARPS / 2 } else { 1 };
    // SAFETY: one warp has each pipeline, and the CTA synchronises below.
    unsafe {
        match warp {
            #[cfg(feature = "tma")]
            0 | 1 if K::CONFIG.widens => super::widen::loaded(storage, warp).init(1, fillers),
            4 => storage.work().init(1, LOAD_WARPS + groups * WARPGROUP_WARPS),
            5 => storage.q().init(1, readers.q),
            6 => storage.k().init(fillers, readers.k),
            7 => storage.v().init(fillers, readers.v),
            _ => {}
        }
    }
    mbarrier::publish_init();
    cta::sync_but_for(SCHEDULER_WARP, warp, K::CONFIG.threads);
    if warp != SCHEDULER_WARP {
        wait_for_inputs(params);
    }
}

/// Beside decode, nothing here depends on that kernel, which itself was launched without PDL.
fn wait_for_inputs(params: &Params) {
    if params.side_by_side == 0 {
        pdl::wait();
    }
}

/// Runs the scheduler warp.
///
/// # Safety
/// One warp calls this, once.
pub unsafe fn schedule<K: Kernel>(params: &Params) {
    let storage = SharedStorage::<K>::new(params);
    if Persistent::<K>::starts_from_memory(params) {
        wait_for_inputs(params);
    }
    // SAFETY: the caller's promise.
    let (mut sender, validator, mut scheduler) = unsafe {
        (
            WorkSender::new(storage.work().producer()),
            storage.validator().start(),
            storage.persistent(),
        )
    };
    scheduler.start();
    while scheduler.send_next(sender.with_verdict(validator.verdict())) {
        wait_for_inputs(params);
        validator.check::<K>(|| sender.last().0);
        cta::wait_for_prompt();
    }
    wait_for_inputs(params);
    scheduler.finish();
    validator.zero_padding();
    // What follows waits only for this kernel, which so must outlast a decode beside it.
    pdl::wait();
    pdl::launch_dependents();
}

/// Runs the warp that loads K, which does `then` after each tile of a work tile.
pub fn load_k<K: Kernel, S: Shape>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    mut pipe: Producer<SharedTile<S>>,
    mut then: impl FnMut(&WorkTile, u32),
) {
    load::prefetch_maps(params, maps);
    while let (work, true) = work_tiles.receive() {
        for n in 0..work.kv_tiles() {
            if n == work.kv_tiles().saturating_sub(LEAD_TILES) {
                cta::prompt();
            }
            work.load::<K>(params, maps, n).start(&mut pipe, policy(params));
            then(&work, n);
        }
    }
}

/// Runs a warp that loads only V.
pub fn load_v<K: Kernel, S: Shape>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    mut pipe: Producer<SharedTile<S>>,
) {
    while let (work, true) = work_tiles.receive() {
        for n in 0..work.kv_tiles() {
            load_v_tile::<K, _>(params, maps, &work, n, &mut pipe);
        }
    }
}

#[cfg(feature = "wgmma")]
type TilePipe<S> = Producer<SharedTile<S>>;

/// Runs a warp that loads all three, in a family that needs the other two for something else.
#[cfg(feature = "wgmma")]
pub fn load_all<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    work_tiles: WorkReceiver,
    (mut q, k, mut v): (Producer<QTile<K>>, TilePipe<impl Shape>, TilePipe<impl Shape>),
) {
    load_k::<K, _>(params, maps, work_tiles, k, |work, n| {
        load_v_tile::<K, _>(params, maps, work, n, &mut v);
        // The stages of Q are the last to come free.
        if n == 0 {
            load_q_tiles(params, maps, work, &mut q);
        }
    });
}

fn load_v_tile<K: Kernel, S: Shape>(
    params: &Params,
    maps: TensorMaps,
    work: &WorkTile,
    n: u32,
    pipe: &mut Producer<SharedTile<S>>,
) {
    work.load::<K>(params, maps, n).values(maps).start(pipe, policy(params));
}

fn policy(params: &Params) -> CachePolicy {
    if params.queue.keeps_kv != 0 {
        CachePolicy::evict_normal()
    } else {
        CachePolicy::evict_first()
    }
}

/// Loads a work tile's Q. Each tile has stages of its own, so that one's need not wait for the others.
pub fn load_q_tiles<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    work: &WorkTile,
    pipe: &mut Producer<QTile<K>>,
) {
    // Without stages for two work tiles, these come free only at the last moment.
    if params.shared.stages.q < 2 * K::CONFIG.q_tiles() {
        query::prefetch::<K>(params, work.rows());
    }
    for tile in 0..math::opaque(K::CONFIG.q_tiles()) {
        query::load(params, maps, work.rows(), tile * K::CONFIG.q_tile_rows, pipe);
    }
}
