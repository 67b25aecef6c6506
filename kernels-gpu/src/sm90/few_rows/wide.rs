//! The consumer for up to 16 rows of a wide head over an e4m3 cache.
//!
//! No warp can hold Q or the sums whole. So eight warps each multiply a quarter of the keys by half of
//! the columns, exchange their scores, all do the same softmax, and each sum an eighth of the columns.

use fmha_abi::{CONSUMERS, EXCHANGE_BYTES, Params};

use super::Products;
use super::bytes::Bytes;
use super::matrices::release;
use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::softmax::{Mass, Softmax, rescale};
use crate::pipeline::memory;
use crate::pipeline::ring::Ring;
use crate::ptx::{block, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

const GROUPS: u32 = 2;
/// Steps in a warp's sums.
const SUM_STEPS: usize = 4;

/// This warp's sums and masses over a piece. `DIM_STEPS` is its half of Q.
#[inline(always)]
pub fn attend<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<SUM_STEPS>, [Mass; 2]) {
    attend_with::<V, Bytes<DIM_STEPS>, KEY_STEPS>(p, piece, queries, cache)
}

#[inline(always)]
fn attend_with<V: Variant, P: Products<V>, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<SUM_STEPS>, [Mass; 2]) {
    let own_keys = block::thread() / warp::LANES % CONSUMERS * STEP_COLUMNS;
    let (scorer, lane) = (Scorer::new::<V>(p, piece), warp::lane());
    let (mut softmax, mut sums) = (Softmax::START, Fragment::ZERO);
    let products = P::new(queries.await_stage());
    // Others may still be reading the last piece's scores.
    block::sync_warpgroups(GROUPS);
    for index in 0..piece.tile_count() {
        let first_key = piece.first_key(V::TILING, index);
        let mut tables = scorer.tables(first_key);
        let mut stage = cache.await_stage();
        let part = products.query_key(V::keys(stage.address(), 0), lane, own_keys);
        let mut tile = exchange::<KEY_STEPS>(p, index, &part);
        if p.values_in_keys == 0 {
            release(stage);
            stage = cache.await_stage();
        }
        scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
        let (weights, factors) = softmax.step::<V, _>(&tile, 1.0);
        rescale(&mut sums, factors);
        P::add_values(&mut sums, &weights, V::values(stage.address()), lane, 0);
        release(stage);
    }
    (P::in_order(sums), softmax.total::<V>())
}

/// Gives this warp's `part` of the scores of tile `index`, and takes their sums. Tiles use two buffers
/// in turn, so one barrier keeps a buffer's next writers from its last readers too.
#[inline(always)]
fn exchange<const KEY_STEPS: usize>(
    p: &Params,
    index: u32,
    part: &Fragment<1>,
) -> Fragment<KEY_STEPS> {
    let buffer = memory::warp_inbox(p) + index % 2 * (EXCHANGE_BYTES / 2) + warp::lane() * 16;
    let entry = |warp: u32, half: usize| buffer + (2 * warp + half as u32) * warp::LANES * 16;
    let own = block::thread() / warp::LANES % (GROUPS * CONSUMERS);
    for half in 0..2 {
        // SAFETY: each thread has entries of its own.
        unsafe { shared::store_f32x4(entry(own, half), part.quartet(half, 0)) };
    }
    block::sync_warpgroups(GROUPS);
    // SAFETY: no one writes this buffer before the next barrier.
    let load = |warp, half| unsafe { shared::load_f32x4(entry(warp, half)) };
    let mut scores = Fragment::ZERO;
    for step in 0..KEY_STEPS {
        for half in 0..2 {
            scores.set_quartet(half, step, load(step as u32, half));
            scores.add_to_quartet(half, step, load(step as u32 + CONSUMERS, half));
        }
    }
    scores
}
