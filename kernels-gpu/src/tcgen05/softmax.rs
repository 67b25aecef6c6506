//! The softmax warps: S comes from tensor memory, and P goes back to it.

use core::f32::consts::LN_2;

use fmha_abi::HEADROOM_EXPONENT;

use super::exchange::{Exchange, side};
use super::tmem::{AfterTmemLoads, Tmem, TmemP, TmemS};
use crate::arch::{cta, math, shared, tcgen05};
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{Rescale, RowStats, Scales, Softmax, to_operand};
use crate::kernel::{Kernel, Params};
use crate::pipeline::{Consumer, Empty, Producer};
use crate::scheduler::WorkTile;
use crate::tile::{self, Fragment, Packed, STEP, VECTOR_BYTES};

/// O passes through the registers so many steps at a time.
const PART_STEPS: usize = 4;
const PART_COLUMNS: u32 = PART_STEPS as u32 * STEP;

/// The role.
pub struct SoftmaxWarp<'a, K> {
    tmem: Tmem<'a, K>,
    /// Its tile of Q.
    tile: u32,
    s_pipe: Consumer<TmemS, AfterTmemLoads>,
    p_pipe: Producer<TmemP>,
    exchange: Exchange<K>,
}

impl<'a, K: Kernel> SoftmaxWarp<'a, K> {
    /// The columns of O that it has.
    const COLUMNS: u32 = K::CONFIG.value_dim / K::CONFIG.ctas();

    /// # Safety
    /// Each softmax warp calls this once.
    pub unsafe fn new(tmem: Tmem<'a, K>, warp: u32) -> Self {
        let ((tmem, tile), tiles) = (tmem.of_softmax_warp(warp), K::CONFIG.q_tiles());
        // SAFETY: the allocation counted these warps.
        let (s_pipe, mut p_pipe) = unsafe {
            (
                tmem.s_pipe().in_turns(tile, tiles).consumer(),
                tmem.p_pipe().in_turns(tile, tiles).producer(),
            )
        };
        // A warp that only ever writes a part of P needs zeros in the rest.
        if K::CONFIG.key_splits() > 1 {
            p_pipe.peek(|p| {
                for step in 0..K::CONFIG.keys / STEP {
                    // SAFETY: the stage is empty.
                    unsafe { tcgen05::store_packed(tmem.p(p, 0, step), [0; 4]) };
                }
            });
            tcgen05::wait_stores();
        }
        // SAFETY: a pair's scratch has room for that.
        let exchange = unsafe { Exchange::new(tmem.exchange_buffers()) };
        Self { tmem, tile, s_pipe, p_pipe, exchange }
    }

    /// The number of its tile of Q.
    pub fn tile(&self) -> u32 {
        self.tile
    }

    /// This warp's row stats over a work tile. `S` is its part of a tile's steps. If it `is_lazy`, it keeps
    /// a row max while it can, since rescaling takes O out of tensor memory and back. `for_q` makes the scales of
    /// its rows fit what was done to their Q.
    pub fn attend<const S: usize>(
        &mut self,
        params: &Params,
        work: &WorkTile,
        is_lazy: bool,
        for_q: impl FnOnce(Scales) -> Scales,
    ) -> [RowStats; 2] {
        // A warp's keys may start further along its lanes, or lie in other lanes.
        let step_in_lanes = ThreadLayout::<K>::key_split() * S as u32;
        let own_step = step_in_lanes + side::<K>() * S as u32;
        let (score_mod, mut softmax) = (work.score_mod::<K>(params), Softmax::<K>::START);
        let (scales, mut skipper) =
            (for_q(score_mod.pending_scales()), Skipper::new(work.thread_rows::<K>(params)));
        let slack_if = |is_lazy| if is_lazy { HEADROOM_EXPONENT as f32 * LN_2 } else { 0.0 };
        let slack = slack_if(is_lazy);

        for n in 0..work.kv_tiles() {
            let first_key = work.first_key::<K>(params, n) + own_step * STEP;
            let mut inputs = work.bias_and_mask::<K>(params, first_key);
            let mut s = self.load_s::<S>(step_in_lanes);
            score_mod.apply(&mut s, first_key, &mut inputs);
            if !skipper.keeps(params, &s, scales) {
                let stage = self.p_pipe.acquire();
                self.commit(stage, false);
                continue;
            }
            let tile_max = self.exchange.join(s.max(scales), math::max);
            // Beside the longest tiles of prefill there is no register to keep it in.
            let is_tight = K::CONFIG.is_prefill() && K::CONFIG.keys == 128 && !K::CONFIG.widens;
            let slack = if is_tight { slack_if(math::opaque(is_lazy.into()) != 0) } else { slack };
            let (p, rescale) = softmax.step_under(tile_max, &s, scales, slack);
            let p = to_operand::<K, S>(&p);

            let mut stage = self.p_pipe.acquire();
            tcgen05::fence_after_sync();
            match K::CONFIG.ctas() {
                1 => self.store_p(&mut stage, own_step, &p),
                _ => self.store_shared_p(&mut stage, own_step, &p),
            }
            // The first tile's PV replaces O.
            if n > 0 && rescale.0.is_some() {
                self.rescale(&mut stage, rescale);
            }
            tcgen05::wait_stores();
            self.commit(stage, true);
        }
        skipper.report(params, work.rows(), work.kv_tiles());
        let stats = softmax.finish();
        let sums = self.exchange.join(stats.map(|row| row.sum), |a, b| a + b);
        [0, 1].map(|r| RowStats { sum: sums[r], ..stats[r] })
    }

