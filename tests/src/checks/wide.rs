//! Heads wider than 256, and V in K, in fixed shapes, the simplest first.

use anyhow::{Context, Result};
use fmha::{Align, BiasType, DType, HeadValues, Splits};

use super::kernels::in_each_type;
use crate::case::{
    Bias, BiasPattern, Case, Mask, MaskPattern, Rules, ScoreLayout, Scores, Sinks, Statistics,
    Storage, Values,
};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;

checks! { "wide":
    one_tile,
    each_kind_of_cache,
    dims_round_the_edges_of_panels,
    narrow_values_in_keys,
    mla_with_any_number_of_heads,
    rules_keep_the_right_keys,
    each_score_option,
    bias_and_mask,
    a_row_max_in_any_tile,
    any_number_of_splits,
    sink_counts_once_across_splits,
    sequences_that_see_nothing,
    scores_at_the_ends_of_f32,
    small_f16_weights_do_not_vanish,
    a_mixed_step,
    blocks_take_many_pieces_in_a_row,
}

/// A step whose keys blocks share, and a chunk of a prompt with two blocks of rows.
fn decode_and_prefill(case: Case) -> [Case; 2] {
    [
        Case { q_len: 2, group: 3, lengths: vec![200, 9], ..case.clone() },
        Case { q_len: 35, group: 2, splits: Splits::Fixed(1), lengths: vec![100], ..case },
    ]
}

/// When this fails, look no further.
fn one_tile(harness: &Harness) -> Result<()> {
    let apart = Case { lengths: vec![64], ..Case::of_dim(512) };
    let in_keys = [512, 576].map(|dim| apart.clone().with_values_in_keys(dim, 512));
    harness.verify_each([apart].into_iter().chain(in_keys))
}

/// A page of 40 keys straddles tiles.
fn each_kind_of_cache(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH.into_iter().chain([Storage::PACKED, Storage::paged(40)]) {
        let apart = Case { storage, rules: Rules::causal(), ..Case::of_dim(512) };
        harness.verify_each(decode_and_prefill(apart))?;
        if storage != Storage::TransposedV {
            harness.verify_each(decode_and_prefill(Case { storage, ..Case::mla(1) }))?;
        }
    }
    Ok(())
}

/// A panel has 64 columns. Where V is in K, the columns after it must stay out of the output.
fn dims_round_the_edges_of_panels(harness: &Harness) -> Result<()> {
    let case = Case { kv_heads: 2, lengths: vec![70], ..Case::default() };
    let fit_in_keys = [(264, 264), (320, 256), (456, 440), (512, 8), (520, 512), (576, 264)];
    for (head_dim, value_dim) in fit_in_keys {
        harness.verify(&Case { head_dim, value_dim, ..case.clone() })?;
        harness.verify(&case.clone().with_values_in_keys(head_dim, value_dim))?;
    }
    let others = [(576, 512), (8, 512), (256, 264)];
    harness.verify_each(others.map(|(head_dim, value_dim)| Case {
        head_dim,
        value_dim,
        ..case.clone()
    }))
}

fn narrow_values_in_keys(harness: &Harness) -> Result<()> {
    for (head_dim, value_dim) in [(64, 64), (128, 72), (256, 192)] {
        let case = Case { kv_heads: 2, ..Case::mla(1) }.with_values_in_keys(head_dim, value_dim);
        harness.verify_each(decode_and_prefill(case))?;
    }
    Ok(())
}

/// With 67 or 127 heads, a block's rows start and end inside a token.
fn mla_with_any_number_of_heads(harness: &Harness) -> Result<()> {
    let shapes = [(1, 1), (16, 1), (16, 5), (64, 1), (67, 3), (127, 2), (128, 1)];
    let sinks = Some(Sinks::Random(HeadValues::PerHead));
    let lengths = harness.sized(vec![65], vec![65, 1, 3000]);
    harness.verify_each(shapes.map(|(heads, q_len)| Case {
        q_len,
        sinks,
        lengths: lengths.clone(),
        ..Case::mla(heads)
    }))
}

