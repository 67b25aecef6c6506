//! A warpgroup that computes 64 rows of each piece.
//!
//! The softmax takes longer than these products, so it waits for each, and the other warpgroups fill
//! the gaps. Scores and values can then share their registers. The turns are at the exponentials.

use core::array;

use fmha_abi::Params;

use super::sage::{self, Unit};
use super::transpose::{self, transposed};
use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::attention::output::write_rows;
use crate::attention::rows::OwnRows;
use crate::attention::scales;
use crate::attention::score::Scorer;
use crate::attention::softmax::{Softmax, rescale};
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Slot, Stage};
use crate::ptx::{e4m3, math, warp};
use crate::schedule::Piece;
use crate::sm90::products::{await_product, finish, start_query_key};
use crate::sm90::turns::Turns;
use crate::sm90::wgmma::{self, Accumulator};
use crate::variant::Variant;

/// A tile's weights in e4m3, and the factors for the sums before them.
struct Weights<const KEY_STEPS: usize> {
    /// For each step, a word for each row. Two steps make a left operand.
    words: [[u32; 2]; KEY_STEPS],
    factors: [f32; 2],
}

/// The softmax of one piece.
struct Progress<'a> {
    scorer: Scorer<'a>,
    own: OwnRows<'a>,
    softmax: Softmax,
    /// Each row's factor on the products.
    scales: [f32; 2],
    tops: [f32; 2],
    unit: Unit,
}

/// Runs consumer number `group`.
#[inline(always)]
pub fn run<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(p: &Params, group: u32)
where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let (mut pieces, mut queries) = (
        Pieces::new(V::TILING),
        memory::query_ring(p, V::TILING).in_turns(group, V::TILING.groups()),
    );
    let (mut keys, mut values) = (memory::key_ring(p, V::TILING), transpose::ring::<V>(p));
    let turns = Turns::start(group, V::TILING.groups());

    while let (piece, true) = pieces.receive() {
        let mut progress = Progress::new::<V>(p, &piece);
        let (mut tile, mut sums) = (Fragment::<KEY_STEPS>::ZERO, Fragment::<VALUE_STEPS>::ZERO);
        let q = queries.await_stage().unguarded();
        for index in 0..piece.tile_count() {
            let (k, first_key) = (keys.await_stage(), piece.first_key(V::TILING, index));
            // SAFETY: `score` finishes it.
            unsafe { start_query_key::<V, _>(&mut tile, q.address, k.address()) };
            let factors = progress.score::<V, _>(&mut tile, k, first_key);
            // A piece has at least one tile.
            q.release_if(index + 1 == piece.tile_count());
            turns.take();
            let weights = progress.weigh::<V, _>(&tile, factors);
            // Waiting first keeps ptxas from passing the turn before the exponentials.
            let v = values.await_stage().unguarded();
            turns.pass();
            add_values::<V, _, _>(&mut sums, &mut tile, weights, v);
        }
        progress.softmax.spoil_unless(pieces.await_verdict());
        progress.write::<V, _>(sums);
        // Without this, ptxas cannot tell that the warp is together again.
        warp::sync();
    }
    turns.end();
}

impl<'a> Progress<'a> {
    #[inline(always)]
    fn new<V: Variant>(p: &'a Params, piece: &Piece) -> Self {
        let (scorer, own) = (Scorer::new::<V>(p, piece), piece.own_rows(p, V::TILING));
        let scales = if V::SPEC.sage { sage::pending_scales::<V>(own) } else { [scorer.scale; 2] };
        Self {
            scorer,
            own,
            softmax: Softmax::START,
            scales,
            tops: [f32::MIN; 2],
            unit: Unit::START,
        }
    }

    /// Finishes the product with `k`, and finds its maxima. Returns the factors for the sums.
    #[inline(always)]
    fn score<V: Variant, const KEY_STEPS: usize>(
        &mut self,
        tile: &mut Fragment<KEY_STEPS>,
        k: Stage,
        first_key: u32,
    ) -> [f32; 2] {
        let [key_scale, value_scale] =
            if V::SPEC.sage { sage::fetch(self.own, first_key) } else { [1.0; 2] };
        finish::<0, _>(tile, k);
        if V::SPEC.sage {
            sage::score::<V, _>(&self.scorer, self.own, tile, first_key, key_scale);
        }
        self.scorer.apply_rules(tile, first_key, None);
        let change = if V::SPEC.sage { self.unit.change(value_scale) } else { 1.0 };
        self.softmax.move_to_tile(tile, self.scales, &mut self.tops).map(|factor| factor * change)
    }

