//! The consumer for up to 64 rows. Each warp takes 16 of them, on wgmma, and the softmax of one tile
//! runs while the tensor cores add the values of the one before.

use core::mem;

use fmha_abi::Params;

use super::products::{finish, start_query_key, start_values};
use crate::attention::fragment::Fragment;
use crate::attention::score::Scorer;
use crate::attention::softmax::{Mass, Softmax, rescale};
use crate::pipeline::load::await_tile_for_tensor_cores;
use crate::pipeline::ring::Ring;
use crate::ptx::shared;
use crate::schedule::Piece;
use crate::sm90::wgmma::{self, Accumulator};
use crate::variant::Variant;

/// This warp's sums and masses over a piece.
#[inline(always)]
pub fn attend<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<DIM_STEPS>, [Mass; 2])
where
    [[f32; 8]; DIM_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let scorer = Scorer::new::<V>(p, piece);
    let (mut softmax, mut sums, mut tile) =
        (Softmax::START, Fragment::ZERO, Fragment::<KEY_STEPS>::ZERO);
    let q = queries.await_stage();
    if piece.tile_count() == 0 {
        return (sums, softmax.total::<V>());
    }
    // Q came by ordinary writes.
    shared::fence_async_proxy();
    let mut await_tile = |index| {
        let whole = scorer.sees_all(piece.first_key(V::TILING, index), V::TILING.keys);
        await_tile_for_tensor_cores(p, V::TILING, cache, whole)
    };

    let k = await_tile(0);
    // SAFETY: here and below, a product is finished before its registers or its stage are touched.
    unsafe { start_query_key::<V, _>(&mut tile, q.address(), k.address()) };
    finish::<0, _>(&mut tile, k);
    let first_key = piece.first_key(V::TILING, 0);
    scorer.apply::<V, _>(&mut tile, first_key, &mut scorer.tables(first_key));
    let mut weights = softmax.step::<V, _>(&tile, 1.0).0.pack::<V::Element>();
    let mut v = await_tile(0);

    for index in 1..piece.tile_count() {
        let k = await_tile(index);
        // SAFETY: as above.
        unsafe {
            start_query_key::<V, _>(&mut tile, q.address(), k.address());
            start_values::<V, _, _>(&mut sums, &mut weights, v.address());
        }
        finish::<1, _>(&mut tile, k);
        let first_key = piece.first_key(V::TILING, index);
        scorer.apply::<V, _>(&mut tile, first_key, &mut scorer.tables(first_key));
        let factors;
        (tile, factors) = softmax.step::<V, _>(&tile, 1.0);
        wgmma::pin(tile.0.as_flattened_mut());
        // Waiting here also keeps ptxas from lifting the wait below above the exponentials.
        let next_v = await_tile(index);
        finish::<0, _>(&mut sums, mem::replace(&mut v, next_v));
        rescale(&mut sums, factors);
        weights = tile.pack::<V::Element>();
    }

    drop(q);
    // SAFETY: as above.
    unsafe { start_values::<V, _, _>(&mut sums, &mut weights, v.address()) };
    finish::<0, _>(&mut sums, v);
    (sums, softmax.total::<V>())
}
