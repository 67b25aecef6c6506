//! The consumer for up to 16 rows. Each warp takes a quarter of every tile's keys, on `mma.sync`.
//!
//! wgmma would pad the rows to 64, and one warp would do the whole softmax.

mod bytes;
mod matrices;
pub mod wide;
mod words;

use fmha_abi::{Params, Storage};

use self::bytes::Bytes;
use self::matrices::release;
use self::words::Words;
use crate::attention::fragment::{self, Fragment, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{Mass, Softmax, rescale};
use crate::pipeline::ring::{Ring, Stage};
use crate::pipeline::tile::Tile;
use crate::ptx::warp;
use crate::schedule::Piece;
use crate::variant::Variant;

/// A warp's two products, for one form of the cache.
trait Products<V: Variant> {
    /// For the rows of a piece.
    fn new(q: Stage) -> Self;

    /// `q * k^T`, over the keys from `first` on.
    fn query_key<const KEY_STEPS: usize>(
        &self,
        k: Tile,
        lane: u32,
        first: u32,
    ) -> Fragment<KEY_STEPS>;

    /// `sums += weights * v`, likewise, over this warp's columns in an order of its own.
    fn add_values<const STEPS: usize, const KEY_STEPS: usize>(
        sums: &mut Fragment<STEPS>,
        weights: &Fragment<KEY_STEPS>,
        v: Tile,
        lane: u32,
        first: u32,
    );

    /// Puts the columns in the usual order.
    fn in_order<const STEPS: usize>(sums: Fragment<STEPS>) -> Fragment<STEPS>;
}

/// This warp's sums and masses over its keys of a piece. `KEY_STEPS` is its part of a tile.
#[inline(always)]
pub fn attend<V: Variant, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<DIM_STEPS>, [Mass; 2]) {
    match V::TILING.storage {
        Storage::Bytes => {
            attend_with::<V, Bytes<DIM_STEPS>, _, KEY_STEPS>(p, piece, queries, cache)
        }
        _ => attend_with::<V, Words, _, KEY_STEPS>(p, piece, queries, cache),
    }
}

#[inline(always)]
fn attend_with<V: Variant, P: Products<V>, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    queries: &mut Ring,
    cache: &mut Ring,
) -> (Fragment<DIM_STEPS>, [Mass; 2]) {
    let own_keys = fragment::part(V::TILING) * KEY_STEPS as u32 * STEP_COLUMNS;
    let (scorer, lane) = (Scorer::new::<V>(p, piece), warp::lane());
    let (mut softmax, mut skipper, mut sums) =
        (Softmax::START, Skipper::new::<V>(piece), Fragment::ZERO);
    let products = P::new(queries.await_stage());
    for index in 0..piece.tile_count() {
        let first_key = piece.first_key(V::TILING, index) + own_keys;
        let mut tables = scorer.tables(first_key);
        let k = cache.await_stage();
        let mut tile = products.query_key::<KEY_STEPS>(V::keys(k.address(), 0), lane, own_keys);
        release(k);
        scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
        if !skipper.keeps::<V, _>(p, &tile, 1.0) {
            drop(cache.await_stage());
            continue;
        }
        let (weights, factors) = softmax.step::<V, _>(&tile, 1.0);
        rescale(&mut sums, factors);
        let v = cache.await_stage();
        // Beside a list and the widest sums, there are no registers to keep V's addresses in.
        let lane = if V::TILING.sparse && DIM_STEPS > 8 { warp::lane() } else { lane };
        P::add_values(&mut sums, &weights, V::values(v.address()), lane, own_keys);
        release(v);
    }
    drop(products);
    skipper.report::<V>(p, piece);
    (P::in_order(sums), softmax.total::<V>())
}
