//! A warpgroup that computes 64 rows of each piece.
//!
//! In its turn it starts two products: the scores of one tile and the values of the tile before. It
//! then runs the softmax while the others have their turns, so the tensor cores never wait for one.
//! The chain runs on from piece to piece, and a piece is written out during the next one's product.

use fmha_abi::{Params, Scores};

use super::super::products::{finish, start_held_query_key, start_query_key, start_values};
use super::tables::Ahead;
use crate::attention::fragment::{Fragment, Packed};
use crate::attention::output::write_rows;
use crate::attention::score::Scorer;
use crate::attention::softmax::{Softmax, rescale};
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Ring, Stage};
use crate::ptx::wgmma::{self, Accumulator};
use crate::ptx::{block, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

struct Q<const D: usize> {
    stage: Option<Stage>,
    held: Packed<D>,
}
impl<const D: usize> Q<D> {
    #[inline(always)]
    fn new<V: Variant>(stage: Stage) -> Self {
        let mut held = Packed([[0; 4]; D]);
        if V::SCORES != Scores::Held {
            return Self { stage: Some(stage), held };
        }
        let t = block::thread();
        for step in 0..D {
            held.0[step] = unsafe {
                crate::ptx::mma::load_matrices(
                    V::queries(stage.address)
                        .swizzled(t / 32 % 4 * 16 + t % 16, step as u32 * 16 + t / 16 % 2 * 8),
                    false,
                )
            };
        }
        wgmma::pin_packed(held.0.as_flattened_mut());
        shared::fence_async_proxy();
        warp::sync();
        Self { stage: None, held }
    }
    #[inline(always)]
    unsafe fn start<V: Variant, const K: usize>(&mut self, tile: &mut Fragment<K>, k: &Stage)
    where
        [[f32; 8]; K]: Accumulator,
    {
        unsafe {
            if V::SCORES == Scores::Held {
                start_held_query_key::<V, _, _>(tile, &mut self.held, k)
            } else {
                start_query_key::<V, _>(tile, self.stage.as_ref().unwrap_unchecked(), k)
            }
        }
    }
}

/// Runs consumer number `group`.
#[inline(always)]
pub fn run<V: Variant, const DIM_STEPS: usize, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    group: u32,
) where
    [[f32; 8]; VALUE_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let mut pieces = Pieces::new(V::TILING);
    let Some(mut piece) = pieces.next() else { return };
    let mut queries = memory::query_ring(p, V::TILING);
    queries.skip(group);
    let (mut keys, mut values) = (memory::key_ring(p, V::TILING), memory::value_ring(p, V::TILING));
    let turns = Turns::start(group, V::TILING.groups());
    let (mut tile, mut sums) = (Fragment::<KEY_STEPS>::ZERO, Fragment::<VALUE_STEPS>::ZERO);

    let mut tables = Ahead::new::<V>(p, &piece);
    let (mut q, k) =
        (Q::<DIM_STEPS>::new::<V>(await_queries::<V>(&mut queries)), keys.await_stage());
    turns.take();
    // SAFETY: here and below, a product is finished before its registers or its stage are touched.
    unsafe { q.start::<V, _>(&mut tile, &k) };
    turns.pass();
    finish::<0, _>(&mut tile, k);

    loop {
        let (scorer, mut softmax) = (Scorer::new(p, V::TILING, &piece), Softmax::START);
        let first_key = piece.first_key(V::TILING, 0);
        tables.expect::<V>(&piece, 0);
        scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
        softmax.step::<V, _>(p, &mut tile);
        let mut weights = tile.pack::<V::Element>();
        let mut v = values.await_stage();

        for index in 1..piece.tile_count() {
            let first_key = piece.first_key(V::TILING, index);
            tables.expect::<V>(&piece, index);
            let k = keys.await_stage();
            turns.take();
            // SAFETY: as above.
            unsafe {
                q.start::<V, _>(&mut tile, &k);
                start_values::<V, _, _>(&mut sums, &mut weights, &v);
            }
            turns.pass();
            finish::<1, _>(&mut tile, k);
            scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
            let factors = softmax.step::<V, _>(p, &mut tile);
            wgmma::pin(tile.0.as_flattened_mut());
            // Waiting here also keeps ptxas from lifting the wait below above the exponentials.
            let next_v = values.await_stage();
            finish::<0, _>(&mut sums, core::mem::replace(&mut v, next_v));
            rescale(&mut sums, factors);
            weights = tile.pack::<V::Element>();
        }
        drop(q);

        let Piece { rows, .. } = piece;
        let Some(next) = pieces.next() else {
            turns.take();
            // SAFETY: as above.
            unsafe { start_values::<V, _, _>(&mut sums, &mut weights, &v) };
            turns.end::<V>();
            finish::<0, _>(&mut sums, v);
            return write_rows::<V, _>(p, rows, &sums, softmax.total());
        };
        (piece, tables) = (next, Ahead::new::<V>(p, &next));
        q = Q::new::<V>(await_queries::<V>(&mut queries));
        let k = keys.await_stage();
        turns.take();
        // SAFETY: as above.
        unsafe {
            start_values::<V, _, _>(&mut sums, &mut weights, &v);
            q.start::<V, _>(&mut tile, &k);
        }
        turns.pass();
        finish::<1, _>(&mut sums, v);
        write_rows::<V, _>(p, rows, &sums, softmax.total());
        finish::<0, _>(&mut tile, k);
        sums = Fragment::ZERO;
    }
}

/// Waits for this consumer's next Q, and steps over those of the others.
#[inline(always)]
fn await_queries<V: Variant>(queries: &mut Ring) -> Stage {
    let q = queries.await_stage();
    queries.skip(V::TILING.groups() - 1);
    q
}

/// The right to start products, which goes round the consumers.
struct Turns {
    group: u32,
    next: u32,
}

impl Turns {
    #[inline(always)]
    fn start(group: u32, groups: u32) -> Self {
        let turns = Self { group, next: (group + 1) % groups };
        if turns.next == 0 {
            turns.pass();
        }
        turns
    }

    #[inline(always)]
    fn take(&self) {
        block::await_turn(self.group);
    }

    #[inline(always)]
    fn pass(&self) {
        block::give_turn(self.next);
    }

    /// Passes the last turn on, to those that have not had theirs.
    #[inline(always)]
    fn end<V: Variant>(self) {
        if warp::index() < V::TILING.groups() * fmha_abi::CONSUMERS {
            self.pass();
        }
    }
}
