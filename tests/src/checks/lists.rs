//! Queries that each read a list of keys. Every key that no query lists is NaN.

use anyhow::{Context, Result};
use fmha::{BiasType, HeadValues, Splits};

use crate::case::{
    Bias, BiasPattern, Case, ListPattern, Lists, Mask, MaskPattern, Rules, Scores, Sinks,
    Statistics, Storage,
};
use crate::harness::{Harness, describe};

checks! { "lists":
    one_tile,
    each_kind_of_cache,
    a_duplicate_counts_twice,
    an_entry_out_of_range_is_no_key,
    lists_with_no_key,
    a_lone_key_among_empty_tiles,
    rules_apply_by_position,
    score_options_apply_by_position,
    lengths_round_the_edges_of_tiles,
    any_number_of_heads,
    a_prompt_and_a_mixed_step,
    scores_at_the_ends_of_f32,
}

/// The case for the kernels of narrow heads, and for those of wide ones.
pub fn at_each_width(case: Case) -> [Case; 2] {
    [case.clone().with_dim(64), case.with_values_in_keys(576, 512)]
}

fn listing(lists: Lists) -> Case {
    Case { lists: Some(lists), ..Case::default() }
}

/// When this fails, look no further.
fn one_tile(harness: &Harness) -> Result<()> {
    harness.verify_each(at_each_width(listing(Lists::new(64, ListPattern::TopK))))
}

fn each_kind_of_cache(harness: &Harness) -> Result<()> {
    let case =
        Case { kv_heads: 2, lengths: vec![300], ..listing(Lists::new(70, ListPattern::Drawn)) };
    for storage in Storage::EACH_FOR_PREFILL {
        harness
            .verify_each([136, 512].map(|dim| Case { storage, ..case.clone() }.with_dim(dim)))?;
    }
    Ok(())
}

/// Within a tile, and across tiles and splits.
fn a_duplicate_counts_twice(harness: &Harness) -> Result<()> {
    for (repeats, splits) in [(1, Splits::Balanced), (40, Splits::Fixed(2))] {
        let lists = Lists::new(4 * repeats, ListPattern::Cycle(&[7, 199, 7, 7]));
        for case in at_each_width(Case { splits, ..listing(lists) }) {
            harness.verify_means(&case, |_, _| [7, 7, 7, 199].repeat(repeats))?;
        }
    }
    Ok(())
}

/// The entries lie in the cache's unused slots, in its other sequence, and far outside it. Some wrap
/// back in if they are multiplied in 32 bits.
fn an_entry_out_of_range_is_no_key(harness: &Harness) -> Result<()> {
    const WRAPS: [i32; 4] = [(1 << 22) + 9, (1 << 26) + 9, (1 << 30) + 9, i32::MIN + 9];
    let lists = Lists::of(&[
        i32::MIN,
        9,
        -1,
        -2,
        -39,
        40,
        47,
        48,
        57,
        i32::MAX,
        39,
        WRAPS[0],
        WRAPS[1],
        WRAPS[2],
        WRAPS[3],
    ]);
    for storage in Storage::EACH_FOR_PREFILL {
        let case = Case { storage, min_capacity: 48, lengths: vec![40, 39], ..listing(lists) };
        for case in at_each_width(case) {
            harness.verify_means(&case, |sequence, _| [vec![9, 39], vec![9]][sequence].clone())?;
        }
    }
    Ok(())
}

