//! Decode for up to 64 rows. The softmax of one tile runs while the tensor cores do PV for the one before.

use core::mem;

use super::mma::Mma;
use crate::arch::shared;
use crate::arch::wgmma::{self, Accumulator};
use crate::attention::softmax::{RowStats, Softmax, UNSCALED};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::load::fence_if_gathered;
use crate::pipeline::AtOnce;
use crate::producer::decode::{self, Pipes};
use crate::scheduler::WorkTile;
use crate::tile::Fragment;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; S]: Accumulator,
    [[f32; 8]; O]: Accumulator,
{
    // SAFETY: the caller's promise, and an MMA holds its stage until it has ended.
    unsafe { decode::run(params, maps, attend::<K, S, O>) }
}

fn attend<K: Kernel, const S: usize, const O: usize>(
    params: &Params,
    _: TensorMaps,
    work: &WorkTile,
    pipes: &mut Pipes<K, AtOnce>,
) -> (Fragment<O>, [RowStats; 2])
where
    [[f32; 8]; S]: Accumulator,
    [[f32; 8]; O]: Accumulator,
{
    let (score_mod, mut softmax) = (work.score_mod::<K>(params), Softmax::<K>::START);
    let (mut mma, mut s, mut o) = (Mma::default(), Fragment::<S>::ZERO, Fragment::ZERO);
    let q = pipes.q.wait();
    if work.kv_tiles() == 0 {
        return (o, softmax.finish());
    }
    // Q came by ordinary writes.
    shared::fence_async_proxy();
    let mut wait_tile = |n| {
        let (is_whole, stage) = (
            score_mod.is_unmasked(work.first_key::<K>(params, n), K::CONFIG.keys),
            pipes.kv.wait(),
        );
        fence_if_gathered::<K>(params, is_whole);
        stage
    };
    let to_scores = |s: &mut Fragment<S>, n| {
        let first_key = work.first_key::<K>(params, n);
        score_mod.apply(s, first_key, &mut work.bias_and_mask::<K>(params, first_key));
    };

    let qk = mma.qk(&mut s, &q, wait_tile(0));
    mma.wait(qk);
    to_scores(&mut s, 0);
    let mut p = softmax.step(&s, UNSCALED).0.pack::<K::Element>();
    let mut v = wait_tile(0);

    for n in 1..work.kv_tiles() {
        let qk = mma.qk(&mut s, &q, wait_tile(n));
        let pv = mma.pv::<K, _, _, _>(&mut o, &mut p, &*v);
        mma.wait(qk);
        to_scores(&mut s, n);
        let rescale;
        (s, rescale) = softmax.step(&s, UNSCALED);
        wgmma::pin(s.0.as_flattened_mut());
        // Waiting here also keeps ptxas from lifting the wait below above the exponentials.
        let next_v = wait_tile(n);
        mma.wait(pv);
        drop(mem::replace(&mut v, next_v));
        rescale.apply(&mut o);
        p = s.pack::<K::Element>();
    }

    drop(q);
    let pv = mma.pv::<K, _, _, _>(&mut o, &mut p, v);
    mma.wait(pv);
    (o, softmax.finish())
}
