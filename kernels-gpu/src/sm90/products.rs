//! Attention's two products on wgmma. Each is started, runs by itself, and is then finished.
//!
//! `q`, `k` and `v` are the addresses of slots that the caller holds.

use fmha_abi::{Family, SLAB_COLUMNS};

use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, Packed, STEP_COLUMNS};
use crate::pipeline::ring::Stage;
use crate::ptx::math;
use crate::sm90::wgmma::{self, Accumulator, Operands};
use crate::variant::Variant;

/// Starts `products = q * k^T`.
///
/// # Safety
/// [`finish`] comes before any other use of `products` and `k`.
#[inline(always)]
pub unsafe fn start_query_key<V: Variant, const KEY_STEPS: usize>(
    products: &mut Fragment<KEY_STEPS>,
    q: u32,
    k: u32,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    // SAFETY: the caller's promise.
    unsafe { start_slab::<V, _>(products, q, k, 0) };
}

/// Starts one slab's part of `products = q * k^T`. The last slab goes first, and the others add to it.
///
/// # Safety
/// As for [`start_query_key`].
#[inline(always)]
pub unsafe fn start_slab<V: Variant, const KEY_STEPS: usize>(
    products: &mut Fragment<KEY_STEPS>,
    q: u32,
    k: u32,
    slab: u32,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let (q, k) = (V::queries(math::opaque(q)), V::keys(k, slab));
    let of = match V::TILING.family {
        Family::EightBit if V::SPEC.sage => Operands::Int8,
        Family::EightBit => Operands::E4m3,
        _ => Operands::Half(V::Element::KIND),
    };
    let goes_first = slab + 1 == V::TILING.slabs();
    if goes_first {
        wgmma::pin(products.0.as_flattened_mut());
    }
    wgmma::fence();
    for step in 0..k.columns / STEP_COLUMNS {
        let column = step * STEP_COLUMNS;
        let (q, k) = (q.descriptor(0, slab * SLAB_COLUMNS + column), k.descriptor(0, column));
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            if goes_first && step == 0 {
                products.0.multiply_shared::<0>(of, q, k);
            } else {
                products.0.multiply_shared::<1>(of, q, k);
            }
        }
    }
    wgmma::commit();
}

/// Starts `sums += weights * v`.
///
/// # Safety
/// [`finish`] comes before any other use of `sums`, `weights` and `v`.
#[inline(always)]
pub unsafe fn start_values<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    sums: &mut Fragment<VALUE_STEPS>,
    weights: &mut Packed<KEY_STEPS>,
    v: u32,
) where
    [[f32; 8]; VALUE_STEPS]: Accumulator,
{
    let v = V::values(v);
    wgmma::pin(sums.0.as_flattened_mut());
    wgmma::pin_packed(weights.0.as_flattened_mut());
    wgmma::fence();
    for step in 0..KEY_STEPS {
        let (weights, key) = (weights.0[step], step as u32 * STEP_COLUMNS);
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            if V::V_TRANSPOSED {
                sums.0.multiply_registers::<0>(V::Element::KIND, weights, v.descriptor(0, key));
            } else {
                sums.0.multiply_registers::<1>(V::Element::KIND, weights, v.descriptor(key, 0));
            }
        }
    }
    wgmma::commit();
}

/// [`start_values`] for a tile that was `kept`. Otherwise it starts a product of nothing.
///
/// # Safety
/// The same.
#[inline(always)]
pub unsafe fn start_values_if<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    kept: bool,
    sums: &mut Fragment<VALUE_STEPS>,
    weights: &mut Packed<KEY_STEPS>,
    v: u32,
) where
    [[f32; 8]; VALUE_STEPS]: Accumulator,
{
    if kept {
        // SAFETY: the caller's promise.
        unsafe { start_values::<V, _, _>(sums, weights, v) };
    } else {
        wgmma::fence();
        wgmma::commit();
    }
}

/// Waits for the product in `result`, after which `LATER` others were started, and frees its stage.
#[inline(always)]
pub fn finish<const LATER: u64, const STEPS: usize>(result: &mut Fragment<STEPS>, operand: Stage) {
    await_product::<LATER, _>(result);
    drop(operand);
}

/// [`finish`], for a stage that is needed again.
#[inline(always)]
pub fn await_product<const LATER: u64, const STEPS: usize>(result: &mut Fragment<STEPS>) {
    wgmma::wait::<LATER>();
    wgmma::pin(result.0.as_flattened_mut());
}
