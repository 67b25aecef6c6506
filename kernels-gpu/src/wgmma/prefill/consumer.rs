//! A warpgroup that computes 64 rows of each work tile.
//!
//! In its turn it starts two MMAs: QK for one tile, and PV for the tile before. It then runs the softmax
//! while the others have their turns, so the tensor cores seldom wait for one. The chain runs on from one
//! work tile to the next, whose first QK hides the epilogue.

use super::bias::Prefetched;
use super::vote::Voter;
use crate::arch::wgmma::Accumulator;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Scales, Softmax, to_operand};
use crate::combine::queue::deliver;
use crate::kernel::{Kernel, Params};
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::pipeline::{Consumer, PingPong};
use crate::producer::storage::SharedStorage;
use crate::scheduler::WorkReceiver;
use crate::tile::Fragment;
use crate::wgmma::mma::Mma;

/// A consumer's ends of the pipelines.
pub struct Pipes<K> {
    work_tiles: WorkReceiver,
    q: Consumer<QTile<K>>,
    k: Consumer<KTile<K>>,
    v: Consumer<VTile<K>>,
}

impl<K: Kernel> Pipes<K> {
    /// Those of a warp in consumer warpgroup number `group`.
    ///
    /// # Safety
    /// It takes them once, and has been counted for each.
    pub unsafe fn new(storage: SharedStorage<K>, group: u32) -> Self {
        // SAFETY: the caller's promise, and an MMA holds its stage until it has ended.
        unsafe {
            Self {
                work_tiles: storage.work_receiver(),
                q: storage.q().in_turns(group, K::CONFIG.consumer_groups).consumer(),
                k: storage.k().consumer(),
                v: storage.v().consumer(),
            }
        }
    }
}

/// Runs consumer warpgroup number `group`. `prepare` gets each Q before any MMA does, and gives what then
/// finds its rows' scales from the kernel's own.
pub fn run<K: Kernel, const S: usize, const O: usize, F: FnOnce(Scales) -> Scales>(
    params: &Params,
    mut pipes: Pipes<K>,
    group: u32,
    prepare: impl Fn(&QTile<K>) -> F,
) where
    [[f32; 8]; S]: Accumulator,
    [[f32; 8]; O]: Accumulator,
{
    // Prologue: the first QK.
    let (mut work, true) = pipes.work_tiles.receive() else { return };
    let (ping_pong, voter) =
        (PingPong::new(group, K::CONFIG.consumer_groups), Voter::<K>::new(params, group));
    let (mut mma, mut s, mut o) = (Mma::default(), Fragment::<S>::ZERO, Fragment::<O>::ZERO);
    let mut inputs = Prefetched::<K>::new(params, &work);
    let mut q = pipes.q.wait();
    let (mut of_rows, k) = (prepare(&q), pipes.k.wait());
    let qk = ping_pong.turn(|| mma.qk(&mut s, &q, k));
    mma.wait(qk);

    loop {
        let (score_mod, mut softmax) = (work.score_mod::<K>(params), Softmax::<K>::START);
        let (scales, mut skipper) =
            (of_rows(score_mod.pending_scales()), Skipper::new(work.thread_rows::<K>(params)));
        score_mod.apply(&mut s, inputs.expect(&work, 0), &mut inputs);
        let mut p = to_operand::<K, S>(&softmax.step(&s, scales).0);
        let mut is_kept = true;

        // The main loop.
        for n in 1..work.kv_tiles() {
            let (first_key, k) = (inputs.expect(&work, n), pipes.k.wait());
            let (qk, pv) = ping_pong.turn(|| {
                let qk = mma.qk(&mut s, &q, k);
                if skip::is_on::<K>(params) && is_kept {
                    // Here it is free: the next MMA would wait for this one anyway.
                    skipper.follow(params, softmax.max_scores(&p));
                }
                (qk, mma.pv_if::<K, _, _, _>(is_kept, &mut o, &mut p, pipes.v.wait()))
            });
            mma.wait(qk);
            score_mod.apply(&mut s, first_key, &mut inputs);
            is_kept = voter.keeps(params, &mut skipper, &s, scales);
            mma.wait(pv);
            if is_kept {
                p = softmax.lazy_step(params, &s, scales, &mut o);
            }
        }
        drop(q);
        skipper.report(params, work.rows(), work.kv_tiles());

        // Epilogue: the last PV and the output, beside the first QK of the next work tile.
        let (rows, partial, v) = (work.rows(), work.partial(), pipes.v.wait());
        let softmax = softmax.or_nan(pipes.work_tiles.last_was_valid());
        let epilogue = |o: &mut Fragment<O>| {
            deliver::<K, _>(params, rows, partial, [0, 0], o, softmax.finish())
        };
        // A branch round the QK alone would make ptxas serialise the MMAs.
        if !pipes.work_tiles.has_next() {
            drop(ping_pong.turn(|| mma.pv_if::<K, _, _, _>(is_kept, &mut o, &mut p, v)));
            return epilogue(&mut o);
        }
        q = pipes.q.wait();
        of_rows = prepare(&q);
        let k = pipes.k.wait();
        let (pv, qk) = ping_pong
            .turn(|| (mma.pv_if::<K, _, _, _>(is_kept, &mut o, &mut p, v), mma.qk(&mut s, &q, k)));
        mma.wait(pv);
        work = pipes.work_tiles.receive().0;
        inputs = Prefetched::new(params, &work);
        epilogue(&mut o);
        mma.wait(qk);
        o = Fragment::ZERO;
    }
}
