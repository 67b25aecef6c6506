//! Prefill on `mma.sync`, as in FlashAttention-2. This is the kernel to read first.
//!
//! Each warp holds 16 or 32 rows of O in registers, and walks through the KV tiles with the rest of its CTA.

mod mma;

use core::array;
use core::hint::cold_path;

use fmha_abi::WARP_ROWS;

use self::mma::Mma;
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::softmax::Softmax;
use crate::combine::queue::deliver;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::producer::cooperative::{self, Tiles};
use crate::scheduler::WorkTile;
use crate::tile::Fragment;

/// The kernel. `Q`, `S` and `O` are the steps that a warp holds of each.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    _: TensorMaps,
) {
    // SAFETY: the caller's promise, and `attend` takes every tile.
    unsafe {
        cooperative::run(params, |tiles, is_valid| match K::CONFIG.warp_rows {
            WARP_ROWS => attend::<K, 1, Q, S, O>(params, tiles, is_valid),
            _ => attend::<K, 2, Q, S, O>(params, tiles, is_valid),
        })
    }
}

/// Computes this warp's `M` fragments of 16 rows, for one work tile.
fn attend<K: Kernel, const M: usize, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    mut tiles: Tiles<K>,
    is_valid: bool,
) {
    let (mma, read_work) = (Mma::<K, M, Q>::new(tiles.q()), tiles.work_reader());
    let work = read_work();
    let score_mod = work.score_mod::<K>(params);
    let mut softmax: [_; M] = array::from_fn(|_| Softmax::<K>::START.or_nan(is_valid));
    let mut o = [Fragment::<O>::ZERO; M];

    for n in 0..work.kv_tiles() {
        let first_key = work.first_key::<K>(params, n);
        let (q, k) = tiles.wait_for_k();
        let mut s = mma.qk::<S>(q, k);
        let v = tiles.wait_for_v();
        if !score_mod.leaves_alone(first_key) {
            cold_path();
            to_scores::<K, _, _>(params, &read_work(), first_key, &mut s);
        }
        let scales = score_mod.pending_scales();
        let p = Softmax::lazy_steps(&mut softmax, params, n == 0, &s, scales, &mut o);
        mma.pv(&mut o, &p, v);
    }

    let work = tiles.finish();
    for (m, softmax) in softmax.into_iter().enumerate() {
        let corner = [m as u32 * WARP_ROWS, ThreadLayout::<K>::first_column()];
        deliver::<K, _>(params, work.rows(), work.partial(), corner, &mut o[m], softmax.finish());
    }
}

/// Applies the score modifiers and the mask to the KV tile at `first_key`.
fn to_scores<K: Kernel, const M: usize, const S: usize>(
    params: &Params,
    work: &WorkTile,
    first_key: u32,
    s: &mut [Fragment<S>; M],
) {
    for m in 0..M {
        let mut inputs = work.bias_and_mask::<K>(params, first_key).of_fragment(m);
        work.score_mod::<K>(params).of_fragment(m).apply(&mut s[m], first_key, &mut inputs);
    }
}
