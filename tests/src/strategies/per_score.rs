//! Layers that add a bias or a mask. They come after those that set the plan's bounds.

use fmha::{BiasType, DType};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::Cases;
use super::budget::{self, work};
use crate::case::{Bias, BiasPattern, Case, Mask, MaskPattern, ScoreLayout};

/// The most entries in a bias, or bits in a mask, unless one head of one sequence has more.
const MAX_ENTRIES: usize = 1 << 20;

fn layout() -> impl Strategy<Value = ScoreLayout> {
    let broadcast = [0.3; 3].map(prop::bool::weighted);
    (broadcast, option::weighted(0.7, 0..4usize))
        .prop_map(|(broadcast, skew)| ScoreLayout { broadcast, skew })
}

fn bias() -> impl Strategy<Value = Bias> {
    use BiasPattern::{Hidden, Holes, Lowest, Normal};
    let kind = prop_oneof![3 => Just(BiasType::F32), 2 => Just(BiasType::Output)];
    (kind, select(&[Normal, Holes, Hidden, Lowest][..]), layout())
        .prop_map(|(kind, pattern, layout)| Bias { kind, pattern, layout })
}

fn mask() -> impl Strategy<Value = Mask> {
    use MaskPattern::{Blocks, Documents, DraftTree, Hidden, OneIn, OneRowIn};
    let patterns = &[
        OneIn(2),
        OneIn(100),
        Hidden,
        OneRowIn(3),
        OneRowIn(100),
        DraftTree,
        Documents(64),
        Blocks(150),
    ];
    (select(&patterns[..]), layout()).prop_map(|(pattern, layout)| Mask { pattern, layout })
}

/// Kernels for dims over 128 have tiles of their own, and the fewest registers to spare for a bias or
/// a mask. So half of the narrower cases are widened, and give up keys to pay for it.
fn often_over_128(cases: Cases) -> Cases {
    (cases, option::of(select(&[136, 192, 200, 256][..])))
        .prop_map(|(case, dim)| match dim {
            Some(dim) if case.head_dim.max(case.value_dim) <= 128 => {
                let budget = work(&case);
                budget::within_budget(case.with_dim(dim), budget)
            }
            _ => case,
        })
        .boxed()
}

/// Broadcasts the heads, and then the batch, until the tensor is small enough.
fn within_budget(case: &Case, mut layout: ScoreLayout) -> ScoreLayout {
    for axis in [1, 0] {
        let extents = case.query_extents().into_iter().zip(layout.broadcast);
        let rows: usize = extents.map(|(extent, shared)| if shared { 1 } else { extent }).product();
        layout.broadcast[axis] |= rows * case.max_kv_len() > MAX_ENTRIES;
    }
    layout
}

fn with_bias(case: Case, bias: Option<Bias>) -> Case {
    let bias = bias.map(|bias| {
        // Next to -65504, f32 keeps too little of a score for the accuracy rule of f16. The other
        // types' lowest values swallow the score whole, as they do in f64.
        let blurs_scores = bias.pattern == BiasPattern::Lowest && case.dtype == DType::F16;
        let kind = if blurs_scores { BiasType::F32 } else { bias.kind };
        Bias { kind, layout: within_budget(&case, bias.layout), ..bias }
    });
    Case { bias, ..case }
}

fn with_mask(case: Case, mask: Option<Mask>) -> Case {
    let mask = mask.map(|mask| Mask { layout: within_budget(&case, mask.layout), ..mask });
    Case { mask, ..case }
}

pub fn biased(cases: Cases) -> Cases {
    (often_over_128(cases), bias()).prop_map(|(case, bias)| with_bias(case, Some(bias))).boxed()
}

pub fn bit_masked(cases: Cases) -> Cases {
    (often_over_128(cases), mask()).prop_map(|(case, mask)| with_mask(case, Some(mask))).boxed()
}

pub fn sometimes_biased_or_masked(cases: Cases) -> Cases {
    let both = (often_over_128(cases.clone()), bias(), mask())
        .prop_map(|(case, bias, mask)| with_mask(with_bias(case, Some(bias)), Some(mask)));
    prop_oneof![2 => cases.clone(), 1 => biased(cases.clone()), 1 => bit_masked(cases), 1 => both]
        .boxed()
}
