//! The factors on 8-bit tensors that hold for all of a sequence's tokens, and so are applied to S and O.

use fmha_abi::{CacheFormat, Scale, Scores};

use crate::arch::{global, math, warp};
use crate::attention::pack_gqa::RowBlock;
use crate::attention::softmax::to_common_exponent;
use crate::kernel::{Kernel, Params};
use crate::tile::Fragment;

/// The factor of a sequence and KV head, which is 1 if none is given.
///
/// # Safety
/// `scale` is one of the kernel's parameters, and both exist.
pub unsafe fn load(scale: &Scale, sequence: u32, kv_head: u32) -> f32 {
    let index = sequence * scale.outer + kv_head * scale.head;
    let (exists, address) = (scale.address != 0, scale.address + u64::from(index) * 4);
    // SAFETY: the caller's promise.
    let bits = unsafe { global::load_if::<32>(exists, address) };
    if exists { f32::from_bits(bits) } else { 1.0 }
}

/// Q, K or V.
#[derive(Clone, Copy, PartialEq)]
pub enum Operand {
    Q,
    K,
    V,
}

impl Operand {
    /// Where its factors lie.
    pub fn scales(self, params: &Params) -> &Scale {
        match self {
            Self::Q => &params.q_scale,
            Self::K => &params.k_scale,
            Self::V => &params.v_scale,
        }
    }

    /// Its factor for these `rows`. Sage has one for each block of tokens instead.
    pub fn scale<K: Kernel>(self, params: &Params, rows: RowBlock) -> f32 {
        let code = K::CONFIG.format.map_or(params.cache_format, |format| format as u32);
        if code == CacheFormat::Half as u32 {
            return 1.0;
        }
        // SAFETY: the factors are among the parameters, and the rows exist.
        unsafe { load(self.scales(params), rows.sequence(), rows.kv_head()) }
    }
}

/// Whether the kernel's cache can have such factors.
pub fn has_scales<K: Kernel>() -> bool {
    matches!(K::CONFIG.format, None | Some(CacheFormat::E4m3)) && !K::CONFIG.sage
}

/// The whole factor on `q.k`.
pub fn score_scale<K: Kernel>(params: &Params, rows: RowBlock) -> f32 {
    if !has_scales::<K>() {
        return params.scale;
    }
    let (q, k) = (Operand::Q.scale::<K>(params, rows), Operand::K.scale::<K>(params, rows));
    let scale = params.scale * q * k;
    // Plain scores are masked before they are scaled, and -inf times a product that underflows is NaN.
    let is_plain = K::CONFIG.scores == Scores::Plain;
    // The shuffle tells ptxas that all lanes agree.
    warp::f32_from_lane(if is_plain { math::max(scale, f32::MIN_POSITIVE) } else { scale }, 0)
}

/// An e4m3 cache is multiplied in f16, which a row of bf16 queries may not fit. This gives the power of two that
/// takes the row's `largest` magnitude to just under 2^15, and its inverse.
pub fn into_f16_range(largest: f32) -> [f32; 2] {
    const TOP_EXPONENT: u32 = 14;
    let exponent = (largest.to_bits() >> 23).max(TOP_EXPONENT + 1);
    [2 * 127 + TOP_EXPONENT - exponent, exponent - TOP_EXPONENT]
        .map(|biased| f32::from_bits(biased << 23))
}

/// Applies V's factor to a finished O, and brings it to the exponent of its row stats.
pub fn descale<K: Kernel, const N: usize>(params: &Params, rows: RowBlock, o: &mut Fragment<N>) {
    let is_scaled = has_scales::<K>() && params.v_scale.address != 0;
    if is_scaled || to_common_exponent::<K>() != 1.0 {
        let scale = if is_scaled { Operand::V.scale::<K>(params, rows) } else { 1.0 };
        let factor = to_common_exponent::<K>() * scale;
        *o = o.map(|_, value| value * factor);
    }
}
