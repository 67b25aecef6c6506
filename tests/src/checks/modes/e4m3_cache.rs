//! 16-bit queries over an e4m3 cache. They meet the usual rule, against the cache as dequantised.

use anyhow::Result;
use fmha::{DType, Splits};

use super::{
    decode_and_prefill, expect_each_code_widened, expect_graph_follows, in_each_cache,
    under_each_rule, verify_with, with_each_option,
};
use crate::case::{Case, ListPattern, Lists, Part, Rules, Scaling, Scores, Storage, Values};
use crate::checks::mixed::step;
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::Sample;

checks! { "e4m3_cache":
    one_tile,
    each_code_is_widened_exactly,
    each_width,
    each_kind_of_cache,
    each_rule,
    each_score_option,
    each_shape_of_scale,
    scales_reach_a_ragged_prefill,
    lists_and_the_pool,
    splits_and_mixed_steps,
    very_large_and_very_small_queries,
    rows_and_columns_of_unlike_size,
    a_graph_follows_changed_scales: Capture,
}

fn verify_each(harness: &Harness, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    harness.verify_each(cases.into_iter().map(Case::with_e4m3_cache))
}

/// When this fails, look no further.
fn one_tile(harness: &Harness) -> Result<()> {
    let case = Case { lengths: vec![64], ..Case::of_dim(128) }.with_e4m3_cache();
    harness.verify_each([case.clone().unscaled(), case])
}

/// In registers, and in the loaders of the sparse, prefill and wide kernels.
fn each_code_is_widened_exactly(harness: &Harness) -> Result<()> {
    let decode = Case { group: 16, ..Case::default() };
    let listed = Case { lists: Some(Lists::of(&[0])), ..decode.clone() };
    let prefill = Case { group: 4, ..Case::prefill(64, 0) };
    let wide = Case { group: 64, ..Case::of_dim(272) };
    let in_keys = wide.clone().with_values_in_keys(576, 512);
    let listed_wide = Case { lists: listed.lists, ..wide.clone() };
    let listed_in_keys = listed_wide.clone().with_values_in_keys(576, 512);
    for case in [decode, listed, prefill, wide, in_keys, listed_wide, listed_in_keys] {
        for dtype in [DType::Bf16, DType::F16] {
            let case = Case { dtype, ..case.clone() }.with_e4m3_cache();
            expect_each_code_widened(harness, &case, Part::K)?;
        }
    }
    Ok(())
}

/// `kernels` has those that fill their tiles.
fn each_width(harness: &Harness) -> Result<()> {
    for (head_dim, value_dim) in [(16, 16), (80, 48), (192, 128), (64, 256), (320, 400)] {
        let cases = [Case { lengths: vec![150], ..Case::default() }, Case::prefill(65, 100)];
        verify_each(harness, cases.map(|case| Case { head_dim, value_dim, ..case }))?;
    }
    verify_each(harness, decode_and_prefill().map(|case| case.with_values_in_keys(192, 128)))
}

/// A case for each kind of kernel. With V in K the ring's slots are all alike, and otherwise not.
fn narrow_and_wide() -> impl Iterator<Item = Case> {
    let mla = Case { q_len: 2, lengths: vec![400, 17], ..Case::mla(11) };
    let apart = Case { lengths: vec![330], head_dim: 576, ..Case::of_dim(512) };
    decode_and_prefill().into_iter().chain([mla, apart])
}

fn each_kind_of_cache(harness: &Harness) -> Result<()> {
    verify_each(harness, narrow_and_wide().flat_map(in_each_cache))
}

fn each_rule(harness: &Harness) -> Result<()> {
    verify_each(harness, narrow_and_wide().flat_map(under_each_rule))
}

fn each_score_option(harness: &Harness) -> Result<()> {
    verify_each(harness, narrow_and_wide().flat_map(with_each_option))
}

fn each_shape_of_scale(harness: &Harness) -> Result<()> {
    let (tensor, head) = (Scaling::PER_TENSOR, Scaling::PER_HEAD);
    for (k, v) in [(None, head), (head, tensor), (tensor, None)] {
        let cases = decode_and_prefill().map(Case::with_e4m3_cache);
        harness.verify_each(cases.map(|case| Case { scales: [None, k, v], ..case }))?;
    }
    Ok(())
}