    #[inline(always)]
    fn weigh<V: Variant, const KEY_STEPS: usize>(
        &mut self,
        tile: &Fragment<KEY_STEPS>,
        factors: [f32; 2],
    ) -> Weights<KEY_STEPS> {
        let weights = self.softmax.weigh_tile::<V, _>(tile, self.scales);
        // LLVM would put the rounding off until its use, past any branch.
        let word = |half, step| math::opaque(e4m3::pack(weights.quartet(half, step)));
        Weights {
            words: array::from_fn(
                #[inline(always)]
                |step| [word(0, step), word(1, step)],
            ),
            factors,
        }
    }

    #[inline(always)]
    fn write<V: Variant, const VALUE_STEPS: usize>(mut self, mut sums: Fragment<VALUE_STEPS>) {
        let OwnRows { p, rows, .. } = self.own;
        let unit = if V::SPEC.sage { self.unit.scale() } else { scales::of_head(&p.v_scale, rows) };
        let factors =
            self.softmax.return_to(self.tops).map(|factor| factor * scales::of_weights::<V>());
        rescale(&mut sums, Some(factors.map(|factor| factor * unit)));
        let mut masses = self.softmax.total::<V>();
        if V::SPEC.sage {
            sage::restore_mean::<V>(self.own, &mut masses);
        }
        write_rows::<V, _>(p, rows, 0, &sums, masses);
    }
}

/// Adds a tile's values, one part after another, and frees it. Each `part` goes in the registers of
/// the scores, which ptxas would not share by itself.
#[inline(always)]
fn add_values<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    sums: &mut Fragment<VALUE_STEPS>,
    part: &mut Fragment<KEY_STEPS>,
    mut weights: Weights<KEY_STEPS>,
    v: Slot,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    for first in (0..VALUE_STEPS).step_by(KEY_STEPS) {
        // SAFETY: it is finished at once.
        unsafe { start_part::<V, _>(part, &mut weights, v, first) };
        await_product::<0, _>(part);
        if first + KEY_STEPS == VALUE_STEPS {
            v.release_if(true);
        }
        add_part(sums, part, first, weights.factors);
    }
}

/// Starts `part = weights * v`, for the steps of V from `first` on.
///
/// # Safety
/// The product is finished before any other use of `part`, `weights` or `v`.
#[inline(always)]
unsafe fn start_part<V: Variant, const KEY_STEPS: usize>(
    part: &mut Fragment<KEY_STEPS>,
    weights: &mut Weights<KEY_STEPS>,
    v: Slot,
    first: usize,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    wgmma::pin(part.0.as_flattened_mut());
    wgmma::pin_packed(weights.words.as_flattened_mut());
    wgmma::fence();
    for pair in 0..KEY_STEPS / 2 {
        let ([a, b], [c, d]) = (weights.words[2 * pair], weights.words[2 * pair + 1]);
        let values = transposed::<V>(v.address)
            .descriptor(first as u32 * STEP_COLUMNS, pair as u32 * STEP_COLUMNS);
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            match pair {
                0 => part.0.multiply_e4m3_registers::<0>([a, b, c, d], values),
                _ => part.0.multiply_e4m3_registers::<1>([a, b, c, d], values),
            }
        }
    }
    wgmma::commit();
}

#[inline(always)]
fn add_part<const VALUE_STEPS: usize, const PART_STEPS: usize>(
    sums: &mut Fragment<VALUE_STEPS>,
    part: &Fragment<PART_STEPS>,
    first: usize,
    factors: [f32; 2],
) {
    for step in 0..PART_STEPS {
        for half in 0..2 {
            let (old, new) = (sums.quartet(half, first + step), part.quartet(half, step));
            sums.set_quartet(
                half,
                first + step,
                array::from_fn(|index| math::fma(old[index], factors[half], new[index])),
            );
        }
    }
    // Or LLVM would put these off, and keep the part.
    wgmma::pin(sums.0[first..first + PART_STEPS].as_flattened_mut());
}
