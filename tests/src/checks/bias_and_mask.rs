//! The bias and the bit mask, in decode and in prefill.

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, DType, HeadValues, Splits};

use crate::case::{
    Bias, BiasPattern, Case, Mask, MaskPattern, Rules, ScoreLayout, Scores, Sinks, Statistics,
    Storage, Values,
};
use crate::harness::{Harness, describe};
use crate::outputs::Outputs;

checks! { "bias_and_mask":
    a_bias_of_each_type_and_alignment,
    a_bias_in_every_broadcast,
    a_mask_in_every_broadcast,
    minus_infinity_hides_keys_and_whole_rows,
    the_lowest_finite_bias_hides_nothing,
    a_mask_empties_whole_rows,
    a_mask_hides_whole_tiles_and_blocks,
    both_are_empty_when_there_are_no_keys,
    a_tree_of_drafts,
    both_with_every_score_option,
}

const BIAS_TYPES: [BiasType; 2] = [BiasType::F32, BiasType::Output];
/// Each has tiles of its own length, and so its own layout for a staged bias.
const KERNEL_DIMS: [usize; 4] = [64, 128, 192, 256];

/// Verifies a case as decode with few rows, as decode with many in pieces, and as prefill.
fn on_each_kernel(
    harness: &Harness,
    case: Case,
    expect: impl Fn(&Outputs) -> Result<()>,
) -> Result<()> {
    let narrow = Case { q_len: 3, ..case.clone() };
    let wide = Case { q_len: 13, splits: Splits::Fixed(2), ..case.clone() };
    for case in [narrow, wide] {
        expect(&harness.verify(&case)?).with_context(|| describe(&case))?;
    }
    let long = Case { q_len: 37, splits: Splits::Fixed(1), ..case };
    expect(&harness.verify_prefill(&long)?).with_context(|| describe(&long))
}

/// Neither length is a multiple of a word or a vector.
fn ragged() -> Case {
    Case { kv_heads: 2, group: 2, lengths: vec![203, 45], ..Case::default() }
}

/// Each set of shared axes, with rows aligned and not by turns.
fn every_broadcast() -> impl Iterator<Item = ScoreLayout> {
    (0..8u8).map(|axes| ScoreLayout {
        broadcast: [1, 2, 4].map(|axis| axes & axis != 0),
        skew: (axes.count_ones() % 2 == 1).then_some(1),
    })
}

/// Prefill skips the tiles that have none of a block's keys, and some blocks have none. The keys fill
/// their last word, so no spare bit makes a row look occupied.
fn a_mask_hides_whole_tiles_and_blocks(harness: &Harness) -> Result<()> {
    let with_prefix = Rules { left: Some(90), prefix: 20, ..Rules::causal() };
    for (layout, size) in every_broadcast().step_by(2).zip([130, 256, 200, 257]) {
        for (storage, rules) in [
            (Storage::Dense, Rules::default()),
            (Storage::paged(16), Rules::causal()),
            (Storage::paged(16), with_prefix),
        ] {
            let mask = Some(Mask { pattern: MaskPattern::Documents(size), layout });
            harness.verify_prefill(&Case {
                mask,
                storage,
                rules,
                ..Case::prefill(700, 768).with_dim(72)
            })?;
        }
    }
    Ok(())
}

/// Checks that some rows see no key and some do. The reference has judged which.
fn expect_some_empty_rows(outputs: &Outputs) -> Result<()> {
    let (empty, others): (Vec<_>, Vec<_>) =
        outputs.rows().partition(|row| row.lse == Some(f32::NEG_INFINITY));
    ensure!(!empty.is_empty() && !others.is_empty(), "{} rows are empty", empty.len());
    empty.into_iter().try_for_each(|row| outputs.expect_row(row, 0.0))
}

fn a_bias_of_each_type_and_alignment(harness: &Harness) -> Result<()> {
    for (dtype, kind) in
        [DType::Bf16, DType::F16].into_iter().flat_map(|d| BIAS_TYPES.map(|k| (d, k)))
    {
        for skew in [None, Some(0), Some(1)] {
            let layout = ScoreLayout { skew, ..ScoreLayout::WHOLE };
            let bias = Some(Bias { kind, pattern: BiasPattern::Normal, layout });
            for dim in KERNEL_DIMS {
                on_each_kernel(
                    harness,
                    Case { dtype, bias, ..ragged().with_dim(dim) },
                    |_| Ok(()),
                )?;
            }
        }
    }
    Ok(())
}

fn a_bias_in_every_broadcast(harness: &Harness) -> Result<()> {
    every_broadcast().zip(BIAS_TYPES.into_iter().cycle()).try_for_each(|(layout, kind)| {
        let bias = Some(Bias { kind, pattern: BiasPattern::Holes, layout });
        on_each_kernel(harness, Case { bias, rules: Rules::causal(), ..ragged() }, |_| Ok(()))
    })
}

