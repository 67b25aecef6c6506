//! The online softmax.
//!
//! Finding a tile's maximum takes a third of the time, and soon changes little. So on Hopper, prefill and
//! wide heads first try the maximum that they have, and look at the sum of the weights, which is needed anyway.

use core::f32::consts::{LN_2, LOG2_E};
use core::hint::{cold_path, select_unpredictable};

use fmha_abi::{Params, Scores};

use super::element::Element;
use super::fragment::{Fragment, Packed, across_quad};
use super::scales;
use crate::ptx::math::{exp2, fma, log2, max, min, reciprocal};
use crate::ptx::warp;
use crate::variant::Variant;

/// With an old maximum, a thread's weights may add up to 2 to this power times that of the maximum.
pub const HEADROOM_EXPONENT: u32 = 7;

/// Up to this maximum, [`quick_weight`] errs by less than half of what rounding a weight to f16 does.
const QUICK_RANGE: f32 = 2048.0;

/// A tile is weighed from at most this far below its row's maximum, so that the sums fit in f32.
const DEEPEST_MAXIMUM: f32 = 20.0;

/// The most that rounding to either 16-bit type changes a weight by, relative to it.
const WEIGHT_ROUNDING: f32 = 1.0 / 256.0;

/// What the keys seen so far add up to, for one row.
#[derive(Clone, Copy)]
pub struct Mass {
    /// The largest score, or near it.
    pub max: f32,
    /// The sum of the weights, which are relative to `max`.
    pub sum: f32,
}

impl Mass {
    /// No keys. The maximum is finite so that a hidden key's weight is exp(-inf) and not NaN.
    pub const NONE: Self = Self { max: f32::MIN, sum: 0.0 };

    /// Raises the maximum to at least `score`. Returns the factor for what was weighted so far.
    #[inline(always)]
    pub fn raise(&mut self, score: f32) -> f32 {
        self.move_to(max(self.max, score))
    }

    /// Weighs from `max` on. Returns the factor for what was weighted so far.
    #[inline(always)]
    fn move_to(&mut self, max: f32) -> f32 {
        let old = core::mem::replace(&mut self.max, max);
        let factor = self.relative(old);
        self.sum *= factor;
        factor
    }

    /// `exp(score - max)`.
    #[inline(always)]
    pub fn relative(self, score: f32) -> f32 {
        exp2((score - self.max) * LOG2_E)
    }

    /// Subtracts before it multiplies, and so is right for any score.
    #[inline(always)]
    fn weight(self, score: f32, exponent: u32) -> f32 {
        exp2(fma(score - self.max, LOG2_E, exponent as f32))
    }

    /// The same mass, with NaN for all that follows from it unless the input `is_valid`.
    #[inline(always)]
    pub fn or_nan(self, is_valid: bool) -> Self {
        Self { sum: select_unpredictable(is_valid, self.sum, f32::NAN), ..self }
    }

    /// Adds the sink. Returns the factor from weighted sums to the output, and the mass with the
    /// maximum's weight as one.
    #[inline(always)]
    pub fn close<E: Element>(mut self, sink: f32) -> (f32, Self) {
        let factor = self.raise(sink);
        self.sum += self.weight(sink, E::WEIGHT_EXPONENT);
        (factor * self.inverse(), Self { sum: self.sum / (1 << E::WEIGHT_EXPONENT) as f32, ..self })
    }

    /// `1 / sum`, or zero when there are no keys.
    #[inline(always)]
    pub fn inverse(self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { reciprocal(self.sum) }
    }

    /// The natural logarithm of the sum of exponentials.
    #[inline(always)]
    pub fn lse(self) -> f32 {
        fma(log2(self.sum), LN_2, self.max)
    }
}

/// If any maximum in the warp was raised, each row's factor for the sums so far.
pub type Factors = Option<[f32; 2]>;

/// A tile weighed with the maxima as they were.
struct Attempt<const STEPS: usize> {
    weights: Packed<STEPS>,
    sums: [f32; 2],
    will_do: bool,
}

/// The running state of a thread's two rows. Each lane of a quad sums its own columns.
///
/// Each step takes `tile * scale` as its scores: plain ones are cheapest scaled here.
pub struct Softmax([Mass; 2]);

impl Softmax {
    /// Before the first tile.
    pub const START: Self = Self([Mass::NONE; 2]);

