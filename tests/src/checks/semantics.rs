//! Small inputs with known answers. Most are faults that some attention library once shipped.

use anyhow::{Context, Result, ensure};
use fmha::{Align, Splits, Strides};

use crate::case::{Case, Placement, Placements, Rules, Scores, Sinks, Storage, Values};
use crate::harness::{Harness, describe};
use crate::outputs::{Outputs, Row};

checks! { "semantics":
    rows_that_see_nothing,
    no_keys_at_all,
    empty_batch_and_no_queries,
    nan_in_unused_slots,
    stale_shared_memory_in_a_tail_tile,
    q_is_not_assumed_packed,
    uneven_group_sizes,
    window_is_not_off_by_one,
    chunk_and_prefix_keep_the_right_keys,
    causal_holds_on_every_path,
    empty_tiles_do_not_hang,
    sink_counts_once_across_splits,
    sink_is_the_lse_of_an_empty_row,
    lse_is_a_natural_log,
}

/// Equal weights on `V[j] = j`: the output is the mean of the visible positions.
fn mean_position(keys: usize, rules: Rules) -> Case {
    Case {
        scores: Scores::Equal,
        values: Values::Index,
        rules,
        lengths: vec![keys],
        ..Case::default()
    }
}

/// Runs a case on each kind of cache, with few rows and with many.
fn on_each_storage(
    harness: &Harness,
    case: &Case,
    expect: impl Fn(&Outputs) -> Result<()>,
) -> Result<()> {
    let cases = Storage::EACH.map(|storage| Case { storage, ..case.clone() });
    let mut cases = cases.into_iter().flat_map(Case::narrow_and_wide);
    cases.try_for_each(|case| expect(&harness.verify(&case)?).with_context(|| describe(&case)))
}

fn rows_that_see_nothing(harness: &Harness) -> Result<()> {
    let case = Case { q_len: 34, rules: Rules::causal(), lengths: vec![1], ..Case::default() };
    on_each_storage(harness, &case, |outputs| {
        let mut blind = outputs.rows().filter(|row| row.at[1] < 33);
        blind.try_for_each(|row| outputs.expect_empty(row, f32::NEG_INFINITY))
    })
}

/// With no capacity the cache has no memory either, and so no tensor map.
fn no_keys_at_all(harness: &Harness) -> Result<()> {
    [0, 128].into_iter().try_for_each(|min_capacity| {
        let case = Case { min_capacity, lengths: vec![0, 0], ..Case::default() };
        on_each_storage(harness, &case, |outputs| {
            outputs.rows().try_for_each(|row| outputs.expect_empty(row, f32::NEG_INFINITY))
        })
    })
}

/// Such a run succeeds and writes nothing.
fn empty_batch_and_no_queries(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        harness.verify(&Case { storage, lengths: vec![], ..Case::default() })?;
        harness.verify(&Case { storage, q_len: 0, ..Case::default() })?;
    }
    Ok(())
}

fn nan_in_unused_slots(harness: &Harness) -> Result<()> {
    let lengths = vec![32, 64, 96, 48];
    let case = Case { min_capacity: 128, values: Values::Ones, lengths, ..Case::of_dim(128) };
    on_each_storage(harness, &case, |outputs| outputs.expect_all(1.0))
}

/// The emulator's shared memory starts as NaN. On a GPU, earlier runs' unused slots leave it so.
fn stale_shared_memory_in_a_tail_tile(harness: &Harness) -> Result<()> {
    let case = Case { q_len: 1001, group: 1, lengths: vec![503], ..Case::of_dim(128) };
    for storage in Storage::EACH {
        harness.verify(&Case {
            storage,
            min_capacity: 512,
            lengths: vec![1; 8],
            ..Case::of_dim(128)
        })?;
        harness.verify(&Case { storage, ..case.clone() })?;
    }
    Ok(())
}

/// Q is a slice of a stacked QKV tensor.
fn q_is_not_assumed_packed(harness: &Harness) -> Result<()> {
    let q = Some(Placement { gaps: [0, 256, 0], ..Placement::CONTIGUOUS });
    let placements = Placements { q, ..Placements::default() };
    let case = Case { kv_heads: 8, placements, lengths: vec![40; 4], ..Case::of_dim(128) };
    ensure!(case.problem().q_strides() == Strides::new(6144, 6144, 128));
    harness.verify(&case).map(drop)
}

