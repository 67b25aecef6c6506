//! Prefill: one warpgroup schedules, loads and issues the MMAs, and two for each tile of Q run its softmax.
//!
//! Two tiles of Q play ping-pong, so that the tensor cores work for one during the other's softmax:
//!
//! ```text
//! MMA warp    QK a1  PV a0 │ QK b1  PV b0 │ QK a2  PV a1 │ QK b2  PV b1
//! softmax a   ── a0 ──┘    └──────── a1 ─────────┘       └─────── a2 ──
//! softmax b   ───────── b0 ─────────┘    └──────── b1 ─────────┘
//! ```

use super::mma::MmaWarp;
use super::query::{self, QueryConverter, QueryReader};
use super::softmax::SoftmaxWarp;
use super::tmem::Tmem;
use crate::arch::{cta, warp};
use crate::combine::queue::deliver;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::producer::{self, widen};
use crate::scheduler::SCHEDULER_WARP;
use crate::tile::{Shape, SharedTile};

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // With two tiles of Q, the five warpgroups start with 96 registers a thread. The narrowest head has
    // the fewest descriptors to keep, and so can leave more to the softmax.
    let shape = (K::CONFIG.q_tiles(), K::CONFIG.head_dim);
    // SAFETY: each warp takes the role that `init` has counted it for.
    unsafe {
        init::<K>(params, warp);
        if warp >= producer::WARPS {
            match shape {
                (2, ..=64) => cta::claim_registers!(112),
                (2, _) => cta::claim_registers!(104),
                _ => {}
            }
            return attend::<K, S>(params, warp);
        }
        match shape {
            (2, ..=64) => cta::release_registers!(32),
            (2, _) => cta::release_registers!(64),
            _ => {}
        }
        produce::<K>(params, maps, warp, (storage.k(), storage.v()));
    }
}

/// The same over an 8-bit cache, with a last warpgroup that [widens](widen) each tile.
///
/// # Safety
/// The same.
pub unsafe fn run_widening<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // With two tiles of Q, the six warpgroups start with 80 registers a thread.
    let is_short_of_registers = K::CONFIG.q_tiles() == 2;
    // SAFETY: as in `run`.
    unsafe {
        init::<K>(params, warp);
        if warp < producer::WARPS {
            if is_short_of_registers {
                cta::release_registers!(64);
            }
            produce::<K>(
                params,
                maps,
                warp,
                (widen::loaded(storage, 0), widen::loaded(storage, 1)),
            );
        } else if warp < producer::WARPS + K::CONFIG.q_tiles() * Tmem::<K>::TILE_WARPS {
            if is_short_of_registers {
                cta::claim_registers!(88);
            }
            attend::<K, S>(params, warp);
        } else {
            if is_short_of_registers {
                cta::release_registers!(64);
            }
            widen::run::<K>(params, maps, warp);
        }
    }
}

/// Takes tensor memory, sets up every pipeline and synchronises the CTA.
///
/// # Safety
/// Every warp calls this once, and first.
unsafe fn init<K: Kernel>(params: &Params, warp: u32) {
    const { assert!(!K::CONFIG.skips) };
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise, and the last of these synchronises.
    unsafe {
        Tmem::allocate(storage, warp);
        query::init(storage, warp);
        by_operand::init::<K>(params, warp, Readers { q: 1, k: 1, v: 1 });
    }
}

/// Runs a warp of the first warpgroup, which loads K and V into these pipelines.
///
/// # Safety
/// Each calls this once, after [`init`].
unsafe fn produce<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    warp: u32,
    (k, v): (Pipeline<SharedTile<impl Shape>>, Pipeline<SharedTile<impl Shape>>),
) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: each warp takes the ends that it was counted for.
    unsafe {
        match warp {
            SCHEDULER_WARP => by_operand::schedule::<K>(params),
            1 => {
                let (mut q, k) = (storage.q().producer(), k.producer());
                by_operand::load_k::<K, _>(params, maps, storage.work_receiver(), k, |work, n| {
                    if n == 0 {
                        by_operand::load_q_tiles(params, maps, work, &mut q);
                    }
                });
            }
            2 => by_operand::load_v::<K, _>(params, maps, storage.work_receiver(), v.producer()),
            _ => multiply::<K>(params),
        }
    }
}

/// Runs the MMA warp.
///
/// # Safety
/// One warp calls this once, after [`init`].
unsafe fn multiply<K: Kernel>(params: &Params) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise.
    let (mut q, mut kv, mut mma, mut work_tiles) = unsafe {
        (
            QueryReader::new(storage),
            (storage.k().consumer(), storage.v().consumer()),
            MmaWarp::new(params, Tmem::new(storage)),
            storage.work_receiver(),
        )
    };
    while let (work, true) = work_tiles.receive() {
        match K::CONFIG.q_tiles() {
            1 => mma.qk_a_tile_ahead(&work, [q.wait()], &mut kv),
            _ => mma.qk_a_tile_ahead(&work, [q.wait(), q.wait()], &mut kv),
        }
    }
}

/// Runs a softmax warp.
///
/// # Safety
/// Each calls this once, after [`init`].
unsafe fn attend<K: Kernel, const S: usize>(params: &Params, warp: u32) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise.
    let (mut work_tiles, mut softmax) =
        unsafe { (storage.work_receiver(), SoftmaxWarp::new(Tmem::new(storage), warp)) };
    // SAFETY: likewise.
    let mut q = unsafe { QueryConverter::new(storage, softmax.tile()) };
    while let (work, true) = work_tiles.receive() {
        let stats = softmax.attend::<S>(params, &work, params.lazy_max != 0, q.next());
        let stats = work_tiles.validated(stats);
        softmax.for_each_part(&work, |column, mut o| {
            deliver::<K, _>(params, work.rows(), work.partial(), [0, column], &mut o, stats);
        });
    }
    // SAFETY: it has read its last O.
    unsafe { Tmem::free(storage, warp) };
}
