//! Decode with Skip-Softmax, which [spares V](crate::kv::order). A warp scores a lap of tiles and votes on each,
//! and then goes through their values.

use core::hint::select_unpredictable;

use fmha_abi::MAX_HELD_TILES;

use super::half::HalfMma;
use super::{AfterLoads, OwnKeys, WarpMma};
use crate::arch::{math, warp};
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{RowStats, Softmax};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::order::{self, lap_tiles};
use crate::producer::decode::Pipes;
use crate::scheduler::WorkTile;
use crate::tile::{Fragment, STEP};

/// The scores of a lap. Registers have no index, so each access goes over them all.
struct Lap<const S: usize>([Fragment<S>; MAX_HELD_TILES as usize]);

impl<const S: usize> Lap<S> {
    fn set(&mut self, nth: u32, s: &Fragment<S>) {
        for (place, held) in (0..).zip(&mut self.0) {
            replace_if(place == nth, held, s);
        }
    }

    fn get<K: Kernel>(&self, nth: u32) -> Fragment<S> {
        let mut s = Fragment(self.0[0].0);
        for place in 1..lap_tiles::<K>() {
            replace_if(place == nth, &mut s, &self.0[place as usize]);
        }
        s
    }
}

fn replace_if<const S: usize>(chosen: bool, old: &mut Fragment<S>, new: &Fragment<S>) {
    for (old, &new) in old.0.as_flattened_mut().iter_mut().zip(new.0.as_flattened()) {
        *old = select_unpredictable(chosen, new, *old);
    }
}

/// This warp's O and row stats for a work tile.
pub fn attend<K: Kernel, const S: usize, const O: usize>(
    params: &Params,
    _: TensorMaps,
    work: &WorkTile,
    pipes: &mut Pipes<K, AfterLoads>,
) -> (Fragment<O>, [RowStats; 2]) {
    let (part, lane) = (ThreadLayout::<K>::key_split(), warp::lane());
    let (keys, score_mod) =
        (OwnKeys::unscaled(part * S as u32 * STEP), work.score_mod::<K>(params));
    let (scales, mut skipper) = (score_mod.scales(), Skipper::new(work.thread_rows::<K>(params)));
    let (mut softmax, mut o) = (Softmax::<K>::START, Fragment::ZERO);
    let (mma, mut lap, mut first) = (HalfMma::new(pipes.q.wait()), Lap([Fragment::ZERO; _]), 0);
    while first < work.kv_tiles() {
        let (tiles, mut kept) = (math::opaque(lap_tiles::<K>().min(work.kv_tiles() - first)), 0);
        for nth in 0..tiles {
            math::keep_rolled();
            let k = pipes.kv.wait();
            let mut s = mma.qk::<S>(k.as_ref(), lane, keys);
            score_mod.mask(&mut s, work.first_key::<K>(params, first + nth) + keys.first, None);
            let keeps = skipper.keeps(params, &s, scales);
            // SAFETY: the MMAs have had these keys, and the stage's release fences.
            unsafe { order::leave_vote(&k, part, keeps) };
            drop(k);
            lap.set(nth, &s);
            kept |= u32::from(keeps) << nth;
        }
        for nth in 0..tiles {
            math::keep_rolled();
            let v = pipes.kv.wait();
            if kept >> nth & 1 != 0 {
                let (p, rescale) = softmax.step(&lap.get::<K>(nth), scales);
                rescale.apply(&mut o);
                HalfMma::<K>::pv(&mut o, &p, v.as_ref(), lane, keys);
            }
        }
        first += tiles;
    }
    drop(mma);
    skipper.report(params, work.rows(), work.kv_tiles());
    (o, softmax.finish())
}
