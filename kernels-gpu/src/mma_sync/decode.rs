//! Decode. Each of four consumer warps takes a quarter of every tile's keys, of the rows, or of O's columns,
//! as the kernel's `WarpLayout` says.
//!
//! Hopper uses it for up to 16 rows. wgmma would pad those to 64, and one warp would do the whole softmax.

use fmha_abi::CacheFormat;

use super::e4m3::E4m3Mma;
use super::half::HalfMma;
use super::{AfterLoads, WarpMma};
use crate::arch::warp;
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{RowStats, Softmax};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::producer::decode::{self, Pipes};
use crate::scheduler::WorkTile;
use crate::tile::{Fragment, STEP};

/// The kernel. `Q`, `S` and `O` are the steps that a warp holds of each.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    // SAFETY: the caller's promise, and both read by `ldmatrix`.
    unsafe {
        match K::CONFIG.format {
            Some(CacheFormat::E4m3) => decode::run(params, maps, attend::<K, E4m3Mma<Q>, S, O>),
            _ => decode::run(params, maps, attend::<K, HalfMma<K>, S, O>),
        }
    }
}

fn attend<K: Kernel, M: WarpMma<K>, const S: usize, const O: usize>(
    params: &Params,
    work: &WorkTile,
    pipes: &mut Pipes<K, AfterLoads>,
) -> (Fragment<O>, [RowStats; 2]) {
    let own_keys = ThreadLayout::<K>::key_split() * S as u32 * STEP;
    let (score_mod, lane) = (work.score_mod::<K>(params), warp::lane());
    // Beside a list and the widest O there are no registers to keep addresses in, so they are made anew.
    let lane = || if K::CONFIG.sparse && O > 8 { warp::lane() } else { lane };
    let mut skipper = Skipper::new(work.thread_rows::<K>(params));
    let (mut softmax, mut o) = (Softmax::<K>::START, Fragment::ZERO);
    let mma = M::new(pipes.q.wait());
    for n in 0..work.kv_tiles() {
        let first_key = work.first_key::<K>(params, n) + own_keys;
        let mut inputs = work.bias_and_mask::<K>(params, first_key);
        let k = pipes.kv.wait();
        let mut s = mma.qk::<S>(k.as_ref(), lane(), own_keys);
        let v_in_k = (K::CONFIG.reads_v_in_k && params.values_in_keys != 0).then_some(k);
        let wait_for_v = || v_in_k.unwrap_or_else(|| pipes.kv.wait());
        score_mod.apply(&mut s, first_key, &mut inputs);
        if !skipper.keeps(params, &s, 1.0) {
            drop(wait_for_v());
            continue;
        }
        let (p, rescale) = softmax.step(&s, 1.0);
        rescale.apply(&mut o);
        M::pv(&mut o, &p, wait_for_v().as_ref(), lane(), own_keys);
    }
    drop(mma);
    skipper.report(params, work.rows(), work.kv_tiles());
    (M::in_order(o), softmax.finish())
}
