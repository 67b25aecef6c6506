//! Random cases against the reference: one aspect at a time, so that a failure points somewhere,
//! and then all together.

use anyhow::Result;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::case::Case;
use crate::harness::Harness;
use crate::strategies::{
    EVERY_LAYER, any_statistics, any_storage, biased, bit_masked, bounded, cases, masked, packed,
    paged, patterned, scored, split, strided, transposed_v,
};

checks! { "random":
    shapes,
    page_tables,
    transposed_values,
    strides,
    masks,
    score_options,
    splits,
    data_patterns,
    packed_queries,
    biases,
    bit_masks,
    row_statistics,
    all_options_together,
    many_short_sequences,
}

fn shapes(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[]))
}

fn page_tables(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[paged]))
}

fn transposed_values(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[transposed_v, strided]))
}

fn strides(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[any_storage, strided]))
}

fn masks(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[any_storage, masked, patterned]))
}

fn score_options(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[scored, patterned]))
}

fn splits(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[masked, split]))
}

fn data_patterns(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[patterned]))
}

fn packed_queries(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[packed, any_storage, strided, masked, split]))
}

fn biases(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[bounded, masked, biased, split]))
}

fn bit_masks(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[bounded, masked, bit_masked, split]))
}

fn row_statistics(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(&[scored, split, patterned, any_statistics]))
}

fn all_options_together(harness: &Harness) -> Result<()> {
    harness.verify_all(cases(EVERY_LAYER))
}

/// More sequences than a warp or a block has threads, many of them empty.
fn many_short_sequences(harness: &Harness) -> Result<()> {
    let length = prop_oneof![4 => Just(0), 8 => 1..70usize, 1 => 70..400usize];
    let batches = (cases(&[any_storage, masked, split]), vec(length, 1..300));
    harness.verify_all(batches.prop_map(|(case, lengths)| Case {
        q_len: case.q_len.min(2),
        kv_heads: 1,
        group: case.group.min(4),
        head_dim: 16,
        value_dim: 16,
        min_capacity: 0,
        lengths,
        ..case
    }))
}