fn rules_keep_the_right_keys(harness: &Harness) -> Result<()> {
    type SeenFrom = fn(usize) -> Vec<usize>;
    const KEYS: usize = 230;
    let window = Rules { left: Some(20), ..Rules::causal() };
    let each_rule: [(Rules, SeenFrom); 5] = [
        (window, |at| (at - 20..=at).collect()),
        (Rules { prefix: 3, ..window }, |at| (0..3).chain(at - 20..=at).collect()),
        (Rules { causal: false, right: Some(1), ..window }, |at| {
            (at - 20..KEYS.min(at + 2)).collect()
        }),
        (Rules { chunk: Some(57), ..Rules::causal() }, |at| (at / 57 * 57..=at).collect()),
        (Rules { align: Align::TopLeft, ..Rules::causal() }, |at| (0..=at).collect()),
    ];
    for (rules, seen_from) in each_rule {
        let apart = Case { rules, ..Case::of_dim(512) };
        let in_keys = Case { rules, ..Case::mla(1) };
        for case in [Case { q_len: 4, ..in_keys }, Case { q_len: 70, group: 1, ..apart }] {
            let first = if rules.align == Align::TopLeft { 0 } else { KEYS - case.q_len };
            let case = Case { lengths: vec![KEYS], ..case };
            harness.verify_means(&case, |_, query| seen_from(first + query))?;
        }
    }
    Ok(())
}

fn each_score_option(harness: &Harness) -> Result<()> {
    let plain = Case { scores: Scores::Peaked, wants: Statistics::ALL, ..Case::mla(1) };
    let per_sequence = HeadValues::PerSequenceAndHead;
    let cases = [
        Case { softcap: Some(5.0), sinks: Some(Sinks::Random(per_sequence)), ..plain.clone() },
        Case { slopes: Some(per_sequence), ..plain.clone() },
        Case { scale: Some(-0.03), device_scale: true, ..plain.clone() },
        Case { scores: Scores::Fan(0.25), scale: Some(1.0), ..plain },
    ];
    harness.verify_each(cases.into_iter().flat_map(decode_and_prefill))
}

fn bias_and_mask(harness: &Harness) -> Result<()> {
    let skewed = ScoreLayout { skew: Some(1), ..ScoreLayout::WHOLE };
    let bias = |kind, pattern, layout| Some(Bias { kind, pattern, layout });
    let mask = |pattern, layout| Some(Mask { pattern, layout });
    let each = [
        (bias(BiasType::F32, BiasPattern::Hidden, skewed), None),
        (None, mask(MaskPattern::OneRowIn(3), skewed)),
        (
            bias(BiasType::Output, BiasPattern::Holes, ScoreLayout::WHOLE),
            mask(MaskPattern::DraftTree, ScoreLayout::ANY_HEAD),
        ),
    ];
    let cases = each.map(|(bias, mask)| Case { bias, mask, ..Case::of_dim(512) });
    harness.verify_each(cases.into_iter().flat_map(decode_and_prefill))
}

/// On Hopper two warpgroups take turns at the tiles. A score far above the rest overflows P unless both hear of it.
fn a_row_max_in_any_tile(harness: &Harness) -> Result<()> {
    let (splits, wants) = (Splits::Fixed(1), Statistics::ALL);
    let case = Case { splits, wants, scale: Some(100.0), lengths: vec![320, 256], ..Case::mla(20) };
    let peaks =
        [5, 70, 130, 255].map(|key| Case { scores: Scores::OneAboveRest { key }, ..case.clone() });
    let rising = Case { scores: Scores::Fan(0.25), scale: Some(1.0), ..case };
    harness.verify_each(peaks.into_iter().chain([rising]).flat_map(in_each_type))
}

