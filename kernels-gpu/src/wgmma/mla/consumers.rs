//! The two warpgroups that compute.

use core::hint::cold_path;

use fmha_abi::SLAB_COLUMNS;

use super::dequantise::{self, Dequantiser, Ready};
use super::relay::{Relay, S_STEPS};
use crate::arch::shared;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Rescale, RowStats, Softmax, UNSCALED};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params};
use crate::kv::load::fence_if_gathered;
use crate::kv::tiles::{KvTile, QTile};
use crate::pipeline::{Consumer, Full, Producer};
use crate::scheduler::{WorkReceiver, WorkTile};
use crate::tile::{Fragment, Packed, STEP};
use crate::wgmma::mma::Mma;

/// A slab of O.
type Slab = Fragment<{ (SLAB_COLUMNS / STEP) as usize }>;

/// The leader's ends. Its own slab is released first, so it is the one that is needed first.
pub struct Leader<K> {
    pub q: Consumer<QTile<K>>,
    pub own: Consumer<KvTile<K, 1>>,
    pub other: Consumer<KvTile<K, 0>>,
    pub relay: Producer<Relay>,
    pub ready: Consumer<Ready>,
}

/// The follower's ends.
pub struct Follower<K> {
    pub own: Consumer<KvTile<K, 0>>,
    pub relay: Consumer<Relay>,
    pub dequantiser: Dequantiser<K>,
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
            wait_until_ready::<K>(params, &mut self.ready);
            let qk = mma.qk::<K, _, 1, _>(&mut s, &q, wait_slab(params, work, n, &mut self.own));
            let qk = mma.add_qk(qk, &q, wait_slab(params, work, n, &mut self.other));
            let first_key = work.first_key::<K>(params, n);
            let mut inputs = work.bias_and_mask::<K>(params, first_key);
            let is_plain = score_mod.only_scales(first_key, &inputs)
                & (params.lazy_max != 0)
                & !skip::is_on::<K>(params);
            let (own, other) = mma.wait(qk);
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
                is_kept = skipper.keeps(params, &s, UNSCALED);
                if is_kept {
                    (s, rescale) = softmax.step(&s, UNSCALED);
                }
                p = s.pack::<K::Element>();
                rescale.apply(&mut o);
            }
            self.relay.acquire().send_p(&p, rescale, is_kept);
            let v = v_in_k.unwrap_or_else(|| {
                wait_until_ready::<K>(params, &mut self.ready);
                // SAFETY: the other slab of V is the follower's alone.
                unsafe { self.other.skip(1) };
                wait_slab(params, work, n, &mut self.own)
            });
            add_pv(is_kept, &mut o, p, v);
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
            let mut dequantised = 0;
            for n in 0..work.kv_tiles() {
                // Tiles of K and V are counted together here. This V is needed, and the next K will be.
                let loads = 2 - params.values_in_keys;
                let wanted = ((n + 1) * loads + 1).min(work.kv_tiles() * loads);
                while dequantise::is_needed::<K>(params) && dequantised < wanted {
                    self.dequantiser.next(params);
                    dequantised += 1;
                }
                // SAFETY: a slab that is only K is the leader's alone.
                unsafe { self.own.skip(1 - params.values_in_keys) };
                let v = wait_slab(params, &work, n, &mut self.own);
                let (p, rescale, is_kept) = self.relay.wait().receive_p();
                rescale.apply(&mut o);
                add_pv(is_kept, &mut o, p, v);
            }
            let stats = self.relay.wait().stats();
            combiner.add(&work, 0, o, stats);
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
    if !dequantise::is_needed::<K>(params) {
        fence_if_gathered::<K>(params, is_whole);
    }
    stage
}

/// Waits until the next tile of K or V has been dequantised, if it must be.
fn wait_until_ready<K: Kernel>(params: &Params, ready: &mut Consumer<Ready>) {
    if dequantise::is_needed::<K>(params) {
        drop(ready.wait());
    }
}

/// `O += P V` if the tile `is_kept`.
fn add_pv<K: Kernel, const SLAB: u32>(
    is_kept: bool,
    o: &mut Slab,
    mut p: Packed<S_STEPS>,
    v: Full<KvTile<K, SLAB>>,
) {
    if is_kept {
        // Nothing is left to do meanwhile.
        drop(Mma::default().pv::<K, _, _, _>(o, &mut p, &*v));
    }
}
