//! MLA decode for up to 16 rows, over an e4m3 cache.
//!
//! No warp can hold both Q and O. So four warps hold Q, and each computes S for a quarter of a tile's keys.
//! Four others all do the same softmax on that S, and each holds a quarter of O's columns.

use fmha_abi::WARPGROUP_WARPS;

use super::e4m3::E4m3Mma;
use super::{AfterLoads, OwnKeys, WarpMma};
use crate::arch::{cta, shared, warp};
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::softmax::{Softmax, UNSCALED};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::{Consumer, Payload, Pipeline, Producer};
use crate::producer::decode::Pipes;
use crate::producer::storage::SharedStorage;
use crate::producer::{self, interleaved};
use crate::scheduler::WorkReceiver;
use crate::tile::{Fragment, STEP, VECTOR_BYTES};

/// The three warpgroups start with 168 registers a thread, and the one that holds O keeps those.
const PRODUCER_REGISTERS: u32 = 88;
const QK_REGISTERS: u32 = 2 * 168 - PRODUCER_REGISTERS;

/// Steps in a tile's keys, and in a warp's part of O.
const S_STEPS: usize = WARPGROUP_WARPS as usize;
const O_STEPS: usize = 8;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    const { assert!(S == S_STEPS && O == O_STEPS) };
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the scratch has room for two stages of S, the combiner synchronises the CTA, and each warp
    // then takes the ends that it was counted for.
    unsafe {
        let s_pipe = || {
            Pipeline::new(
                storage.spare_barrier(0),
                storage.scratch(),
                K::CONFIG.scratch_bytes / 2,
                2,
            )
        };
        let pipes = || Pipes { q: storage.q().consumer(), kv: storage.kv().consumer() };
        interleaved::init(storage, warp, 2 * WARPGROUP_WARPS, 2 * WARPGROUP_WARPS);
        if warp == producer::WARPS {
            s_pipe().init(WARPGROUP_WARPS, WARPGROUP_WARPS);
        }
        let combiner = Combiner::<K>::new(params, storage.combine(), warp);

        if warp < producer::WARPS {
            cta::release_registers!(PRODUCER_REGISTERS);
            interleaved::run::<K>(params, maps, warp);
        } else if warp < producer::WARPS + WARPGROUP_WARPS {
            pv::<K, E4m3Mma<Q>>(
                params,
                storage.work_receiver(),
                pipes(),
                s_pipe().consumer(),
                combiner,
            );
        } else {
            cta::claim_registers!(QK_REGISTERS);
            let step = warp % WARPGROUP_WARPS;
            qk::<K, E4m3Mma<Q>>(
                params,
                storage.work_receiver(),
                pipes(),
                s_pipe().producer(),
                step,
            );
        }
    }
}

/// Runs the warp that computes one `step` of every tile's S.
fn qk<K: Kernel, M: WarpMma<K>>(
    params: &Params,
    work_tiles: WorkReceiver,
    mut pipes: Pipes<K, AfterLoads>,
    mut s_pipe: Producer<SharedS>,
    step: u32,
) {
    let (mut work_tiles, own_keys) = (work_tiles.after_previous_kernel(), step * STEP);
    while let (work, true) = work_tiles.receive() {
        let (score_mod, mma) = (work.score_mod::<K>(params), M::new(pipes.q.wait()));
        for n in 0..work.kv_tiles() {
            let first_key = work.first_key::<K>(params, n) + own_keys;
            let mut s =
                mma.qk::<1>(pipes.kv.wait().as_ref(), warp::lane(), OwnKeys::unscaled(own_keys));
            score_mod.apply(&mut s, first_key, &mut work.bias_and_mask::<K>(params, first_key));
            let mut stage = s_pipe.acquire();
            stage.write(step, &s);
            stage.commit();
            pass_over_other_tile(params, &mut pipes);
        }
    }
}

/// Runs a warp that holds O.
fn pv<K: Kernel, M: WarpMma<K>>(
    params: &Params,
    work_tiles: WorkReceiver,
    mut pipes: Pipes<K, AfterLoads>,
    mut s_pipe: Consumer<SharedS>,
    mut combiner: Combiner<K>,
) {
    let (mut work_tiles, lane) = (work_tiles.after_previous_kernel(), warp::lane());
    while let (work, true) = work_tiles.receive() {
        drop(pipes.q.wait());
        let (mut softmax, mut o) = (Softmax::<K>::START, Fragment::<O_STEPS>::ZERO);
        for _ in 0..work.kv_tiles() {
            pass_over_other_tile(params, &mut pipes);
            let s = s_pipe.wait().read();
            let (p, rescale) = softmax.step(&s, UNSCALED);
            rescale.apply(&mut o);
            M::pv(&mut o, &p, pipes.kv.wait().as_ref(), lane, OwnKeys::unscaled(0));
        }
        let stats = work_tiles.validated(softmax.finish());
        combiner.add(&work, ThreadLayout::<K>::first_column(), M::in_order(o), stats);
        combiner.finish(&work);
    }
}

/// Unless V lies in K, every second stage is the other warpgroup's. A consumer that did not wait for it
/// could mistake the stage's last lap for its next.
fn pass_over_other_tile<K: Kernel>(params: &Params, pipes: &mut Pipes<K, AfterLoads>) {
    if params.values_in_keys == 0 {
        drop(pipes.kv.wait());
    }
}

/// A tile's S in shared memory. Every warp holds the same rows, so registers pass as they are.
struct SharedS(u32);

impl Payload for SharedS {
    unsafe fn at(address: u32) -> Self {
        Self(address)
    }
}

impl SharedS {
    fn vector(&self, r: usize, step: u32) -> u32 {
        assert!(step < S_STEPS as u32);
        self.0 + ((2 * step + r as u32) * warp::LANES + warp::lane()) * VECTOR_BYTES
    }

    fn write(&mut self, step: u32, s: &Fragment<1>) {
        for r in 0..2 {
            // SAFETY: the stage is held, and each thread has vectors of its own.
            unsafe { shared::store_f32x4(self.vector(r, step), s.get(r, 0)) };
        }
    }

    fn read(&self) -> Fragment<S_STEPS> {
        let mut s = Fragment::ZERO;
        for step in 0..S_STEPS {
            for r in 0..2 {
                // SAFETY: the stage is held.
                s.set(r, step, unsafe { shared::load_f32x4(self.vector(r, step as u32)) });
            }
        }
        warp::sync();
        s
    }
}