    /// Gives `take` each part of this warp's O, and its first column, after [`Self::attend`].
    pub fn for_each_part(&mut self, work: &WorkTile, take: impl Fn(u32, Fragment<PART_STEPS>)) {
        self.p_pipe.peek(|p| {
            tcgen05::fence_after_sync();
            for part in 0..math::opaque(Self::COLUMNS / PART_COLUMNS) {
                math::keep_rolled();
                let column = part * PART_COLUMNS;
                let o = match work.kv_tiles() {
                    0 => Fragment::ZERO,
                    // SAFETY: P is empty, so O is at rest.
                    _ => Fragment(unsafe { tcgen05::load(self.tmem.o(p, self.tile, column)) }),
                };
                take(side::<K>() * Self::COLUMNS + column, o);
            }
        });
    }

    /// Loads this warp's part of the next S, and releases its stage.
    fn load_s<const S: usize>(&mut self, own_step: u32) -> Fragment<S> {
        let stage = self.s_pipe.wait();
        tcgen05::fence_after_sync();
        // SAFETY: its MMA has ended, and the stage is held.
        Fragment(unsafe { tcgen05::load(self.tmem.s(&stage).column(own_step * STEP)) })
    }

    /// Starts storing this warp's part of P. The caller waits for that.
    fn store_p<const S: usize>(&self, stage: &mut TmemP, own_step: u32, p: &Packed<S>) {
        for step in 0..S {
            for slab in 0..K::CONFIG.slabs() {
                let to = self.tmem.p(stage, slab, own_step + step as u32);
                // SAFETY: the stage is empty.
                unsafe { tcgen05::store_packed(to, p.0[step]) };
            }
        }
    }

    /// The same in a pair. In tensor memory, both halves of the lanes would need all of a row's P.
    fn store_shared_p<const S: usize>(&self, stage: &mut TmemP, own_step: u32, p: &Packed<S>) {
        // SAFETY: the stage is empty.
        let tile = unsafe { self.tmem.shared_p(stage) };
        let row = ThreadLayout::<K>::row(0) % K::CONFIG.q_tile_rows;
        let own = tile.swizzled(row, 2 * (own_step * STEP + tile::first_column()));
        for (index, &pair) in (0..).zip(p.0.as_flattened()) {
            // Under the swizzle, a step along a row is an exclusive or.
            let to = (own ^ (index / 2 * VECTOR_BYTES)) + tile.offset(index % 2 * 8, 0);
            // SAFETY: the place lies in the tile, and is this thread's.
            unsafe { shared::store(to, pair) };
        }
        shared::fence_async_proxy();
    }

    /// Rescales O in place. The caller waits for the stores.
    fn rescale(&self, p: &mut TmemP, rescale: Rescale) {
        for part in 0..math::opaque(Self::COLUMNS / PART_COLUMNS) {
            math::keep_rolled();
            let start = self.tmem.o(p, self.tile, part * PART_COLUMNS);
            // SAFETY: P is empty, so O is at rest.
            unsafe {
                let mut o = Fragment::<PART_STEPS>(tcgen05::load(start));
                rescale.apply(&mut o);
                for step in 0..PART_STEPS {
                    tcgen05::store(start.column(step as u32 * STEP), o.0[step]);
                }
            }
        }
    }

    /// Hands P over, and says whether its tile `is_kept`.
    fn commit(&self, stage: Empty<TmemP>, is_kept: bool) {
        if K::CONFIG.skips && cta::thread() == cta::WARPGROUP {
            // SAFETY: the MMA warp read the last word before it released the stage.
            unsafe { shared::store(self.tmem.is_kept_word(&stage), is_kept.into()) };
        }
        tcgen05::fence_before_sync();
        stage.commit();
    }
}
