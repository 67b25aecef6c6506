//! A warpgroup that computes 64 rows of each piece.
//!
//! In its turn it starts two products: the scores of one tile and the values of the tile before. It
//! then runs the softmax while the others have their turns, so the tensor cores seldom wait for one.
//! The chain runs on from piece to piece, and a piece is written out during the next one's product.

use fmha_abi::Params;

use super::tables::Ahead;
use super::vote::Voter;
use crate::attention::fragment::Fragment;
use crate::attention::output::write_rows;
use crate::attention::scales;
use crate::attention::score::Scorer;
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::{Softmax, rescale};
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::sm90::products::{finish, start_query_key, start_values_if};
use crate::sm90::turns::Turns;
use crate::sm90::wgmma::Accumulator;
use crate::variant::Variant;

/// Runs consumer number `group`.
#[inline(always)]
pub fn run<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(p: &Params, group: u32)
where
    [[f32; 8]; VALUE_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let mut pieces = Pieces::new(V::TILING);
    let (mut piece, true) = pieces.receive() else { return };
    let mut queries = memory::query_ring(p, V::TILING).in_turns(group, V::TILING.groups());
    let (mut keys, mut values) = (memory::key_ring(p, V::TILING), memory::value_ring(p, V::TILING));
    let (turns, voter) = (Turns::start(group, V::TILING.groups()), Voter::new(group));
    let (mut tile, mut sums) = (Fragment::<KEY_STEPS>::ZERO, Fragment::<VALUE_STEPS>::ZERO);

    let mut tables = Ahead::new::<V>(p, &piece);
    let (mut q, k) = (queries.await_stage(), keys.await_stage());
    turns.take();
    // SAFETY: here and below, a product is finished before its registers or its stage are touched.
    unsafe { start_query_key::<V, _>(&mut tile, q.address(), k.address()) };
    turns.pass();
    finish::<0, _>(&mut tile, k);

    loop {
        let (scorer, mut softmax) = (Scorer::new::<V>(p, &piece), Softmax::START);
        let (scale, mut skipper) = (scorer.pending_scale::<V>(), Skipper::new::<V>(&piece));
        tables.expect::<V>(&piece, 0);
        scorer.apply::<V, _>(&mut tile, piece.first_key(V::TILING, 0), &mut tables);
        let mut kept = true;
        let mut weights = softmax.step::<V, _>(&tile, scale).0.pack::<V::Element>();

        for index in 1..piece.tile_count() {
            tables.expect::<V>(&piece, index);
            let k = keys.await_stage();
            turns.take();
            // SAFETY: as above.
            unsafe { start_query_key::<V, _>(&mut tile, q.address(), k.address()) };
            if skip::is_on::<V>(p) && kept {
                // Here it is free: the next product would wait for this one anyway.
                skipper.follow(p, softmax.largest_scores::<V, _>(&weights));
            }
            let v = values.await_stage();
            // SAFETY: as above.
            unsafe { start_values_if::<V, _, _>(kept, &mut sums, &mut weights, v.address()) };
            turns.pass();
            finish::<1, _>(&mut tile, k);
            scorer.apply::<V, _>(&mut tile, piece.first_key(V::TILING, index), &mut tables);
            kept = voter.keeps::<V, _>(p, &mut skipper, &tile, scale);
            finish::<0, _>(&mut sums, v);
            if kept {
                let factors;
                (weights, factors) = softmax.lazy_step::<V, _>(p, &tile, scale);
                rescale(&mut sums, factors);
            }
        }
        drop(q);
        skipper.report::<V>(p, &piece);

        let (rows, v) = (piece.rows, values.await_stage());
        softmax.spoil_unless(pieces.await_verdict());
        let (next, true) = pieces.receive() else {
            turns.take();
            // SAFETY: as above.
            unsafe { start_values_if::<V, _, _>(kept, &mut sums, &mut weights, v.address()) };
            turns.pass();
            finish::<0, _>(&mut sums, v);
            scales::settle::<V, _>(p, rows, &mut sums);
            write_rows::<V, _>(p, rows, 0, &sums, softmax.total::<V>());
            return turns.end();
        };
        (piece, tables) = (next, Ahead::new::<V>(p, &next));
        q = queries.await_stage();
        let k = keys.await_stage();
        turns.take();
        // SAFETY: as above.
        unsafe {
            start_values_if::<V, _, _>(kept, &mut sums, &mut weights, v.address());
            start_query_key::<V, _>(&mut tile, q.address(), k.address());
        }
        turns.pass();
        finish::<1, _>(&mut sums, v);
        scales::settle::<V, _>(p, rows, &mut sums);
        write_rows::<V, _>(p, rows, 0, &sums, softmax.total::<V>());
        finish::<0, _>(&mut tile, k);
        sums = Fragment::ZERO;
    }
}
