//! Cache formats: how a row is stored, where its scale lies, and how it becomes 16-bit values.
//!
//! A new format is one implementation of [`CacheFormat`], and one arm of [`with_format`].

use fmha_abi::{PANEL_BYTES, Scale};

use super::gather;
use crate::arch::element::Element;
use crate::arch::{e4m3, global, math, shared, warp};
use crate::attention::pack_gqa::RowBlock;
use crate::attention::softmax::to_common_exponent;
use crate::kernel::{Kernel, Params};
use crate::tile::{Fragment, Shape, SharedTile, VECTOR_BYTES};

/// How rows lie in global memory.
pub trait CacheFormat {
    /// Bits for each column.
    const BITS: u32;

    /// Starts filling a 16-bit `tile`. `source(row)` is where a row lies, or zero for a row of zeros.
    ///
    /// # Safety
    /// Each source holds `row_bytes`.
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row_bytes: u32,
        source: impl Fn(u32) -> u64,
    );

    /// If `chosen`, stores the eight 16-bit `values` that start at byte `offset` of a new row.
    ///
    /// # Safety
    /// `row` is then a row of the cache that has those columns.
    unsafe fn store<E: Element>(chosen: bool, row: u64, offset: u64, values: [u32; 4], scale: f32);

    /// What a stored value of this sequence and KV head is multiplied by.
    ///
    /// # Safety
    /// `scale` is one of the kernel's parameters, and both exist.
    unsafe fn scale(scale: &Scale, sequence: u32, kv_head: u32) -> f32;
}

/// Evaluates `$body` with the type `$format` set to the format whose code is `$code`.
macro_rules! with_format {
    ($code:expr, $format:ident => $body:expr) => {
        if $code == fmha_abi::CacheFormat::Half as u32 {
            type $format = $crate::kv::format::Half;
            $body
        } else {
            type $format = $crate::kv::format::E4m3;
            $body
        }
    };
}
pub(crate) use with_format;

/// The kernel's own 16-bit type.
pub struct Half;

impl CacheFormat for Half {
    const BITS: u32 = 16;

    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row_bytes: u32,
        source: impl Fn(u32) -> u64,
    ) {
        let row_lanes = K::CONFIG.gather.row_lanes.min(S::ROW_BYTES / VECTOR_BYTES);
        // SAFETY: the caller's promise.
        unsafe { gather::copy_rows::<K, S>(tile, row_bytes, row_lanes, 1, source) };
    }

    unsafe fn store<E: Element>(chosen: bool, row: u64, offset: u64, values: [u32; 4], _: f32) {
        // SAFETY: the caller's promise.
        unsafe { global::store_u32x4_if(chosen, row + offset, values) };
    }

    unsafe fn scale(_: &Scale, _: u32, _: u32) -> f32 {
        1.0
    }
}

/// e4m3, with a scale for the tensor, for each KV head, or for each of a sequence's.
pub struct E4m3;

impl CacheFormat for E4m3 {
    const BITS: u32 = 8;

    /// Each lane copies a vector to every second place, and then dequantises it into that place and the next.
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row_bytes: u32,
        source: impl Fn(u32) -> u64,
    ) {
        // So many lanes to a row fill one panel at a time, with no bank conflicts.
        const ROW_LANES: u32 = 4;
        // Panels follow one another, so every eight rows of any are one period of the swizzle.
        const PERIOD_BYTES: u32 = 8 * PANEL_BYTES;
        // SAFETY: the caller's promise.
        unsafe { gather::copy_rows::<K, S>(tile, row_bytes, ROW_LANES, 2, source) };
        shared::wait_copies();
        let lane = warp::lane();
        let own = tile.swizzled(lane / ROW_LANES, lane % ROW_LANES * 2 * VECTOR_BYTES);
        // Each warp finds the periods that it has copied at this distance, two at a time.
        let (turn, warps) = (gather::own_turn::<K>(), K::CONFIG.gathering_warps().min(S::ROWS / 8));
        let (spacing, are_paired) =
            (warps * PERIOD_BYTES, (S::BYTES / PERIOD_BYTES / warps).is_multiple_of(2));
        let mut offset = if turn < warps { turn * PERIOD_BYTES } else { S::BYTES };
        while offset < math::opaque(S::BYTES) {
            math::keep_rolled();
            let places = [own + offset, own + offset + if are_paired { spacing } else { 0 }];
            // SAFETY: the places lie in the tile, and this lane has copied to them.
            let vectors = places.map(|place| unsafe { shared::load_u32x4(place) });
            for (&place, vector) in places.iter().zip(&vectors) {
                for half in 0..2 {
                    let [a, b] = K::Element::from_e4m3(vector[2 * half]);
                    let [c, d] = K::Element::from_e4m3(vector[2 * half + 1]);
                    // SAFETY: no other lane uses the neighbouring place.
                    unsafe {
                        shared::store_u32x4(place ^ (half as u32 * VECTOR_BYTES), [a, b, c, d])
                    };
                }
            }
            offset += if are_paired { 2 * spacing } else { spacing };
        }
    }

    unsafe fn store<E: Element>(chosen: bool, row: u64, offset: u64, values: [u32; 4], scale: f32) {
        if chosen {
            // It divides, as a product with the reciprocal would round some ties the other way.
            let word =
                |[a, b]: [f32; 2], [c, d]: [f32; 2]| e4m3::pack([a, b, c, d].map(|x| x / scale));
            let [a, b, c, d] = values.map(E::unpack);
            // SAFETY: the caller's promise.
            unsafe { global::store_u32x2_if(true, row + offset / 2, [word(a, b), word(c, d)]) };
        }
    }

    unsafe fn scale(scale: &Scale, sequence: u32, kv_head: u32) -> f32 {
        let index = sequence * scale.outer + kv_head * scale.head;
        let (exists, address) = (scale.address != 0, scale.address + u64::from(index) * 4);
        // SAFETY: the caller's promise.
        let bits = unsafe { global::load_if::<32>(exists, address) };
        if exists { f32::from_bits(bits) } else { 1.0 }
    }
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
        // SAFETY: the factors are among the parameters, and the rows exist.
        with_format!(code, F => unsafe { F::scale(self.scales(params), rows.sequence(), rows.kv_head()) })
    }
}

/// Whether the kernel's cache can have such factors.
pub fn has_scales<K: Kernel>() -> bool {
    K::CONFIG.format != Some(fmha_abi::CacheFormat::Half) && !K::CONFIG.sage
}

/// The whole factor on `q.k`.
pub fn score_scale<K: Kernel>(params: &Params, rows: RowBlock) -> f32 {
    if !has_scales::<K>() {
        return params.scale;
    }
    let (q, k) = (Operand::Q.scale::<K>(params, rows), Operand::K.scale::<K>(params, rows));
    // The shuffle tells ptxas that all lanes agree.
    warp::f32_from_lane(params.scale * q * k, 0)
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