fn uneven_group_sizes(harness: &Harness) -> Result<()> {
    for (heads, kv_heads) in [(28, 4), (40, 8), (48, 8), (71, 1), (128, 1), (130, 2)] {
        for q_len in [1, 5] {
            let (group, lengths) = (heads / kv_heads, vec![130, 17]);
            harness.verify(&Case { q_len, kv_heads, group, lengths, ..Case::of_dim(128) })?;
        }
    }
    Ok(())
}

fn window_is_not_off_by_one(harness: &Harness) -> Result<()> {
    let left = Rules { left: Some(3), ..Rules::default() };
    on_each_storage(harness, &mean_position(8, left), |outputs| outputs.expect_all(5.5))?;
    let right = Rules { right: Some(3), align: Align::TopLeft, ..Rules::default() };
    on_each_storage(harness, &mean_position(8, right), |outputs| outputs.expect_all(1.5))
}

fn chunk_and_prefix_keep_the_right_keys(harness: &Harness) -> Result<()> {
    // Keys 8 and 9.
    let chunk = Rules { chunk: Some(4), ..Rules::default() };
    on_each_storage(harness, &mean_position(10, chunk), |outputs| outputs.expect_all(8.5))?;
    // Keys 0 and 1 as well, whether the chunk or a window hides the rest.
    for rules in [chunk, Rules { left: Some(1), ..Rules::default() }] {
        let case = mean_position(10, Rules { prefix: 2, ..rules });
        on_each_storage(harness, &case, |outputs| outputs.expect_all(4.5))?;
    }
    Ok(())
}

fn causal_holds_on_every_path(harness: &Harness) -> Result<()> {
    for (align, first_position) in [(Align::BottomRight, 126), (Align::TopLeft, 0)] {
        for splits in [Splits::Balanced, Splits::Fixed(2), Splits::BatchInvariant] {
            let rules = Rules { align, ..Rules::causal() };
            let case = Case { q_len: 4, splits, ..mean_position(130, rules) };
            on_each_storage(harness, &case, |outputs| {
                let mean = |row: Row<'_>| (first_position + row.at[1]) as f32 / 2.0;
                outputs.rows().try_for_each(|row| outputs.expect_row(row, mean(row)))
            })?;
        }
    }
    Ok(())
}

/// Whole blocks of rows, and whole splits, have no key to read.
fn empty_tiles_do_not_hang(harness: &Harness) -> Result<()> {
    let case = Case { q_len: 16, group: 8, lengths: vec![1743, 0, 1559, 3], ..Case::default() };
    for align in [Align::BottomRight, Align::TopLeft] {
        for splits in [Splits::Balanced, Splits::Fixed(128)] {
            let rules = Rules { align, ..Rules::causal() };
            harness.verify(&Case { rules, splits, ..case.clone() })?;
        }
    }
    Ok(())
}

fn sink_counts_once_across_splits(harness: &Harness) -> Result<()> {
    let case = Case {
        q_len: 4,
        scores: Scores::Equal,
        values: Values::Ones,
        sinks: Some(Sinks::Constant(4096f32.ln())),
        lengths: vec![4096],
        ..Case::default()
    };
    let fixed = [1, 3, 16].map(Splits::Fixed);
    for splits in fixed.into_iter().chain([Splits::Balanced, Splits::BatchInvariant]) {
        harness.verify(&Case { splits, ..case.clone() })?.expect_all(0.5)?;
    }
    Ok(())
}

/// A sink of zero is a real one, and the scale does not touch it.
fn sink_is_the_lse_of_an_empty_row(harness: &Harness) -> Result<()> {
    for sink in [0.0, -3.5] {
        let sinks = Some(Sinks::Constant(sink));
        let outputs = harness.verify(&Case { sinks, lengths: vec![0, 90], ..Case::default() })?;
        outputs.sequence(0).try_for_each(|row| outputs.expect_empty(row, sink))?;
    }
    Ok(())
}

fn lse_is_a_natural_log(harness: &Harness) -> Result<()> {
    let outputs = harness.verify(&mean_position(8, Rules::default()))?;
    for lse in outputs.rows().map(|row| row.lse) {
        ensure!(lse.is_some_and(|lse| (lse - 2.0794).abs() < 1e-4), "the LSE is {lse:?}, not ln 8");
    }
    Ok(())
}
