//! Random cases: a shape, and layers that each vary one more aspect of it.

mod budget;
mod layers;
mod modes;
mod per_score;
mod shapes;
mod sparse;

use std::convert::identity;

use proptest::prelude::*;

use crate::case::Case;
pub use layers::*;
pub use modes::{over_an_e4m3_cache, sage_over_int8, sage_quantising, skipping, with_e4m3_queries};
pub use per_score::{biased, bit_masked, sometimes_biased_or_masked};
pub use shapes::length;

/// The widest V, and the widest K beside a transposed V.
const MAX_VALUE_DIM: usize = 512;
/// The most work in a case with wide heads, lists or a pool, in tiles.
const HEAVY_BUDGET: usize = 200;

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

/// Random shapes that go to a prefill kernel, under the given layers.
pub fn prefill_cases(layers: &[Layer]) -> Cases {
    layers.iter().fold(shapes::prefill(), |cases, layer| layer(cases))
}

/// Mostly decode, under the same layers.
pub fn some_of_them_long(layers: &[Layer]) -> Cases {
    prop_oneof![4 => split(cases(layers)), 1 => prefill_cases(layers)].boxed()
}

/// Few or many queries with heads wider than 256, under the given layers. Half have V in K.
pub fn wide_cases(layers: &[Layer]) -> Cases {
    heavy_cases(shapes::wide, layers, identity)
}

/// The same with heads of any width, and lists.
pub fn listed_cases(layers: &[Layer]) -> Cases {
    heavy_cases(shapes::sometimes_wide, layers, sparse::listed)
}

/// The same with a pool of compressed entries.
pub fn pooled_cases(layers: &[Layer]) -> Cases {
    heavy_cases(shapes::sometimes_wide, layers, sparse::pooled)
}

/// Any of those three.
pub fn wide_or_sparse_cases(layers: &[Layer]) -> Cases {
    prop_oneof![wide_cases(layers), listed_cases(layers), pooled_cases(layers)].boxed()
}

fn heavy_cases(first: Layer, layers: &[Layer], last: Layer) -> Cases {
    let shapes = first(prop_oneof![3 => shapes::decode(), 1 => shapes::short_prefill()].boxed());
    let cases = layers.iter().fold(shapes, |cases, layer| layer(cases));
    last(sparse::sometimes_in_keys(cases))
        .prop_map(|case| budget::within_budget(case, HEAVY_BUDGET))
        .boxed()
}
