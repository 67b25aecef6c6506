//! Decode. Each of four consumer warps takes a quarter of every tile's keys, of the rows, or of O's columns,
//! as the kernel's `WarpLayout` says.
//!
//! Hopper uses it for up to 16 rows. wgmma would pad those to 64, and one warp would do the whole softmax.

use super::e4m3::E4m3Mma;
use super::half::HalfMma;
use super::value_scales::ValueScales;
use super::{AfterLoads, OwnKeys, WarpMma, skipping};
use crate::arch::warp;
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{RowStats, Softmax, UNSCALED};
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
        match K::CONFIG.loads_8_bits() {
            true => decode::run(params, maps, attend::<K, E4m3Mma<Q>, S, O>),
            _ if K::CONFIG.spares_v() => decode::run(params, maps, skipping::attend::<K, S, O>),
            false => decode::run(params, maps, attend::<K, HalfMma<K>, S, O>),
        }
    }
}

fn attend<K: Kernel, M: WarpMma<K>, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
    work: &WorkTile,
    pipes: &mut Pipes<K, AfterLoads>,
) -> (Fragment<O>, [RowStats; 2]) {
    let own_keys = ThreadLayout::<K>::key_split() * S as u32 * STEP;
    let (score_mod, lane) = (work.score_mod::<K>(params), warp::lane());
    // Beside a list and the widest O there are no registers to keep addresses in, so they are made anew.
    let lane = || if K::CONFIG.sparse && O > 8 { warp::lane() } else { lane };
    let mut skipper = Skipper::new(work.thread_rows::<K>(params));
    let (mut softmax, mut o) = (Softmax::<K>::START, Fragment::ZERO);
    let mut value_scales = ValueScales::START;
    // Scales come straight from global memory, so they are asked for a tile ahead.
    let keys_in = |n| keys_of_k_and_v::<K>(params, maps, work, n, own_keys);
    let mut next_keys = keys_in(0);
    let mma = M::new(pipes.q.wait());
    for n in 0..work.kv_tiles() {
        let [of_k, of_v] = next_keys.map(OwnKeys::arrived::<K>);
        next_keys = keys_in(n + 1);
        let first_key = work.first_key::<K>(params, n) + own_keys;
        let mut inputs = work.bias_and_mask::<K>(params, first_key);
        let k = pipes.kv.wait();
        let mut s = mma.qk::<S>(k.as_ref(), lane(), of_k);
        let v_in_k = (K::CONFIG.reads_v_in_k && params.values_in_keys != 0).then_some(k);
        let wait_for_v = || v_in_k.unwrap_or_else(|| pipes.kv.wait());
        score_mod.apply(&mut s, first_key, &mut inputs);
        if !skipper.keeps(params, &s, UNSCALED) {
            drop(wait_for_v());
            continue;
        }
        let step = softmax.step(&s, UNSCALED);
        let (p, rescale) =
            if K::CONFIG.scales_tokens() { value_scales.weigh(step, of_v) } else { step };
        rescale.apply(&mut o);
        M::pv(&mut o, &p, wait_for_v().as_ref(), lane(), of_v);
    }
    drop(mma);
    skipper.report(params, work.rows(), work.kv_tiles());
    let o = if K::CONFIG.scales_tokens() { value_scales.finish(o) } else { o };
    (M::in_order(o), softmax.finish())
}

/// This warp's keys in KV tile `n`, which may be past the last.
fn keys_of_k_and_v<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    work: &WorkTile,
    n: u32,
    first: u32,
) -> [OwnKeys; 2] {
    if !K::CONFIG.scales_tokens() || n >= work.kv_tiles() {
        return [OwnKeys::unscaled(first); 2];
    }
    let row = first + warp::lane() % (K::CONFIG.keys / K::CONFIG.key_splits());
    work.load::<K>(params, maps, n)
        .token_scales([params.k_side, params.v_side], row)
        .map(|scale| OwnKeys { first, scale })
}
