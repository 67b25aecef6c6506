//! The online softmax.
//!
//! Finding a tile's maximum takes a third of the time, and soon changes little. So prefill first
//! tries the maximum that it has, and looks at the sum of the weights, which it needs anyway.

use core::f32::consts::{LN_2, LOG2_E};
use core::hint::cold_path;

use fmha_abi::{Params, Scores};

use super::element::Element;
use super::fragment::{Fragment, Packed, across_quad};
use crate::ptx::math::{exp2, fma, log2, max, min, reciprocal};
use crate::ptx::warp;
use crate::variant::Variant;

/// With an old maximum, a thread's weights may add up to 2 to this power times that of the maximum.
pub const HEADROOM_EXPONENT: u32 = 7;

/// Up to this maximum, [`Mass::quick_weight`] is as good as any.
const QUICK_RANGE: f32 = 256.0;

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
        let old = self.max;
        self.max = max(old, score);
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
    fn weight<E: Element>(self, score: f32) -> f32 {
        exp2(fma(score - self.max, LOG2_E, E::WEIGHT_EXPONENT as f32))
    }

    /// The weight of the score `product * scale`, for one instruction beside the exponential. The
    /// shift's rounding grows with the maximum, which limits the range.
    #[inline(always)]
    fn quick_weight<E: Element>(self, product: f32, scale: f32) -> f32 {
        let shift = min(fma(self.max, -LOG2_E, E::WEIGHT_EXPONENT as f32), f32::MAX);
        exp2(fma(product, scale * LOG2_E, shift))
    }

    /// Adds the sink. Returns the factor from weighted sums to the output, and the mass with the
    /// maximum's weight as one.
    #[inline(always)]
    pub fn close<E: Element>(mut self, sink: f32) -> (f32, Self) {
        let factor = self.raise(sink);
        self.sum += self.weight::<E>(sink);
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

/// The running state of a thread's two rows. Each lane of a quad sums its own columns.
pub struct Softmax([Mass; 2]);

impl Softmax {
    /// Before the first tile.
    pub const START: Self = Self([Mass::NONE; 2]);

    /// Weighs a tile's scores. Plain ones have yet to be scaled.
    #[inline(always)]
    pub fn step<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &Fragment<STEPS>,
    ) -> (Fragment<STEPS>, Factors) {
        let factors = self.raise::<V, _>(p, tile);
        let (weights, sums) = weigh(tile, |half, score| match V::SCORES {
            Scores::Full => self.0[half].weight::<V::Element>(score),
            Scores::Plain => self.0[half].quick_weight::<V::Element>(score, p.scale),
        });
        self.add(sums);
        (weights, factors)
    }

    /// [`Self::step`], but it keeps the maxima unless a weight might then be too large. The scores
    /// must stay for a second try, so the weights are packed at once.
    #[inline(always)]
    pub fn lazy_step<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &Fragment<STEPS>,
    ) -> (Packed<STEPS>, Factors) {
        if p.lazy_maximum != 0 {
            let (weights, sums) = weigh(tile, |half, score| {
                self.0[half].quick_weight::<V::Element>(score, pending_scale::<V>(p))
            });
            let weights = weights.pack::<V::Element>();
            let too_far = V::SCORES == Scores::Full
                && max(self.0[0].max.abs(), self.0[1].max.abs()) > QUICK_RANGE;
            let limit = (1 << (V::Element::WEIGHT_EXPONENT + HEADROOM_EXPONENT)) as f32;
            if !warp::any(too_far | (max(sums[0], sums[1]) > limit)) {
                self.add(sums);
                return (weights, None);
            }
        }
        cold_path();
        let (weights, factors) = self.step::<V, _>(p, tile);
        (weights.pack::<V::Element>(), factors)
    }

    #[inline(always)]
    fn raise<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &Fragment<STEPS>,
    ) -> Factors {
        let scale = pending_scale::<V>(p);
        let largest = [tile.reduce(0, max) * scale, tile.reduce(1, max) * scale];
        if !warp::any((largest[0] > self.0[0].max) | (largest[1] > self.0[1].max)) {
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

    /// The mass of each whole row.
    #[inline(always)]
    pub fn total(mut self) -> [Mass; 2] {
        for mass in &mut self.0 {
            mass.sum = across_quad(mass.sum, |a, b| a + b);
        }
        self.0
    }
}

/// The factor that the scorer has left for the softmax to apply.
#[inline(always)]
fn pending_scale<V: Variant>(p: &Params) -> f32 {
    match V::SCORES {
        Scores::Plain => p.scale,
        Scores::Full => 1.0,
    }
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
