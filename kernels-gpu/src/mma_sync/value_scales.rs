//! Applies the scale of each token of V to its weight, which spares a product for each of its values.
//!
//! Those weights must fit f16 whatever the scales are. So each row counts O in units of its largest so far, as the
//! softmax counts P in units of its own.

use core::array::from_fn;

use super::OwnKeys;
use crate::arch::math::{max, max_magnitude, reciprocal};
use crate::arch::warp;
use crate::attention::softmax::Rescale;
use crate::tile::{self, Fragment, quad_reduce};

/// What a row's largest weight becomes.
const TOP: f32 = (1 << 15) as f32;

/// The largest weight of each of a thread's two rows.
pub struct ValueScales([f32; 2]);

impl ValueScales {
    /// Before the first tile. `TOP` over this is finite.
    pub const START: Self = Self([TOP * f32::MIN_POSITIVE; 2]);

    /// Takes what a softmax step gives for these `keys`. Gives their weights, and the factors for O.
    pub fn weigh<const S: usize>(
        &mut self,
        (mut p, Rescale(factors)): (Fragment<S>, Rescale),
        keys: OwnKeys,
    ) -> (Fragment<S>, Rescale) {
        for r in 0..2 {
            p.update(r, |p, offset| {
                p * warp::f32_from_lane(keys.scale, tile::first_column() + offset)
            });
        }
        let largest: [_; 2] = from_fn(|r| p.reduce(r, max_magnitude));
        let mut rescale = Rescale(None);
        if factors.is_some() || warp::any((largest[0] > self.0[0]) | (largest[1] > self.0[1])) {
            rescale = Rescale(Some(from_fn(|r| {
                let old = self.0[r] * factors.map_or(1.0, |factors| factors[r]);
                self.0[r] = max(max(old, Self::START.0[r]), quad_reduce(largest[r], max));
                if old == self.0[r] { 1.0 } else { old * reciprocal(self.0[r]) }
            })));
        }
        let units = self.0.map(|largest| TOP * reciprocal(largest));
        (p.map(|r, weight| weight * units[r]), rescale)
    }

    /// Takes O out of those units.
    pub fn finish<const O: usize>(self, o: Fragment<O>) -> Fragment<O> {
        o.map(|r, value| value * (self.0[r] / TOP))
    }
}