/// With V all ones, its codes are all twos.
fn scales_reach_a_ragged_prefill(harness: &Harness) -> Result<()> {
    let scales = [None, Some(Scaling::Constant(0.25)), Some(Scaling::Constant(0.5))];
    let case = Case { rules: Rules::causal(), values: Values::Ones, ..Case::prefill(0, 0) };
    let case = case.with_packed(&[(70, 100), (20, 20)]).with_e4m3_cache();
    let case = Case { scales, storage: Storage::PACKED, ..case };
    harness.verify_prefill(&case)?.expect_all(1.0)
}

fn lists_and_the_pool(harness: &Harness) -> Result<()> {
    let lists = Some(Lists::new(70, ListPattern::Hostile));
    let narrow = [Case { lists, ..Case::default() }, Case::deepseek_v4(4, 2, None).with_dim(128)];
    let prompt = Case { q_len: 17, splits: Splits::Fixed(1), ..narrow[1].clone() };
    let wide = [Case::sparse_mla(4, 70), Case::deepseek_v4(4, 4, Some(20))];
    let narrow = narrow.map(|case| Case { kv_heads: 2, ..case });
    verify_each(harness, narrow.into_iter().chain(wide).chain([prompt]))
}

/// V's scale counts once, at whichever level the parts are joined.
fn splits_and_mixed_steps(harness: &Harness) -> Result<()> {
    let long = Case { kv_heads: 2, lengths: vec![harness.sized(700, 20_000)], ..Case::default() };
    let many_rows = Case { group: 40, lengths: vec![300], ..long.clone() };
    let mla = Case { lengths: long.lengths.clone(), ..Case::mla(16) };
    for case in [&long, &many_rows, &mla] {
        let sample = Sample::new(&case.clone().with_e4m3_cache())?;
        Run::verified(harness.widest_device(), &sample)?;
    }
    let mixed = step(&[(1, 300), (40, 100), (0, 9), (3, 70)]);
    let wide_mixed = mixed.clone().with_values_in_keys(576, 512);
    for splits in [Splits::Balanced, Splits::Fixed(3), Splits::BatchInvariant] {
        let cases = [&long, &mixed, &mla, &wide_mixed];
        verify_each(harness, cases.map(|case| Case { splits, ..case.clone() }))?;
    }
    Ok(())
}

/// Normal queries, with each row times `2^exponent(head)`.
fn verify_magnified(harness: &Harness, case: &Case, exponent: impl Fn(usize) -> i32) -> Result<()> {
    let case = case.clone().with_e4m3_cache();
    let magnify = |sample: &mut Sample| {
        sample.change(&case, Part::Q, |at, _, old| old * (exponent(at[2]) as f32).exp2());
    };
    verify_with(harness, &case, magnify).map(drop)
}

/// Some kernels multiply in f16, whose range is far narrower than that of bf16. The softmax's scale
/// brings the scores back to their usual size.
fn very_large_and_very_small_queries(harness: &Harness) -> Result<()> {
    let exponents = [(DType::Bf16, &[-100, -30, 17, 100][..]), (DType::F16, &[-18, 14])];
    for (dtype, exponents) in exponents {
        for &exponent in exponents {
            let scale = Some((-exponent as f32).exp2() / 8.0);
            for case in decode_and_prefill() {
                verify_magnified(harness, &Case { dtype, scale, ..case }, |_| exponent)?;
            }
        }
    }
    decode_and_prefill().into_iter().try_for_each(|case| {
        let zeros = Case { scores: Scores::Equal, values: Values::Ones, ..case };
        harness.verify(&zeros.with_e4m3_cache().unscaled())?.expect_all(1.0)
    })
}

/// Each row needs a factor of its own. Within a row, a huge element that meets only zeros must not
/// crowd out the rest.
fn rows_and_columns_of_unlike_size(harness: &Harness) -> Result<()> {
    let case = Case { group: 12, scores: Scores::Coarse, ..Case::default() };
    let prompt = Case { q_len: 20, rules: Rules::causal(), ..case.clone() };
    for case in [case.clone(), prompt, case.with_values_in_keys(576, 512)] {
        verify_magnified(harness, &case, |head| [0, 60, -60, 0, -133][head % 5])?;
    }

    let case = &Case::default().with_e4m3_cache();
    let with_outlier = |sample: &mut Sample| {
        for (part, outlier) in [(Part::Q, 24f32.exp2()), (Part::K, 0.0)] {
            sample.change(case, part, |_, column, old| if column == 5 { outlier } else { old });
        }
    };
    verify_with(harness, case, with_outlier).map(drop)
}

fn a_graph_follows_changed_scales(harness: &Harness) -> Result<()> {
    let cases = decode_and_prefill().map(Case::with_e4m3_cache);
    cases.iter().try_for_each(|case| expect_graph_follows(harness, case))
}
