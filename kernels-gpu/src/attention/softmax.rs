//! The online softmax.
//!
//! The maximum in use may lag behind the true one by some slack. It is then seldom raised, and the
//! sums are seldom rescaled.

use core::f32::consts::{LN_2, LOG2_E};

use fmha_abi::{Params, Scores};

use super::element::Element;
use super::fragment::{Fragment, across_quad};
use crate::ptx::math::{exp2, fma, log2, max, min, reciprocal};
use crate::ptx::warp;
use crate::variant::Variant;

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
    fn weight_of_product<E: Element>(self, product: f32, scale: f32) -> f32 {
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

/// The running state of a thread's two rows. Each lane of a quad sums its own columns.
pub struct Softmax([Mass; 2]);

impl Softmax {
    /// Before the first tile.
    pub const START: Self = Self([Mass::NONE; 2]);

    /// Turns a tile's scores into weights; plain scores have yet to be scaled. If any maximum in the
    /// warp was raised, returns each row's factor for the sums so far.
    #[inline(always)]
    pub fn step<V: Variant, const STEPS: usize>(
        &mut self,
        p: &Params,
        tile: &mut Fragment<STEPS>,
    ) -> Option<[f32; 2]> {
        let plain = V::SCORES != Scores::Full;
        let scale = if plain { p.scale } else { 1.0 };
        let largest = [tile.reduce(0, max) * scale, tile.reduce(1, max) * scale];
        let mut factors = None;
        if warp::any(
            (largest[0] - self.0[0].max > p.slack) | (largest[1] - self.0[1].max > p.slack),
        ) {
            let largest = [across_quad(largest[0], max), across_quad(largest[1], max)];
            factors = Some([self.0[0].raise(largest[0]), self.0[1].raise(largest[1])]);
        }
        for (half, mass) in self.0.iter_mut().enumerate() {
            tile.update(half, |score, _| {
                if plain {
                    mass.weight_of_product::<V::Element>(score, scale)
                } else {
                    mass.weight::<V::Element>(score)
                }
            });
            mass.sum += tile.reduce(half, |a, b| a + b);
        }
        factors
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

/// Applies the factors of a [`Softmax::step`].
#[inline(always)]
pub fn rescale<const STEPS: usize>(sums: &mut Fragment<STEPS>, factors: Option<[f32; 2]>) {
    if let Some(factors) = factors {
        for half in 0..2 {
            sums.update(half, |sum, _| sum * factors[half]);
        }
    }
}
