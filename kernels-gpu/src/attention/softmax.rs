//! The online softmax.
//!
//! Scores stay in natural units, and the maximum is subtracted before anything multiplies them.
//! Folding log2(e) into the scale would save an instruction, and fail for scores past 1e7 or so.

use core::f32::consts::{LN_2, LOG2_E};

use super::element::Element;
use super::fragment::{Fragment, across_quad};
use crate::ptx::math::{exp2, fma, log2, max, reciprocal};
use crate::ptx::warp;

/// What the keys seen so far add up to, for one row.
#[derive(Clone, Copy)]
pub struct Mass {
    /// The largest score.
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

    #[inline(always)]
    fn weight<E: Element>(self, score: f32) -> f32 {
        exp2(fma(score - self.max, LOG2_E, E::WEIGHT_EXPONENT as f32))
    }

    /// Adds the sink. Returns the factor from weighted sums to the output, and the LSE.
    #[inline(always)]
    pub fn close<E: Element>(mut self, sink: f32) -> (f32, f32) {
        let factor = self.raise(sink);
        let total = self.sum + self.weight::<E>(sink);
        let lse = fma(log2(total) - E::WEIGHT_EXPONENT as f32, LN_2, self.max);
        (if total == 0.0 { 0.0 } else { factor * reciprocal(total) }, lse)
    }
}

/// The running state of a thread's two rows. Each lane of a quad sums its own columns.
pub struct Softmax([Mass; 2]);

impl Softmax {
    /// Before the first tile.
    pub const START: Self = Self([Mass::NONE; 2]);

    /// Turns a tile's scores into weights. If any maximum in the warp grew, which soon becomes rare,
    /// returns each row's factor for the sums so far.
    #[inline(always)]
    pub fn step<E: Element, const STEPS: usize>(
        &mut self,
        tile: &mut Fragment<STEPS>,
    ) -> Option<[f32; 2]> {
        let largest = [tile.reduce(0, max), tile.reduce(1, max)];
        let mut factors = None;
        if warp::any((largest[0] > self.0[0].max) | (largest[1] > self.0[1].max)) {
            let largest = [across_quad(largest[0], max), across_quad(largest[1], max)];
            factors = Some([self.0[0].raise(largest[0]), self.0[1].raise(largest[1])]);
        }
        for (half, mass) in self.0.iter_mut().enumerate() {
            tile.update(half, |score, _| mass.weight::<E>(score));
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
