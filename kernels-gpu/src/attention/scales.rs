//! The factors on 8-bit tensors. Q's and K's join the scale of the scores, and V's comes after the sums.

use fmha_abi::{Params, Scale, Storage};

use super::element::Element;
use super::fragment::Fragment;
use super::rows::Rows;
use crate::ptx::{global, warp};
use crate::variant::Variant;

/// The factor for a token of a head if it `exists`, and else one.
#[inline(always)]
pub fn of_token(scale: &Scale, exists: bool, [sequence, token, head]: [u32; 3]) -> f32 {
    let index = sequence * scale.outer + head * scale.head + token.unbounded_shr(scale.block_log2);
    // SAFETY: the host checked that there is a factor for each.
    let bits = unsafe { global::load_if::<32>(exists, scale.address + u64::from(index) * 4) };
    if exists { f32::from_bits(bits) } else { 1.0 }
}

/// The factor for a whole tensor or a KV head, or one if there is none.
#[inline(always)]
pub fn of_head(scale: &Scale, rows: Rows) -> f32 {
    of_token(scale, scale.address != 0, [0, 0, rows.kv_head])
}

/// The whole factor on q.k, where scales are for a tensor or a KV head.
#[inline(always)]
pub fn of_scores<V: Variant>(p: &Params, rows: Rows) -> f32 {
    if V::TILING.storage == Storage::Words || V::SPEC.sage {
        return p.scale;
    }

    let scale = p.scale * of_head(&p.q_scale, rows) * of_head(&p.k_scale, rows);
    // The shuffle tells ptxas that all lanes agree.
    warp::f32_from_lane(scale, 0)
}

/// From a kernel's weights to those that every kernel with its output type leaves in partial results.
#[inline(always)]
pub fn of_weights<V: Variant>() -> f32 {
    (1 << V::Element::WEIGHT_EXPONENT) as f32 / (1 << V::WEIGHT_EXPONENT) as f32
}

/// Applies that, and V's factor for a tensor or a KV head, to a piece's sums.
#[inline(always)]
pub fn settle<V: Variant, const STEPS: usize>(p: &Params, rows: Rows, sums: &mut Fragment<STEPS>) {
    let is_scaled = V::TILING.storage != Storage::Words && p.v_scale.address != 0;
    if is_scaled || V::WEIGHT_EXPONENT != V::Element::WEIGHT_EXPONENT {
        let factor = of_weights::<V>() * if is_scaled { of_head(&p.v_scale, rows) } else { 1.0 };
        *sums = sums.map(|_, sum| sum * factor);
    }
}
