//! The leader and the follower.

use core::hint::cold_path;

use super::relay::{Relay, S_STEPS};
use super::slab::{Slab, SlabPipe, deliver, wait_slab};
use crate::arch::shared;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Rescale, RowStats, Softmax};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params};
use crate::kv::tiles::QTile;
use crate::pipeline::{Consumer, Producer};
use crate::producer::gather::inputs_of;
use crate::scheduler::{WorkReceiver, WorkTile};
use crate::tile::Fragment;
use crate::wgmma::mma::{Mma, Weights};

/// The leader's ends. Its own slab is released first, so it is the one that is needed first.
pub struct Leader<K: Kernel> {
    pub q: Consumer<QTile<K>>,
    pub own: SlabPipe<K, 1>,
    pub other: SlabPipe<K, 0>,
    pub relay: Producer<Relay>,
}

/// The follower's ends.
pub struct Follower<K: Kernel> {
    pub own: SlabPipe<K, 0>,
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
            deliver(&mut combiner, &work, 1, o, stats);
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
            let own = wait_slab(params, work.is_whole::<K>(params, n), &mut self.own);
            let qk = mma.qk::<K, _, 1, _>(&mut s, &q, &*own);
            let qk = mma.add_qk::<K, _, 0, _, _>(
                qk,
                &q,
                wait_slab(params, work.is_whole::<K>(params, n), &mut self.other),
            );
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
                wait_slab(params, work.is_whole::<K>(params, n), &mut self.own)
            });
            // The follower's PV would only wait for this one, so it gets P afterwards.
            p.pin();
            let (mut mma, mut weights) = (Mma::default(), &p);
            let pv = mma.pv_if::<K, _, _, _>(is_kept, &mut o, &mut weights, &*v);
            self.relay.acquire().send_with_factors(&p, rescale, is_kept);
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
                let v = wait_slab(params, work.is_whole::<K>(params, n), &mut self.own);
                let mut p = self.relay.wait();
                let (rescale, is_kept) = p.factors();
                rescale.apply(&mut o);
                if is_kept {
                    // Nothing is left to do meanwhile.
                    drop(Mma::default().pv::<K, _, _, _>(&mut o, &mut p, &*v));
                }
                drop(v);
            }
            let stats = self.relay.wait().stats();
            deliver(&mut combiner, &work, 0, o, stats);
        }
    }
}
