//! Random cases in each mode, with all options together: decode, prefill, and wide or sparse.

use anyhow::Result;
use proptest::prelude::*;

use crate::harness::Harness;
use crate::strategies::{
    Cases, EVERY_LAYER, EVERY_PREFILL_LAYER, Layer, any_statistics, bounded, cases, masked,
    over_an_e4m3_cache, patterned, prefill_cases, prefill_storage, sage_over_int8, sage_quantising,
    skipping, sometimes_packed, strided, wide_or_sparse_cases, with_e4m3_queries,
};

checks! { "modes_random":
    e4m3_cache_in_decode,
    e4m3_cache_in_prefill,
    e4m3_cache_when_wide_or_sparse,
    e4m3_queries_with_plain_scores,
    e4m3_queries_on_any_kernel,
    sage_with_given_scales: Hopper,
    sage_with_its_own_scales: Hopper,
    skip_softmax_with_plain_scores: NotPortable,
    skip_softmax_on_any_kernel: NotPortable,
}

/// With no score option, which would choose another kernel.
fn plain_prefills() -> Cases {
    let layers: &[Layer] =
        &[sometimes_packed, prefill_storage, bounded, strided, masked, patterned, any_statistics];
    prefill_cases(layers)
}

fn narrow_and_dense() -> Cases {
    prop_oneof![1 => cases(EVERY_LAYER), 2 => prefill_cases(EVERY_LAYER)].boxed()
}

fn of_any_kind() -> Cases {
    prop_oneof![2 => narrow_and_dense(), 1 => wide_or_sparse_cases(EVERY_LAYER)].boxed()
}

fn e4m3_cache_in_decode(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(over_an_e4m3_cache(cases(EVERY_LAYER)))
}

fn e4m3_cache_in_prefill(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(over_an_e4m3_cache(prefill_cases(EVERY_PREFILL_LAYER)))
}

fn e4m3_cache_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(over_an_e4m3_cache(wide_or_sparse_cases(EVERY_LAYER)))
}

fn e4m3_queries_with_plain_scores(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(with_e4m3_queries(plain_prefills()))
}

fn e4m3_queries_on_any_kernel(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(with_e4m3_queries(of_any_kind()))
}

fn sage_with_given_scales(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(sage_over_int8(narrow_and_dense()))
}

fn sage_with_its_own_scales(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(sage_quantising(narrow_and_dense()))
}

fn skip_softmax_with_plain_scores(harness: &Harness) -> Result<()> {
    harness.verify_all_heavy(skipping(plain_prefills()))
}

fn skip_softmax_on_any_kernel(harness: &Harness) -> Result<()> {
    let cases = prop_oneof![
        4 => of_any_kind(),
        1 => over_an_e4m3_cache(of_any_kind()),
        1 => with_e4m3_queries(of_any_kind()),
    ];
    harness.verify_all_heavy(skipping(cases.boxed()))
}