/// Partial rows have 16 bits here. Where a second kernel combines them, several quads may share a row's splits.
fn any_number_of_splits(harness: &Harness) -> Result<()> {
    let lengths = harness
        .sized(vec![vec![900], vec![70, 0, 700]], vec![vec![40_000], vec![70, 0, 9000, 300]]);
    for (lengths, values) in
        lengths.into_iter().flat_map(|it| [(it.clone(), Values::Normal), (it, Values::Largest)])
    {
        let case =
            Case { dtype: DType::F16, values, lengths, wants: Statistics::ALL, ..Case::mla(61) };
        Run::verified(harness.widest_device(), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

fn sink_counts_once_across_splits(harness: &Harness) -> Result<()> {
    let case = Case {
        scores: Scores::Equal,
        values: Values::Ones,
        sinks: Some(Sinks::Constant(512f32.ln())),
        wants: Statistics::ALL,
        lengths: vec![512],
        ..Case::mla(3)
    };
    let fixed = [1, 3, 128].map(Splits::Fixed);
    for splits in fixed.into_iter().chain([Splits::Balanced, Splits::BatchInvariant]) {
        harness.verify(&Case { splits, ..case.clone() })?.expect_all(0.5)?;
    }
    Ok(())
}

/// With no capacity the cache has no memory either, and so no tensor map.
fn sequences_that_see_nothing(harness: &Harness) -> Result<()> {
    for q_len in [2, 40] {
        for (sink, lengths) in [(None, vec![0, 0]), (Some(-3.5), vec![0, 1])] {
            let case = Case { q_len, sinks: sink.map(Sinks::Constant), lengths, ..Case::mla(2) };
            let outputs = harness.verify(&case)?;
            let mut blind = outputs.rows().filter(|row| row.at[0] == 0 || row.at[1] < q_len - 1);
            blind
                .try_for_each(|row| outputs.expect_empty(row, sink.unwrap_or(f32::NEG_INFINITY)))
                .with_context(|| describe(&case))?;
        }
    }
    harness
        .verify_each([Case { lengths: vec![], ..Case::mla(2) }, Case { q_len: 0, ..Case::mla(2) }])
}

/// Decode is right for any score, whole and split.
fn scores_at_the_ends_of_f32(harness: &Harness) -> Result<()> {
    let each = [(Scores::Levels, 3e38), (Scores::NegativeLevels, 3e38), (Scores::Levels, -7e4)];
    for (scores, scale) in each {
        let case = Case { scores, scale: Some(scale), lengths: vec![140, 1], ..Case::mla(2) };
        harness.verify(&Case { splits: Splits::Fixed(1), ..case.clone() })?;
        harness.verify(&Case { dtype: DType::F16, splits: Splits::Fixed(3), ..case })?;
    }
    Ok(())
}

/// Unless it is scaled, a weight of `exp(-12)` or `exp(-15)` is subnormal in f16. With the peak on
/// `V[0] = 0`, the output consists of nothing else.
fn small_f16_weights_do_not_vanish(harness: &Harness) -> Result<()> {
    let case = Case {
        dtype: DType::F16,
        scores: Scores::OneAboveRest { key: 0 },
        values: Values::Index,
        splits: Splits::Fixed(1),
        lengths: vec![harness.sized(600, 20_000)],
        ..Case::of_dim(264)
    };
    harness.verify_each([12.0, 15.0].map(|gap| Case { scale: Some(gap), ..case.clone() }))
}

fn a_mixed_step(harness: &Harness) -> Result<()> {
    let step = Case::mla(3).with_packed(&[(1, 300), (30, 30), (0, 0), (1, 1), (17, 70), (0, 50)]);
    let sinks = Some(Sinks::Random(HeadValues::PerSequenceAndHead));
    let each = [Splits::Balanced, Splits::Fixed(2), Splits::BatchInvariant];
    harness.verify_each(each.map(|splits| Case {
        splits,
        sinks,
        wants: Statistics::ALL,
        ..step.clone()
    }))
}

/// Each piece follows one of another length, or one with no keys, through the same barriers.
fn blocks_take_many_pieces_in_a_row(harness: &Harness) -> Result<()> {
    let lengths = [130, 0, 1, 0, 0, 64, 65];
    let lengths: Vec<_> = lengths.into_iter().cycle().take(harness.sized(7, 300)).collect();
    for case in [Case::mla(4), Case { q_len: 17, splits: Splits::Fixed(1), ..Case::of_dim(512) }] {
        let case = Case { lengths: lengths.clone(), ..case };
        Run::verified(harness.narrow_device(), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}