/// All -1, of length zero, and over a cache with no memory.
fn lists_with_no_key(harness: &Harness) -> Result<()> {
    let each = [
        (Lists::new(130, ListPattern::Cycle(&[-1])), 100, Some(-3.5)),
        (Lists::of(&[-1]), 100, None),
        (Lists::of(&[]), 100, Some(0.0)),
        (Lists::of(&[0, 1]), 0, None),
    ];
    for (lists, keys, sink) in each {
        let (storage, sinks) = (Storage::paged(16), sink.map(Sinks::Constant));
        for case in at_each_width(Case { storage, sinks, lengths: vec![keys], ..listing(lists) }) {
            let outputs = harness.verify(&case)?;
            (outputs.rows())
                .try_for_each(|row| outputs.expect_empty(row, sink.unwrap_or(f32::NEG_INFINITY)))
                .with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// A -1 does not end a list, and a tile or a split of nothing else leaves no NaN behind.
fn a_lone_key_among_empty_tiles(harness: &Harness) -> Result<()> {
    const LIST: [i32; 260] = {
        let mut list = [-1; 260];
        list[150] = 77;
        list
    };
    for splits in [Splits::Fixed(1), Splits::Fixed(5)] {
        for case in at_each_width(Case { splits, ..listing(Lists::of(&LIST)) }) {
            harness.verify_means(&case, |_, _| vec![77])?;
        }
    }
    Ok(())
}

/// The two queries stand at 198 and 199.
fn rules_apply_by_position(harness: &Harness) -> Result<()> {
    let lists = Lists::of(&[199, 0, 150, 2, 198, 148, 149, 1]);
    let window = Rules { left: Some(50), ..Rules::causal() };
    let each_rule: [(Rules, [&[usize]; 2]); 4] = [
        (Rules::causal(), [&[0, 1, 2, 148, 149, 150, 198], &[0, 1, 2, 148, 149, 150, 198, 199]]),
        (window, [&[148, 149, 150, 198], &[149, 150, 198, 199]]),
        (Rules { left: Some(0), prefix: 2, ..window }, [&[0, 1, 198], &[0, 1, 199]]),
        (Rules { chunk: Some(50), ..Rules::default() }, [&[150, 198, 199]; 2]),
    ];
    for (rules, seen) in each_rule {
        for case in at_each_width(Case { q_len: 2, rules, ..listing(lists) }) {
            harness.verify_means(&case, |_, query| seen[query].into())?;
        }
    }
    Ok(())
}

/// The bias is NaN, and the mask's bit is set, at every key that a query does not list.
fn score_options_apply_by_position(harness: &Harness) -> Result<()> {
    let lists = Lists::new(70, ListPattern::Hostile);
    let plain = Case { q_len: 2, wants: Statistics::ALL, ..listing(lists) };
    let bias = |kind| Some(Bias::new(kind, BiasPattern::Holes));
    let mask = Some(Mask::new(MaskPattern::OneIn(2)));
    let cases = [
        Case { slopes: Some(HeadValues::PerHead), softcap: Some(5.0), ..plain.clone() },
        Case { bias: bias(BiasType::F32), ..plain.clone() },
        Case { bias: bias(BiasType::Output), mask, ..plain },
    ];
    harness.verify_each(cases.into_iter().flat_map(at_each_width))
}

/// The tensor of lists ends with the last of them, and an odd length misaligns all but the first.
fn lengths_round_the_edges_of_tiles(harness: &Harness) -> Result<()> {
    let cases = [1, 63, 65, 128, 129]
        .map(|count| Case { q_len: 2, ..listing(Lists::new(count, ListPattern::Drawn)) });
    harness.verify_each(cases.into_iter().flat_map(at_each_width))
}

/// The heads of two tokens must not share a list, however few or many they are.
fn any_number_of_heads(harness: &Harness) -> Result<()> {
    let sinks = Some(Sinks::Random(HeadValues::PerHead));
    let top_k = harness.sized(20, 300);
    let cases = [(1, 3), (17, 2), (67, 2), (127, 1), (128, 2)].map(|(heads, q_len)| Case {
        q_len,
        sinks,
        lengths: vec![500],
        ..Case::sparse_mla(heads, top_k)
    });
    harness.verify_each(cases.into_iter().flat_map(at_each_width))
}

/// The first queries of a prompt have fewer keys than their lists have room for.
fn a_prompt_and_a_mixed_step(harness: &Harness) -> Result<()> {
    let tokens = harness.sized(18, 400);
    let prompt = Case { q_len: tokens, lengths: vec![tokens], ..Case::sparse_mla(4, 8) };
    let step = prompt.clone().with_packed(&[(1, 300), (0, 9), (tokens, 40), (2, 1)]);
    harness.verify_each([prompt, step].into_iter().flat_map(at_each_width))
}

fn scores_at_the_ends_of_f32(harness: &Harness) -> Result<()> {
    let cases = [Scores::Levels, Scores::NegativeLevels].map(|scores| Case {
        scores,
        scale: Some(3e38),
        splits: Splits::Fixed(2),
        ..listing(Lists::new(140, ListPattern::Hostile))
    });
    harness.verify_each(cases.into_iter().flat_map(at_each_width))
}
