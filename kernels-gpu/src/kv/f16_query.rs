//! Turns bf16 queries into f16, where they lie.

use fmha_abi::PANEL_BYTES;

use super::scale::into_f16_range;
use super::tiles::{QTile, Queries};
use crate::arch::element::{Bf16, Element, F16};
use crate::arch::math::max_pairs;
use crate::arch::{math, shared};
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::softmax::{Scales, UNSCALED};
use crate::kernel::Kernel;
use crate::tile::{self, Shape, VECTOR_BYTES, quad_reduce};

/// Gets this warp's rows of a tile ready for the MMAs. If they take f16 and it has not that type, each row is scaled into that range,
/// and the result undoes that in its rows' scales.
///
/// # Safety
/// Each consumer warp that has rows of the tile calls this once, and no MMA reads it until all have.
pub unsafe fn to_operand<K: Kernel>(q: &QTile<K>) -> impl FnOnce(Scales) -> Scales + use<K> {
    let factors = match K::CONFIG.element == K::CONFIG.operand() {
        true => UNSCALED,
        // SAFETY: the caller's promise.
        false => unsafe { [convert_row(q, 0), convert_row(q, 1)] },
    };
    shared::fence_async_proxy();
    // A hidden key's product is -inf, which a scale of zero would turn into NaN.
    move |scales| [0, 1].map(|r| math::max(scales[r] * factors[r], f32::MIN_POSITIVE))
}

/// Converts this thread's quarter of its row `r`. Gives the factor that brings the row back.
///
/// # Safety
/// No other quad is using the row.
unsafe fn convert_row<K: Kernel>(q: &QTile<K>, r: usize) -> f32 {
    let row = ThreadLayout::<K>::row(r) % K::CONFIG.q_tile_rows;
    let own = q.swizzled(row, tile::quad_lane() * 2 * VECTOR_BYTES);
    let vectors = 0..2 * Queries::<K>::PANELS;
    let place = |nth: u32| (own ^ (nth % 2 * VECTOR_BYTES)) + q.offset(0, nth / 2 * PANEL_BYTES);
    // SAFETY: the places lie in the tile, and are this thread's.
    let load = |nth| unsafe { shared::load_u32x4(place(nth)) };
    let mut largest = 0;
    for nth in vectors.clone() {
        // Magnitudes are ordered as their bits are.
        let [a, b, c, d] = load(nth).map(|pair| pair & 0x7fff_7fff);
        largest = max_pairs(max_pairs(max_pairs(largest, a), b), max_pairs(c, d));
    }
    let [low, high] = Bf16::unpack(largest);
    let [factor, inverse] = into_f16_range(quad_reduce(math::max(low, high), math::max));
    for nth in vectors {
        let pairs = load(nth).map(Bf16::unpack).map(|[a, b]| F16::pack(a * factor, b * factor));
        // SAFETY: likewise.
        unsafe { shared::store_u32x4(place(nth), pairs) };
    }
    inverse
}
