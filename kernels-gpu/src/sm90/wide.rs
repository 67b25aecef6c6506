//! The consumer for up to 64 rows. Each warp takes 16 of them, on wgmma, and the softmax of one tile
//! runs while the tensor cores add the values of the one before.

use core::mem;

use fmha_abi::DecodeParams;

use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, Packed, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::softmax::{Mass, Softmax, rescale};
use crate::pipeline::producer::await_tile_for_tensor_cores;
use crate::pipeline::ring::{Ring, Stage};
use crate::pipeline::tile::Tile;
use crate::ptx::wgmma::{self, Accumulator, Descriptor};
use crate::ptx::{math, shared};
use crate::schedule::Piece;
use crate::variant::Variant;

/// This warp's sums and masses over a piece.
#[inline(always)]
pub fn attend<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &DecodeParams,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<DIM_STEPS>, [Mass; 2])
where
    [[f32; 8]; DIM_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let scorer = Scorer::new(p, V::TILING, piece);
    let (mut softmax, mut sums, mut tile) =
        (Softmax::START, Fragment::ZERO, Fragment::<KEY_STEPS>::ZERO);
    let q = queries.await_stage();
    if piece.tile_count() == 0 {
        return (sums, softmax.total());
    }
    // Q came by ordinary writes.
    shared::fence_async_proxy();
    let mut await_tile = |index| {
        let whole = scorer.sees_all(piece.first_key(V::TILING, index), V::TILING.keys);
        await_tile_for_tensor_cores(p, cache, whole)
    };

    let k = await_tile(0);
    // SAFETY: here and below, a product is finished before its registers or its stage are touched.
    unsafe { start_query_key::<V, _>(&mut tile, &q, &k) };
    finish::<0, _>(&mut tile, k);
    scorer.apply(&mut tile, piece.first_key(V::TILING, 0));
    softmax.step::<V::Element, _>(&mut tile);
    let mut weights = tile.pack::<V::Element>();
    let mut v = await_tile(0);

    for index in 1..piece.tile_count() {
        let k = await_tile(index);
        // SAFETY: as above.
        unsafe {
            start_query_key::<V, _>(&mut tile, &q, &k);
            start_values::<V, _, _>(&mut sums, &mut weights, &v);
        }
        finish::<1, _>(&mut tile, k);
        scorer.apply(&mut tile, piece.first_key(V::TILING, index));
        let factors = softmax.step::<V::Element, _>(&mut tile);
        wgmma::pin(tile.0.as_flattened_mut());
        // Waiting here also keeps ptxas from lifting the wait below above the exponentials.
        let next_v = await_tile(index);
        finish::<0, _>(&mut sums, mem::replace(&mut v, next_v));
        rescale(&mut sums, factors);
        weights = tile.pack::<V::Element>();
    }

    drop(q);
    // SAFETY: as above.
    unsafe { start_values::<V, _, _>(&mut sums, &mut weights, &v) };
    finish::<0, _>(&mut sums, v);
    (sums, softmax.total())
}

#[inline(always)]
fn descriptor(tile: Tile, row: u32, column: u32) -> Descriptor {
    Descriptor::new(tile.address, tile.panel_bytes()).offset(tile.offset(row, column))
}

/// Starts `products = q * k^T`.
///
/// # Safety
/// [`finish`] comes before any other use of `products` and `k`.
#[inline(always)]
unsafe fn start_query_key<V: Variant, const KEY_STEPS: usize>(
    products: &mut Fragment<KEY_STEPS>,
    q: &Stage,
    k: &Stage,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let (q, k) = (V::queries(math::opaque(q.address)), V::keys(k.address));
    wgmma::pin(products.0.as_flattened_mut());
    wgmma::fence();
    for step in 0..V::TILING.dim / STEP_COLUMNS {
        let (q, k) = (descriptor(q, 0, step * STEP_COLUMNS), descriptor(k, 0, step * STEP_COLUMNS));
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            match step {
                0 => products.0.multiply_shared::<0>(V::Element::KIND, q, k),
                _ => products.0.multiply_shared::<1>(V::Element::KIND, q, k),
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
unsafe fn start_values<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    sums: &mut Fragment<DIM_STEPS>,
    weights: &mut Packed<KEY_STEPS>,
    v: &Stage,
) where
    [[f32; 8]; DIM_STEPS]: Accumulator,
{
    let v = V::values(v.address);
    wgmma::pin(sums.0.as_flattened_mut());
    wgmma::pin_packed(weights.0.as_flattened_mut());
    wgmma::fence();
    for step in 0..KEY_STEPS {
        let (weights, key) = (weights.0[step], step as u32 * STEP_COLUMNS);
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            if V::V_TRANSPOSED {
                sums.0.multiply_registers::<0>(V::Element::KIND, weights, descriptor(v, 0, key));
            } else {
                sums.0.multiply_registers::<1>(V::Element::KIND, weights, descriptor(v, key, 0));
            }
        }
    }
    wgmma::commit();
}

/// Waits for the product in `result`, after which `LATER` others were started, and frees its stage.
#[inline(always)]
fn finish<const LATER: u64, const STEPS: usize>(result: &mut Fragment<STEPS>, operand: Stage) {
    wgmma::wait::<LATER>();
    wgmma::pin(result.0.as_flattened_mut());
    drop(operand);
}
