//! Decode and MLA: one warpgroup schedules and loads, one runs the softmax, and a warp of a third issues the MMAs.

use core::convert::identity;

use fmha_abi::WARPGROUP_WARPS;

use super::mma::{Held, MmaWarp, Operands};
use super::softmax::SoftmaxWarp;
use super::tmem::Tmem;
use crate::arch::{cta, shared, warp};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::tiles::{KvTile, QTile};
use crate::producer::storage::SharedStorage;
use crate::producer::{self, gather, interleaved};
use crate::scheduler::{WorkReceiver, WorkTile};

const MMA_WARP: u32 = producer::WARPS + WARPGROUP_WARPS;
/// A kernel that gathers has a fourth warpgroup for that.
pub(super) const FIRST_GATHERER: u32 = 3 * WARPGROUP_WARPS;

/// The registers of a thread in each warpgroup. Three of those have 504 between them, and four have 512.
const OTHER_REGISTERS: [u32; 2] = [128, 96];
const SOFTMAX_REGISTERS: [u32; 2] = [504 - 2 * OTHER_REGISTERS[0], 512 - 3 * OTHER_REGISTERS[1]];

/// The kernel for heads up to 256 columns.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    // SAFETY: the caller's promise, and each closure runs in the warps that it is for. Decode's P has no
    // room for a lazy row max.
    unsafe {
        let produce = |warp| interleaved::run::<K>(params, maps, warp);
        let pipes =
            |storage: SharedStorage<K>| -> Operands<K, KvTile<K>> { storage.kv().consumer() };
        frame::<K, S, _>(params, false, (produce, || ()), pipes, |mma, work, q, pipes| {
            mma.qk_a_tile_ahead(work, [q], pipes)
        });
    }
}

/// The kernel for wider ones.
///
/// # Safety
/// The same.
pub unsafe fn run_mla<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    // SAFETY: as in `run`.
    unsafe {
        let produce = |warp| interleaved::run_by_slab::<K>(params, maps, warp);
        let gather = || gather::run::<K>(params);
        let pipes = |storage: SharedStorage<K>| (storage.kv().consumer(), storage.kv().consumer());
        frame::<K, S, _>(
            params,
            params.lazy_max != 0,
            (produce, gather),
            pipes,
            |mma, work, q, pipes| mma.one_tile_at_a_time(work, q, pipes),
        );
    }
}

/// # Safety
/// As for [`run`].
unsafe fn frame<K: Kernel, const S: usize, P>(
    params: &Params,
    is_lazy: bool,
    (produce, gather): (impl FnOnce(u32), impl FnOnce()),
    kv_pipes: impl FnOnce(SharedStorage<K>) -> P,
    multiply: impl Fn(&mut MmaWarp<K>, &WorkTile, Held<K, QTile<K>>, &mut P),
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the combiner synchronises the CTA, and each warp then takes the ends that it was counted for.
    unsafe {
        interleaved::init(storage, warp, WARPGROUP_WARPS + 1, 1);
        Tmem::allocate(storage, warp);
        let combiner = Combiner::<K>::new(params, storage.combine(), warp);
        if (producer::WARPS..MMA_WARP).contains(&warp) {
            cta::claim_registers!(SOFTMAX_REGISTERS[K::CONFIG.gathers as usize]);
            let softmax = SoftmaxWarp::new(Tmem::new(storage), warp);
            attend::<K, S>(params, storage.work_receiver(), softmax, combiner, is_lazy);
            return Tmem::free(storage, warp);
        }
        cta::release_registers!(OTHER_REGISTERS[K::CONFIG.gathers as usize]);
        if warp < producer::WARPS {
            produce(warp);
        } else if warp == MMA_WARP {
            let mut pipes = kv_pipes(storage);
            multiply_all::<K>(params, |mma, work, q| multiply(mma, work, q, &mut pipes));
        } else if K::CONFIG.gathers && warp >= FIRST_GATHERER {
            gather();
        }
    }
}

/// Runs the MMA warp, which does `multiply` for each work tile that is not empty.
///
/// # Safety
/// One warp calls this once, after the CTA has synchronised. It has been counted for the work tiles and for Q.
pub(super) unsafe fn multiply_all<K: Kernel>(
    params: &Params,
    mut multiply: impl FnMut(&mut MmaWarp<K>, &WorkTile, Held<K, QTile<K>>),
) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise.
    let (mut q_pipe, mut mma, work_tiles) = unsafe {
        (storage.q().consumer(), MmaWarp::new(params, Tmem::new(storage)), storage.work_receiver())
    };
    let mut work_tiles = work_tiles.after_previous_kernel();
    while let (work, true) = work_tiles.receive() {
        let q = q_pipe.wait();
        // Q may have come by ordinary writes.
        shared::fence_async_proxy();
        match work.kv_tiles() {
            // SAFETY: no MMA has read it.
            0 => unsafe { q.release_unread() },
            _ => multiply(&mut mma, &work, q),
        }
    }
}

/// Runs a softmax warp.
pub(super) fn attend<K: Kernel, const S: usize>(
    params: &Params,
    work_tiles: WorkReceiver,
    mut softmax: SoftmaxWarp<K>,
    mut combiner: Combiner<K>,
    is_lazy: bool,
) {
    let mut work_tiles = work_tiles.after_previous_kernel();
    while let (work, true) = work_tiles.receive() {
        combiner.begin(&work);
        let stats = work_tiles.validated(softmax.attend::<S>(params, &work, is_lazy, identity));
        softmax.for_each_part(&work, |column, o| combiner.add(&work, column, o, stats));
        combiner.finish(&work);
    }
}