    /// Weighs a tile's scores.
    #[inline(always)]
    pub fn step<V: Variant, const STEPS: usize>(
        &mut self,
        tile: &Fragment<STEPS>,
        scale: f32,
    ) -> (Fragment<STEPS>, Factors) {
        self.step_with_slack::<V, _>(tile, scale, 0.0)
    }

    /// [`Self::step`], but the maxima stay while no score is more than `slack` above them. That spares
    /// rescaling the sums, and keeps no second copy of the tile.
    #[inline(always)]
    pub fn step_with_slack<V: Variant, const STEPS: usize>(
        &mut self,
        tile: &Fragment<STEPS>,
        scale: f32,
        slack: f32,
    ) -> (Fragment<STEPS>, Factors) {
        let factors = self.raise(tile.largest(scale), slack);
        (self.weigh_tile::<V, _>(tile, [scale; 2]), factors)
    }

    /// Weighs a tile with the maxima as they are, and tells whether that will do. If it will not, or
    /// is not `allowed` in every lane, nothing has changed and a [`Self::step`] must follow.
    #[inline(always)]
    pub fn try_step<V: Variant, const STEPS: usize>(
        &mut self,
        tile: &Fragment<STEPS>,
        scale: f32,
        allowed: bool,
    ) -> (Packed<STEPS>, bool) {
        let Attempt { weights, sums, will_do } = self.attempt::<V, _>(tile, scale, allowed);
        self.add(if will_do { sums } else { [0.0; 2] });
        (weights, will_do)
    }

