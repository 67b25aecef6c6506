//! Random cases: a shape, and layers that each vary one more aspect of it.

mod layers;
mod per_score;
mod shapes;

use proptest::prelude::*;

use crate::case::Case;
pub use layers::*;
pub use per_score::{biased, bit_masked, sometimes_biased_or_masked};
pub use shapes::length;

pub type Cases = BoxedStrategy<Case>;

/// Varies one aspect of its cases.
pub type Layer = fn(Cases) -> Cases;

/// Every layer, for cases in which all options meet.
pub const EVERY_LAYER: &[Layer] = &[
    sometimes_packed,
    any_storage,
    bounded,
    strided,
    masked,
    scored,
    sometimes_biased_or_masked,
    split,
    patterned,
    any_statistics,
];

/// Those that leave long queries to a prefill kernel.
pub const EVERY_PREFILL_LAYER: &[Layer] = &[
    sometimes_packed,
    prefill_storage,
    bounded,
    strided,
    masked,
    scored,
    sometimes_biased_or_masked,
    patterned,
    any_statistics,
];

/// Random shapes of up to 16 queries, under the given layers.
pub fn cases(layers: &[Layer]) -> Cases {
    layers.iter().fold(shapes::decode(), |cases, layer| layer(cases))
}

/// Random shapes that Hopper gives to a prefill kernel, under the given layers.
pub fn prefill_cases(layers: &[Layer]) -> Cases {
    layers.iter().fold(shapes::prefill(), |cases, layer| layer(cases))
}
