//! The two warpgroups that compute.

use core::array::from_fn;
use core::hint::cold_path;

use fmha_abi::SLAB_COLUMNS;

use super::relay::{Relay, S_STEPS};
use crate::arch::shared;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Rescale, RowStats, Softmax};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params};
use crate::kv::load::fence_if_gathered;
use crate::kv::tiles::{KvTile, QTile};
use crate::pipeline::{Consumer, Full, Producer};
use crate::producer::gather::inputs_of;
use crate::scheduler::{WorkReceiver, WorkTile};
use crate::tile::{Fragment, STEP};
use crate::wgmma::mma::{Mma, Weights};

/// A slab of O.
type Slab = Fragment<{ (SLAB_COLUMNS / STEP) as usize }>;

/// The leader's ends. Its own slab is released first, so it is the one that is needed first.
pub struct Leader<K> {
    pub q: Consumer<QTile<K>>,
    pub own: Consumer<KvTile<K, 1>>,
    pub other: Consumer<KvTile<K, 0>>,
    pub relay: Producer<Relay>,
}

/// The follower's ends.
pub struct Follower<K> {
    pub own: Consumer<KvTile<K, 0>>,
    pub relay: Consumer<Relay>,
}

impl<K: Kernel> Leader<K> {
    /// Runs the warpgroup.
    pub fn run(mut self, params: &Params, work_tiles: WorkReceiver, mut combiner: Combiner<K>) {
        let mut work_tiles = work_tiles.after_previous_kernel();
        while let (work, true) = work_tiles.receive() {
            let (o, stats) = self.attend(params, &work);
            let stats = work_tiles.validated(stats);
            self.relay.acquire().send_stats(stats);
            combiner.add(&work, SLAB_COLUMNS, o, stats);
            combiner.finish(&work);
        }
    }

    fn attend(&mut self, params: &Params, work: &WorkTile) -> (Slab, [RowStats; 2]) {
        let (score_mod, mut softmax) = (work.score_mod::<K>(params), Softmax::<K>::START);
        let mut skipper = Skipper::new(work.thread_rows::<K>(params));
        let (mut mma, mut s, mut o) = (Mma::default(), Fragment::<S_STEPS>::ZERO, Slab::ZERO);
        let (mut loans, has_own_v) =
            (self.q.wait().lend(work.kv_tiles()), params.values_in_keys == 0);
        // Q came by ordinary writes.
        shared::fence_async_proxy();
        while let Some((n, q)) = loans.next() {
            let own = wait_slab(params, work, n, &mut self.own);
            let qk = mma.qk::<K, _, 1, _>(&mut s, &q, &*own);
            let qk = mma.add_qk(qk, &q, wait_slab(params, work, n, &mut self.other));
            let first_key = work.first_key::<K>(params, n);
            let mut inputs = inputs_of(params, work, first_key, &own);
            let is_plain = score_mod.only_scales(first_key, &inputs)
                & (params.lazy_max != 0)
                & !skip::is_on::<K>(params);
            let (_, other) = mma.wait(qk);
            drop(q);
            // SAFETY: where V lies in K the follower releases it, once it has this tile's P.
            unsafe { other.release_if(has_own_v) };
            let v_in_k = (!has_own_v).then_some(own);

            // The tensor cores are idle now, so one branch passes over all that most tiles do not need.
            let (mut p, is_done) = softmax.try_lazy_step(&s, score_mod.scales(), is_plain);
            let (mut is_kept, mut rescale) = (true, Rescale(None));
            if !is_done {
                cold_path();
                score_mod.apply(&mut s, first_key, &mut inputs);
                is_kept = skipper.keeps(params, &s, score_mod.pending_scales());
                if is_kept {
                    (s, rescale) = softmax.step(&s, score_mod.pending_scales());
                }
                p = s.pack::<K::Element>();
                rescale.apply(&mut o);
            }
            let v = v_in_k.unwrap_or_else(|| {
                // SAFETY: the other slab of V is the follower's alone.
                unsafe { self.other.skip(1) };
                wait_slab(params, work, n, &mut self.own)
            });
            // The follower's PV would only wait for this one, so it gets P afterwards.
            p.pin();
            let (mut mma, mut weights) = (Mma::default(), &p);
            let pv = mma.pv_if::<K, _, _, _>(is_kept, &mut o, &mut weights, &*v);
            self.relay.acquire().send_p(&p, rescale, is_kept);
            mma.wait(pv);
        }
        drop(loans);
        skipper.report(params, work.rows(), work.kv_tiles());
        (o, softmax.finish())
    }
}

impl<K: Kernel> Follower<K> {
    /// Runs the warpgroup.
    pub fn run(mut self, params: &Params, work_tiles: WorkReceiver, mut combiner: Combiner<K>) {
        let mut work_tiles = work_tiles.after_previous_kernel();
        while let (work, true) = work_tiles.receive() {
            let mut o = Slab::ZERO;
            for n in 0..work.kv_tiles() {
                // SAFETY: a slab that is only K is the leader's alone.
                unsafe { self.own.skip(1 - params.values_in_keys) };
                let v = wait_slab(params, &work, n, &mut self.own);
                let p = self.relay.wait();
                let (rescale, is_kept) = p.factors();
                rescale.apply(&mut o);
                add_pv(is_kept, &mut o, p, v);
            }
            let stats = self.relay.wait().stats();
            // The first part is small, since few registers are free until it is written.
            let (first, rest) = (from_fn(|step| o.0[step]), from_fn(|step| o.0[2 + step]));
            combiner.add(&work, 0, Fragment::<2>(first), stats);
            combiner.add(&work, 2 * STEP, Fragment::<14>(rest), stats);
            combiner.finish(&work);
        }
    }
}

/// Waits for the next slab of tile `n`.
fn wait_slab<K: Kernel, const SLAB: u32>(
    params: &Params,
    work: &WorkTile,
    n: u32,
    pipe: &mut Consumer<KvTile<K, SLAB>>,
) -> Full<KvTile<K, SLAB>> {
    let (is_whole, stage) = (work.is_whole::<K>(params, n), pipe.wait());
    fence_if_gathered::<K>(params, is_whole);
    stage
}

/// `O += P V` if the tile `is_kept`.
fn add_pv<K: Kernel, const SLAB: u32>(
    is_kept: bool,
    o: &mut Slab,
    mut p: impl Weights<S_STEPS>,
    v: Full<KvTile<K, SLAB>>,
) {
    if is_kept {
        // Nothing is left to do meanwhile.
        drop(Mma::default().pv::<K, _, _, _>(o, &mut p, &*v));
    }
}