    /// [`Self::step`], but it keeps the maxima unless a weight might then be too large.
    #[inline(always)]
    pub fn lazy_step<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &Fragment<STEPS>,
        scale: f32,
    ) -> (Packed<STEPS>, Factors) {
        if p.lazy_maximum != 0
            && let Attempt { weights, sums, will_do: true } =
                self.attempt::<V, _>(tile, scale, true)
        {
            // Added before the branch, the sums make ptxas bunch the exponentials up.
            self.add(sums);
            return (weights, None);
        }
        cold_path();
        let (weights, factors) = self.step::<V, _>(tile, scale);
        (weights.pack::<V::Element>(), factors)
    }

    /// Each row's largest score, from the `weights` of the last step. Their rounding can make it 0.008 too low.
    #[inline(always)]
    pub fn largest_scores<V: Variant, const STEPS: usize>(
        &self,
        weights: &Packed<STEPS>,
    ) -> [f32; 2] {
        let score = |half: usize| {
            let weight = weights.largest::<V::Element>(half) / (1 << V::WEIGHT_EXPONENT) as f32;
            // It may have been rounded up. A weight of one is the maximum's own, and exact.
            let at_most = min(weight, max(weight * (1.0 - WEIGHT_ROUNDING), 1.0));
            fma(log2(at_most), LN_2, self.0[half].max)
        };
        [score(0), score(1)]
    }

    /// The first half of a step for weights that will be rounded to e4m3, whose range is small. Each
    /// tile is weighed from its own maximum, so the factors that this returns may be above one. `tops`
    /// are the true maxima, and [`Self::return_to`] them ends a piece.
    #[inline(always)]
    pub fn move_to_tile<const STEPS: usize>(
        &mut self,
        tile: &Fragment<STEPS>,
        scales: [f32; 2],
        tops: &mut [f32; 2],
    ) -> [f32; 2] {
        let mut factors = [0.0; 2];
        for half in 0..2 {
            let largest = across_quad(tile.reduce(half, max), max) * scales[half];
            tops[half] = max(tops[half], largest);
            factors[half] = self.0[half].move_to(max(largest, tops[half] - DEEPEST_MAXIMUM));
        }
        factors
    }

    /// The second half of any step.
    #[inline(always)]
    pub fn weigh_tile<V: Variant, const STEPS: usize>(
        &mut self,
        tile: &Fragment<STEPS>,
        scales: [f32; 2],
    ) -> Fragment<STEPS> {
        let (mut tile, mut scales, mut maxima) =
            (Fragment(tile.0), scales, self.0.map(|row| row.max));
        if V::SCORES == Scores::Plain && warp::any(self.is_past_quick_range()) {
            cold_path();
            tile = tile.map(|half, product| product * scales[half] - maxima[half]);
            (scales, maxima) = ([1.0; 2], [0.0; 2]);
        }
        let (weights, sums) = weigh(&tile, |half, product| match V::SCORES {
            Scores::Full => self.0[half].weight(product * scales[half], V::WEIGHT_EXPONENT),
            Scores::Plain => quick_weight(product, scales[half], maxima[half], V::WEIGHT_EXPONENT),
        });
        self.add(sums);
        weights
    }

    /// Goes back to the true maxima. Returns each row's factor for the sums.
    #[inline(always)]
    pub fn return_to(&mut self, tops: [f32; 2]) -> [f32; 2] {
        [self.0[0].move_to(tops[0]), self.0[1].move_to(tops[1])]
    }

    /// The scores must stay for a second try, so the weights are packed at once.
    #[inline(always)]
    fn attempt<V: Variant, const STEPS: usize>(
        &self,
        tile: &Fragment<STEPS>,
        scale: f32,
        allowed: bool,
    ) -> Attempt<STEPS> {
        let (weights, sums) = weigh(tile, |half, product| {
            quick_weight(product, scale, self.0[half].max, V::WEIGHT_EXPONENT)
        });
        let weights = weights.pack::<V::Element>();
        let limit = (1 << (V::WEIGHT_EXPONENT + HEADROOM_EXPONENT)) as f32;
        let will_do =
            !warp::any(!allowed | self.is_past_quick_range() | (max(sums[0], sums[1]) > limit));
        Attempt { weights, sums, will_do }
    }

    /// So is a row that has seen no key yet.
    #[inline(always)]
    fn is_past_quick_range(&self) -> bool {
        max(self.0[0].max.abs(), self.0[1].max.abs()) > QUICK_RANGE
    }

    #[inline(always)]
    fn raise(&mut self, largest: [f32; 2], slack: f32) -> Factors {
        // Beside a large score, the slack itself would be rounded away.
        let is_too_low = |half: usize| match slack {
            0.0 => largest[half] > self.0[half].max,
            _ => largest[half] - self.0[half].max > slack,
        };
        if !warp::any(is_too_low(0) | is_too_low(1)) {
            return None;
        }
        let largest = [across_quad(largest[0], max), across_quad(largest[1], max)];
        Some([self.0[0].raise(largest[0]), self.0[1].raise(largest[1])])
    }

    #[inline(always)]
    fn add(&mut self, sums: [f32; 2]) {
        self.0[0].sum += sums[0];
        self.0[1].sum += sums[1];
    }

    /// Makes both rows NaN unless the input `is_valid`.
    #[inline(always)]
    pub fn spoil_unless(&mut self, is_valid: bool) {
        self.0 = self.0.map(|mass| mass.or_nan(is_valid));
    }

    /// The mass of each whole row, to go with sums that are [settled](scales::settle).
    #[inline(always)]
    pub fn total<V: Variant>(mut self) -> [Mass; 2] {
        for mass in &mut self.0 {
            mass.sum = across_quad(mass.sum, |a, b| a + b) * scales::of_weights::<V>();
        }
        self.0
    }
}

/// The weight of the score `product * scale` under a maximum within [`QUICK_RANGE`], for one instruction
/// beside the exponential. It multiplies before it subtracts, so its error grows with the maximum.
#[inline(always)]
fn quick_weight(product: f32, scale: f32, max: f32, exponent: u32) -> f32 {
    exp2(fma(product, scale * LOG2_E, fma(max, -LOG2_E, exponent as f32)))
}

/// Each `weight(half, score)`, and this thread's sum of them for each row.
#[inline(always)]
fn weigh<const STEPS: usize>(
    tile: &Fragment<STEPS>,
    weight: impl Fn(usize, f32) -> f32,
) -> (Fragment<STEPS>, [f32; 2]) {
    // One chain for each row makes ptxas add between the exponentials. Adding to -0 is free.
    let mut sums = [-0.0; 2];
    let weights = tile.map(
        #[inline(always)]
        |half, score| {
            let weight = weight(half, score);
            sums[half] += weight;
            weight
        },
    );
    (weights, sums)
}

/// Applies the factors of a [`Softmax::step`].
#[inline(always)]
pub fn rescale<const STEPS: usize>(sums: &mut Fragment<STEPS>, factors: Factors) {
    if let Some(factors) = factors {
        for half in 0..2 {
            sums.update(half, |sum, _| sum * factors[half]);
        }
    }
}
