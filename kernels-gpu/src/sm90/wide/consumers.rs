//! The two warpgroups that compute.
//!
//! Only two tiles fit in shared memory. So a tile is finished and freed before the next is begun, and
//! its successor has the time of a whole tile to arrive.

use core::hint::cold_path;

use fmha_abi::{Params, SLAB_COLUMNS};

use super::relay::Relay;
use crate::attention::fragment::{Fragment, Packed, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Mass, Softmax, rescale};
use crate::pipeline::load::await_tile_for_tensor_cores;
use crate::pipeline::ring::{Ring, Slot};
use crate::ptx::shared;
use crate::schedule::Piece;
use crate::sm90::products::{await_product, start_slab, start_values};
use crate::variant::Variant;

/// Steps in a tile's keys.
pub const KEY_STEPS: usize = 4;
const SLAB_STEPS: usize = (SLAB_COLUMNS / STEP_COLUMNS) as usize;

/// The slab of V that the leader sums. It is freed first, so it is the one that is needed first.
pub const LEADER_SLAB: u32 = 1;
/// The follower's.
pub const FOLLOWER_SLAB: u32 = 0;

/// Waits for the next slab of tile `index` in a ring.
#[inline(always)]
fn await_slab<V: Variant>(p: &Params, piece: &Piece, ring: &mut Ring, index: u32) -> Slot {
    await_tile_for_tensor_cores(p, V::TILING, ring, piece.is_whole(V::TILING, index)).unguarded()
}

/// The leader's sums and masses over a piece.
#[inline(always)]
pub fn lead<V: Variant>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    [other_ring, own_ring]: &mut [Ring; 2],
    relay: &mut Relay,
) -> (Fragment<SLAB_STEPS>, [Mass; 2]) {
    let (scorer, mut softmax, mut skipper) =
        (Scorer::new::<V>(p, piece), Softmax::START, Skipper::new::<V>(piece));
    let (mut tile, mut sums) = (Fragment::<KEY_STEPS>::ZERO, Fragment::ZERO);
    let (q, count) = (queries.await_stage().unguarded(), piece.tile_count());
    // Q came by ordinary writes.
    shared::fence_async_proxy();
    for index in 0..count {
        let mut own = await_slab::<V>(p, piece, own_ring, index);
        // SAFETY: here and below, a product is finished before its registers or its stage are touched.
        unsafe { start_slab::<V, _>(&mut tile, q.address, own.address, LEADER_SLAB) };
        let other = await_slab::<V>(p, piece, other_ring, index);
        // SAFETY: as above.
        unsafe { start_slab::<V, _>(&mut tile, q.address, other.address, FOLLOWER_SLAB) };
        let first_key = piece.first_key(V::TILING, index);
        let mut tables = scorer.tables(first_key);
        let is_plain =
            scorer.only_scales(first_key, &tables) & (p.lazy_maximum != 0) & !skip::is_on::<V>(p);
        await_product::<0, _>(&mut tile);
        q.release_if(index + 1 == count);
        // Where V lies in K, the follower frees its slab.
        other.release_if(p.values_in_keys == 0);
        own.release_if(p.values_in_keys == 0);

        // The tensor cores are idle now, so one branch passes over all that most tiles do not need.
        let (mut weights, is_done) = softmax.try_step::<V, _>(&tile, scorer.scale, is_plain);
        let (mut kept, mut factors) = (true, None);
        if !is_done {
            cold_path();
            scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
            kept = skipper.keeps::<V, _>(p, &tile, 1.0);
            if kept {
                (tile, factors) = softmax.step::<V, _>(&tile, 1.0);
            }
            weights = tile.pack::<V::Element>();
            rescale(&mut sums, factors);
        }
        relay.send_weights(&weights, factors, kept);
        if p.values_in_keys == 0 {
            other_ring.skip(1);
            own = await_slab::<V>(p, piece, own_ring, index);
        }
        add_values::<V>(kept, &mut sums, weights, own);
    }
    q.release_if(count == 0);
    skipper.report::<V>(p, piece);
    (sums, softmax.total::<V>())
}

/// `sums += weights * v` if the tile was `kept`, and frees the slab.
#[inline(always)]
fn add_values<V: Variant>(
    kept: bool,
    sums: &mut Fragment<SLAB_STEPS>,
    mut weights: Packed<KEY_STEPS>,
    v: Slot,
) {
    if kept {
        // SAFETY: it is finished at once.
        unsafe { start_values::<V, _, _>(sums, &mut weights, v.address) };
        await_product::<0, _>(sums);
    }
    v.release_if(true);
}

/// The follower's.
#[inline(always)]
pub fn follow<V: Variant>(
    p: &Params,
    piece: &Piece,
    ring: &mut Ring,
    relay: &mut Relay,
) -> (Fragment<SLAB_STEPS>, [Mass; 2]) {
    let mut sums = Fragment::ZERO;
    for index in 0..piece.tile_count() {
        // A slab that is only K is the leader's.
        ring.skip(1 - p.values_in_keys);
        let v = await_slab::<V>(p, piece, ring, index);
        let (weights, factors, kept) = relay.receive_weights();
        rescale(&mut sums, factors);
        add_values::<V>(kept, &mut sums, weights, v);
    }
    (sums, relay.receive_masses())
}
