//! Up to 16 rows of a wide head, over an e4m3 cache.
//!
//! No warp can hold both Q and the sums. So four warps hold Q, and each scores a quarter of a tile's
//! keys. Four others all do the same softmax on those scores, and each sums a quarter of the columns.

use fmha_abi::{CONSUMERS, Params, SCORE_SLOTS};

use super::Products;
use super::bytes::Bytes;
use super::matrices::release;
use crate::attention::fragment;
use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::softmax::{Softmax, rescale};
use crate::merge::Merger;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Ring, Shape};
use crate::pipeline::{LOADERS, decode, memory};
use crate::ptx::{block, shared, warp};
use crate::variant::Variant;

/// The three warpgroups start with 168 registers a thread, and the one that sums keeps those.
const LOADER_REGISTERS: u32 = 80;
const SCORER_REGISTERS: u32 = 2 * 168 - LOADER_REGISTERS;

/// Steps in a tile's keys, and in a warp's sums.
const KEY_STEPS: usize = CONSUMERS as usize;
const SUM_STEPS: usize = 8;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant, const DIM_STEPS: usize>(p: &Params, maps: TensorMaps) {
    let warp = warp::index();
    decode::init(p, V::TILING, warp, 2 * CONSUMERS, 2 * CONSUMERS);
    if warp == LOADERS {
        score_ring(p).init(CONSUMERS, CONSUMERS);
    }
    let merger = Merger::new(p, V::TILING);

    if warp < LOADERS {
        block::release_registers::<LOADER_REGISTERS>();
        decode::load::<V>(p, maps, warp);
    } else if warp < LOADERS + CONSUMERS {
        sum::<V, Bytes<DIM_STEPS>>(p, merger);
    } else {
        block::claim_registers::<SCORER_REGISTERS>();
        score::<V, Bytes<DIM_STEPS>>(p, warp % CONSUMERS);
    }
}

/// Carries each tile's scores. Every warp holds the same rows, so registers pass as they are.
#[inline(always)]
fn score_ring(p: &Params) -> Ring {
    let ((slots, slot_size), address) = (SCORE_SLOTS, memory::warp_inbox(p));
    Ring::new(Shape { barriers: memory::spare_barrier(0), address, slot_size, slots })
}

/// Where this lane's quartet of a row and a step lies in a `slot`.
#[inline(always)]
fn entry(slot: u32, half: usize, step: u32) -> u32 {
    slot + ((2 * step + half as u32) * warp::LANES + warp::lane()) * 16
}

/// Runs the warp that scores one `step` of every tile's keys.
#[inline(always)]
fn score<V: Variant, P: Products<V>>(p: &Params, step: u32) {
    let (mut queries, mut cache) =
        (memory::query_ring(p, V::TILING), memory::key_ring(p, V::TILING));
    let (mut pieces, mut scores) = (Pieces::of_consumer(V::TILING), score_ring(p));
    let (own_keys, lane) = (step * STEP_COLUMNS, warp::lane());
    while let (piece, true) = pieces.receive() {
        let (scorer, products) = (Scorer::new::<V>(p, &piece), P::new(queries.await_stage()));
        for index in 0..piece.tile_count() {
            let first_key = piece.first_key(V::TILING, index) + own_keys;
            let k = cache.await_stage();
            let mut tile = products.query_key::<1>(V::keys(k.address(), 0), lane, own_keys);
            release(k);
            scorer.apply::<V, _>(&mut tile, first_key, &mut scorer.tables(first_key));
            let vacancy = scores.await_vacancy();
            for half in 0..2 {
                let to = entry(vacancy.address, half, step);
                // SAFETY: the slot is empty, and each thread has entries of its own.
                unsafe { shared::store_f32x4(to, tile.quartet(half, 0)) };
            }
            vacancy.hand_over();
            pass_over_other_tile(p, &mut cache);
        }
    }
}

/// Runs a warp that sums.
#[inline(always)]
fn sum<V: Variant, P: Products<V>>(p: &Params, mut merger: Merger) {
    let (mut queries, mut cache) =
        (memory::query_ring(p, V::TILING), memory::key_ring(p, V::TILING));
    let (mut pieces, mut scores) = (Pieces::of_consumer(V::TILING), score_ring(p));
    let lane = warp::lane();
    while let (piece, true) = pieces.receive() {
        drop(queries.await_stage());
        let (mut softmax, mut sums) = (Softmax::START, Fragment::<SUM_STEPS>::ZERO);
        for _ in 0..piece.tile_count() {
            pass_over_other_tile(p, &mut cache);
            let (weights, factors) = softmax.step::<V, _>(&receive(&mut scores), 1.0);
            rescale(&mut sums, factors);
            let v = cache.await_stage();
            P::add_values(&mut sums, &weights, V::values(v.address()), lane, 0);
            release(v);
        }
        let first_column = fragment::own_columns(V::TILING);
        let masses = pieces.validated(softmax.total::<V>());
        merger.take::<V, _>(&piece, first_column, P::in_order(sums), masses);
        merger.finish::<V>(&piece);
    }
}

/// The next tile's scores.
#[inline(always)]
fn receive(scores: &mut Ring) -> Fragment<KEY_STEPS> {
    let (stage, mut tile) = (scores.await_stage(), Fragment::ZERO);
    for step in 0..KEY_STEPS {
        for half in 0..2 {
            // SAFETY: the slot is held.
            let four = unsafe { shared::load_f32x4(entry(stage.address(), half, step as u32)) };
            tile.set_quartet(half, step, four);
        }
    }
    warp::sync();
    tile
}

/// Unless V lies in K, every second slot is the other warpgroup's. A reader that did not wait for it
/// could mistake the slot's last lap for its next.
#[inline(always)]
fn pass_over_other_tile(p: &Params, cache: &mut Ring) {
    if p.values_in_keys == 0 {
        drop(cache.await_stage());
    }
}
