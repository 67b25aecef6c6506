//! A warpgroup that computes 64 rows of each work tile.
//!
//! The softmax takes longer than these MMAs, so it waits for each, and the other warpgroups fill the gaps.
//! S and a tile's PV can then share their registers. The ping-pong is at the exponentials.

use core::array;

use super::sage::{self, ValueScale};
use super::transpose::TransposedTile;
use crate::arch::wgmma::{self, Accumulator};
use crate::arch::{e4m3, math, warp};
use crate::attention::epilogue::write_rows;
use crate::attention::softmax::{Rescale, Softmax, to_common_exponent};
use crate::kernel::{Kernel, Params};
use crate::kv::scale::Operand;
use crate::kv::tiles::{KTile, QTile};
use crate::pipeline::{Consumer, Full, PingPong};
use crate::scheduler::WorkReceiver;
use crate::tile::{Fragment, STEP};
use crate::wgmma::mma::Mma;

/// A consumer's ends of the pipelines.
pub struct Pipes<K> {
    pub work_tiles: WorkReceiver,
    pub q: Consumer<QTile<K>>,
    pub k: Consumer<KTile<K>>,
    pub v: Consumer<TransposedTile<K>>,
}

/// Runs consumer warpgroup number `group`.
pub fn run<K: Kernel, const S: usize, const O: usize>(
    params: &Params,
    mut pipes: Pipes<K>,
    group: u32,
) where
    [[f32; 8]; S]: Accumulator,
{
    let (ping_pong, mut mma) = (PingPong::new(group, K::CONFIG.consumer_groups), Mma::default());
    while let (work, true) = pipes.work_tiles.receive() {
        let (score_mod, rows) = (work.score_mod::<K>(params), work.thread_rows::<K>(params));
        let scales = if K::CONFIG.sage { sage::pending_scales(rows) } else { score_mod.scales() };
        let (mut softmax, mut true_max, mut v_scale) =
            (Softmax::<K>::START, [f32::MIN; 2], ValueScale::START);
        let (mut s, mut o) = (Fragment::<S>::ZERO, Fragment::<O>::ZERO);

        let mut loans = pipes.q.wait().lend(work.kv_tiles());
        while let Some((n, q)) = loans.next() {
            let (qk, first_key) =
                (mma.qk(&mut s, &q, pipes.k.wait()), work.first_key::<K>(params, n));
            let [key_scale, tile_v_scale] =
                if K::CONFIG.sage { sage::fetch(rows, first_key) } else { [1.0; 2] };
            mma.wait(qk);
            if K::CONFIG.sage {
                sage::to_scores(&score_mod, rows, &mut s, first_key, key_scale);
            }
            score_mod.mask(&mut s, first_key, None);
            let change = if K::CONFIG.sage { v_scale.change(tile_v_scale) } else { 1.0 };
            let factors =
                softmax.rebase_to_tile(&s, scales, &mut true_max).map(|factor| factor * change);
            drop(q);
            let (p, v) = if K::CONFIG.consumer_groups > 2 {
                // Three turns take longer than all else that a warpgroup does, so the logarithms come before.
                let mut p = [[0; 2]; S];
                s = softmax.logarithms(&s, scales);
                wgmma::pin(s.0.as_flattened_mut());
                ping_pong.turn_of_arithmetic(params, || {
                    softmax.exponentiate_in_place(&mut s);
                    p = to_e4m3(&s);
                });
                (p, pipes.v.wait())
            } else {
                // Waiting for V keeps ptxas from passing the turn before the exponentials.
                ping_pong.turn(|| (to_e4m3(&softmax.exponentiate(&s, scales)), pipes.v.wait()))
            };
            add_pv(&mut mma, &mut o, factors, &mut s, p, v);
        }
        drop(loans);

        softmax = softmax.or_nan(pipes.work_tiles.last_was_valid());
        let v_scale =
            if K::CONFIG.sage { v_scale.get() } else { Operand::V.scale::<K>(params, work.rows()) };
        let factors = softmax.rebase(true_max).map(|factor| factor * to_common_exponent::<K>());
        Rescale(Some(factors.map(|factor| factor * v_scale))).apply(&mut o);
        let mut stats = softmax.finish();
        if K::CONFIG.sage {
            sage::restore_mean(rows, &mut stats);
        }
        write_rows::<K, _>(params, work.rows(), [0, 0], &o, stats);
        // Without this, ptxas cannot tell that the warp is together again.
        warp::sync();
    }
}

/// For each step, a word for each row. Two steps make a left operand.
fn to_e4m3<const S: usize>(p: &Fragment<S>) -> [[u32; 2]; S] {
    // LLVM would put the rounding off until its use, past any branch.
    let word = |r, step| math::opaque(e4m3::pack(p.get(r, step)));
    array::from_fn(|step| [word(0, step), word(1, step)])
}

/// `O = O * factors + P V`, one part of the columns after another. Each goes in the registers of S, which
/// ptxas would not share by itself.
fn add_pv<K: Kernel, const O: usize, const S: usize>(
    mma: &mut Mma,
    o: &mut Fragment<O>,
    factors: [f32; 2],
    part: &mut Fragment<S>,
    mut p: [[u32; 2]; S],
    v: Full<TransposedTile<K>>,
) where
    [[f32; 8]; S]: Accumulator,
{
    let mut loans = v.lend((O / S) as u32);
    for first in (0..O).step_by(S) {
        let Some((_, v)) = loans.next() else { break };
        let pv = mma.pv_e4m3(part, &mut p, &v, first as u32 * STEP);
        mma.wait(pv);
        drop(v);
        for step in 0..S {
            for r in 0..2 {
                let (old, new) = (o.get(r, first + step), part.get(r, step));
                o.set(
                    r,
                    first + step,
                    array::from_fn(|index| math::fma(old[index], factors[r], new[index])),
                );
            }
        }
        // Or LLVM would put these off, and keep the part.
        wgmma::pin(o.0[first..first + S].as_flattened_mut());
    }
}