fn a_mask_in_every_broadcast(harness: &Harness) -> Result<()> {
    every_broadcast().zip(KERNEL_DIMS.into_iter().cycle()).try_for_each(|(layout, dim)| {
        let mask = Some(Mask { pattern: MaskPattern::OneIn(2), layout });
        on_each_kernel(
            harness,
            Case { mask, rules: Rules::causal(), ..ragged().with_dim(dim) },
            |_| Ok(()),
        )
    })
}

fn minus_infinity_hides_keys_and_whole_rows(harness: &Harness) -> Result<()> {
    BIAS_TYPES.into_iter().try_for_each(|kind| {
        let (bias, wants) = (Some(Bias::new(kind, BiasPattern::Hidden)), Statistics::ALL);
        on_each_kernel(harness, Case { bias, wants, ..ragged() }, expect_some_empty_rows)
    })
}

/// A row that holds nothing else weighs its keys equally.
fn the_lowest_finite_bias_hides_nothing(harness: &Harness) -> Result<()> {
    let case = Case { scores: Scores::Equal, values: Values::Index, ..ragged() };
    for dtype in [DType::Bf16, DType::F16] {
        for kind in BIAS_TYPES {
            let bias = Some(Bias::new(kind, BiasPattern::Lowest));
            on_each_kernel(harness, Case { dtype, bias, ..case.clone() }, |outputs| {
                let mut lowest = outputs.rows().filter(|row| row.lse < Some(-6e4)).peekable();
                ensure!(lowest.peek().is_some(), "no row is all the lowest value");
                let mean = |sequence: usize| (case.lengths[sequence] - 1) as f32 / 2.0;
                lowest.try_for_each(|row| outputs.expect_row(row, mean(row.at[0])))
            })?;
        }
    }
    Ok(())
}

fn a_mask_empties_whole_rows(harness: &Harness) -> Result<()> {
    Storage::EACH_FOR_PREFILL.into_iter().try_for_each(|storage| {
        let (mask, wants) = (Some(Mask::new(MaskPattern::Hidden)), Statistics::ALL);
        on_each_kernel(harness, Case { storage, mask, wants, ..ragged() }, expect_some_empty_rows)
    })
}

fn both_are_empty_when_there_are_no_keys(harness: &Harness) -> Result<()> {
    let layout = ScoreLayout { skew: Some(1), ..ScoreLayout::WHOLE };
    let bias = Some(Bias { kind: BiasType::F32, pattern: BiasPattern::Normal, layout });
    let mask = Some(Mask { pattern: MaskPattern::OneIn(2), layout });
    let case = Case { bias, mask, lengths: vec![0, 0], ..ragged() };
    on_each_kernel(harness, case, |outputs| outputs.expect_all(0.0))
}

/// With equal scores, a row's sum counts the keys that it sees: the context, and one draft for each
/// level of the tree down to its own.
fn a_tree_of_drafts(harness: &Harness) -> Result<()> {
    let case = Case {
        storage: Storage::paged(16),
        mask: Some(Mask { pattern: MaskPattern::DraftTree, layout: ScoreLayout::ANY_HEAD }),
        scores: Scores::Equal,
        wants: Statistics::ALL,
        ..ragged()
    };
    on_each_kernel(harness, case.clone(), |outputs| {
        outputs.rows().try_for_each(|row| {
            let [sequence, draft, _] = row.at;
            let context = case.lengths[sequence] - outputs.problem.q_len();
            let keys = (context + (draft + 1).ilog2() as usize + 1) as f32;
            let close = row.sum.is_some_and(|sum| (sum - keys).abs() < 0.01);
            ensure!(close, "row {:?} sees {:?} keys, not {keys}", row.at, row.sum);
            Ok(())
        })
    })?;
    let trees = [(7, 300), (1, 64), (0, 10), (31, 31), (63, 170)];
    harness.verify(&Case { scores: Scores::Peaked, ..case.with_packed(&trees) }).map(drop)
}

/// The softcap comes before the bias, and does not touch it.
fn both_with_every_score_option(harness: &Harness) -> Result<()> {
    let case = Case {
        bias: Some(Bias::new(BiasType::F32, BiasPattern::Holes)),
        mask: Some(Mask::new(MaskPattern::OneIn(3))),
        scale: Some(-0.3),
        device_scale: true,
        softcap: Some(2.0),
        sinks: Some(Sinks::Random(HeadValues::PerSequenceAndHead)),
        slopes: Some(HeadValues::PerHead),
        wants: Statistics::ALL,
        ..ragged()
    };
    [64, 128, 192, 256]
        .into_iter()
        .try_for_each(|dim| on_each_kernel(harness, case.clone().with_dim(dim), |_| Ok(())))
}
