//! Faults that some attention library once shipped, as they would show with long queries.

use anyhow::{Context, Result, ensure};
use fmha::{Align, DType, Splits};

use crate::case::{Case, Packing, Padding, Rules, Scores, Sinks, Storage, Values};
use crate::harness::{Harness, describe};
use crate::outputs::{Outputs, Row};

checks! { "prefill_semantics":
    rows_that_see_nothing,
    nan_in_unused_slots,
    stale_shared_memory_in_a_tail_tile,
    nothing_past_the_page_table,
    q_is_not_assumed_packed,
    uneven_group_sizes,
    window_is_not_off_by_one,
    sink_counts_once,
    empty_tiles_do_not_hang,
    lse_is_a_natural_log,
    causal_holds_for_packed_sequences,
    a_device_scale_is_not_ignored,
}

/// Equal weights on `V[j] = j`: the output is the mean of the visible positions.
fn mean_position(case: Case) -> Case {
    Case { dtype: DType::F16, scores: Scores::Equal, values: Values::Index, ..case }
}

/// Runs a case on each kind of cache.
fn on_each_storage(
    harness: &Harness,
    case: &Case,
    expect: impl Fn(&Outputs, Row<'_>) -> Result<()>,
) -> Result<()> {
    Storage::EACH_FOR_PREFILL.into_iter().try_for_each(|storage| {
        let case = Case { storage, ..case.clone() };
        let outputs = harness.verify_prefill(&case)?;
        outputs.rows().try_for_each(|row| expect(&outputs, row)).with_context(|| describe(&case))
    })
}

fn rows_that_see_nothing(harness: &Harness) -> Result<()> {
    let case = Case { group: 4, rules: Rules::causal(), ..Case::prefill(34, 1) };
    on_each_storage(harness, &Case { values: Values::Ones, ..case }, |outputs, row| match row.at {
        [_, 33, _] => outputs.expect_row(row, 1.0),
        _ => outputs.expect_empty(row, f32::NEG_INFINITY),
    })
}

fn nan_in_unused_slots(harness: &Harness) -> Result<()> {
    let (scores, values, lengths) = (Scores::Equal, Values::Ones, vec![32, 64, 96, 48]);
    let case = Case { min_capacity: 128, scores, values, lengths, ..Case::prefill(70, 0) };
    on_each_storage(harness, &case.with_dim(128), |outputs, row| outputs.expect_row(row, 1.0))
}

/// The emulator's shared memory starts as NaN. On a GPU, earlier runs' unused slots leave it so.
fn stale_shared_memory_in_a_tail_tile(harness: &Harness) -> Result<()> {
    for storage in [Storage::Dense, Storage::paged(16)] {
        let spoiler = Case { min_capacity: 512, lengths: vec![1; 8], ..Case::prefill(65, 0) };
        for case in [spoiler, Case::prefill(1001, 503)] {
            harness.verify_prefill(&Case { storage, ..case.with_dim(128) })?;
        }
    }
    Ok(())
}

/// The table's allocation ends at its second entry. On a GPU it takes compute-sanitizer to notice.
fn nothing_past_the_page_table(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), group: 4, ..Case::prefill(17, 17) };
    ensure!(case.problem().sizes()?.page_table == 2);
    harness.verify_prefill(&case).map(drop)
}

/// Packed tokens of 32 heads are slices of a stacked QKV tensor.
fn q_is_not_assumed_packed(harness: &Harness) -> Result<()> {
    let case = Case { kv_heads: 8, group: 4, storage: Storage::PACKED, ..Case::prefill(0, 0) };
    let case = case.with_dim(128).with_packed(&[(4, 4), (20, 20)]).stacked();
    ensure!(case.problem().q_strides().token == 6144);
    harness.verify_prefill(&case).map(drop)
}

fn uneven_group_sizes(harness: &Harness) -> Result<()> {
    for (heads, kv_heads) in [(28, 4), (40, 8), (48, 8)] {
        let case = Case { kv_heads, group: heads / kv_heads, ..Case::prefill(30, 40) };
        harness.verify_prefill(&Case { rules: Rules::causal(), ..case.with_dim(128) })?;
    }
    Ok(())
}

/// At position 7, the mean is 5.5.
fn window_is_not_off_by_one(harness: &Harness) -> Result<()> {
    let rules = Rules { left: Some(3), ..Rules::causal() };
    let case = mean_position(Case { rules, ..Case::prefill(400, 400) });
    on_each_storage(harness, &case, |outputs, row| {
        let position = row.at[1];
        outputs.expect_row(row, (position.saturating_sub(3) + position) as f32 / 2.0)
    })
}

/// Whichever kernel the splits lead to.
fn sink_counts_once(harness: &Harness) -> Result<()> {
    let case = Case {
        scores: Scores::Equal,
        values: Values::Ones,
        sinks: Some(Sinks::Constant(4096f32.ln())),
        ..Case::prefill(70, 4096)
    };
    harness.verify_prefill(&case)?.expect_all(0.5)?;
    for splits in [Splits::Fixed(3), Splits::Fixed(16), Splits::Balanced] {
        harness.verify(&Case { splits, ..case.clone() })?.expect_all(0.5)?;
    }
    Ok(())
}

/// `cu_seqlens` is 0, 1743, 3302, so the second sequence lacks the last blocks that the bound allows.
fn empty_tiles_do_not_hang(harness: &Harness) -> Result<()> {
    let case = Case {
        packing: Some(Packing { counts: vec![1743, 1559], padding: Padding::NONE }),
        storage: Storage::Packed(Padding::NONE),
        rules: Rules::causal(),
        lengths: vec![1743, 1559],
        ..Case::prefill(1743, 0).with_dim(8)
    };
    harness.verify_prefill(&case).map(drop)
}

fn lse_is_a_natural_log(harness: &Harness) -> Result<()> {
    on_each_storage(harness, &mean_position(Case::prefill(70, 8)), |_, Row { lse, .. }| {
        ensure!(lse.is_some_and(|lse| (lse - 2.0794).abs() < 1e-4), "the LSE is {lse:?}, not ln 8");
        Ok(())
    })
}

/// Each sequence counts positions from its own lengths, and not from the bounds.
fn causal_holds_for_packed_sequences(harness: &Harness) -> Result<()> {
    let sequences = [(150, 150), (1, 90), (0, 30), (70, 200), (5, 5)];
    for align in [Align::BottomRight, Align::TopLeft] {
        let case = Case { rules: Rules { align, ..Rules::causal() }, ..Case::prefill(0, 0) };
        on_each_storage(harness, &mean_position(case.with_packed(&sequences)), |outputs, row| {
            let (queries, keys) = sequences[row.at[0]];
            let first = if align == Align::TopLeft { 0 } else { keys - queries };
            outputs.expect_row(row, (first + row.at[1]) as f32 / 2.0)
        })?;
    }
    Ok(())
}

fn a_device_scale_is_not_ignored(harness: &Harness) -> Result<()> {
    let case = Case { device_scale: true, rules: Rules::causal(), ..Case::prefill(0, 0) };
    let case = case.with_packed(&[(100, 250), (1, 70)]);
    for scale in [0.25, -0.25, 0.0] {
        harness.verify_prefill(&Case { scale: Some(scale), ..case.clone() })?;
    }
    Ok(())
}
