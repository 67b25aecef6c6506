//! DeepSeek's rows, scales for each token, and MLA's parts apart. Each must give the attention of the 16-bit rows that
//! it stands for. Every slot that no query sees is NaN, its scales included.

mod lists;
mod refusals;
mod writes;

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, DType, HeadValues, Layout, Splits};
use proptest::prelude::*;

use self::lists::*;
use self::refusals::*;
use self::writes::*;
use crate::case::{Case, ListPattern, Lists, Part, Pool, Rules, Scores, Sinks, Storage};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::{Format, HostTensor, POISON, Sample, narrow};

checks! { "formats":
    deepseek_v32_rows,
    deepseek_v4_rows_in_both_pools,
    a_scale_for_each_token,
    drawn_scales_for_each_token,
    scales_of_values_far_apart,
    parts_apart,
    parts_as_views_of_one_tensor,
    sinks_of_the_output_type,
    lists_of_slots,
    a_pool_of_slots_beside_a_window,
    lists_with_lengths,
    a_bad_list_length_spoils_its_own_queries,
    append_writes_the_defined_bytes,
    append_turns_the_last_part,
    copies_move_scales_and_parts,
    bad_formats_are_refused_by_name,
    bad_writes_are_refused_by_name,
}

/// Checks that the reference takes `other` for the very same attention as `sample`, and then runs it.
fn verify_alike(harness: &Harness, sample: &Sample, other: &Sample, seed: u64) -> Result<()> {
    let [expected, found] = [sample.expected()?, other.expected()?];
    ensure!(
        found.exact().out == expected.exact().out,
        "the reference differs between the two forms"
    );
    Run::verified(harness.device_for(seed), other).map(drop)
}

/// A sample whose rows, and blocks of their columns, differ in size, so that a scale in the wrong place shows.
pub(super) fn uneven(case: &Case) -> Result<Sample> {
    let mut sample = Sample::new(case)?;
    for part in [Part::K, Part::V] {
        let size = |[_, key, head]: [usize; 3], column: usize| (key + 2 * head + column / 64) % 5;
        sample.change(case, part, |at, column, old| old * 0.4 / (1 << size(at, column)) as f32);
    }
    Ok(sample)
}

fn verify_in(harness: &Harness, format: Format, case: &Case) -> Result<()> {
    let verify = || {
        let mut sample = uneven(case)?;
        let coded = sample.recode(format)?;
        verify_alike(harness, &sample, &coded, case.seed)
    };
    verify().with_context(|| format!("{format:?} in {}", describe(case)))
}

/// Decode with few and many heads, drafts, a prompt and a mixed step, over each way to fetch keys.
fn steps(case: &Case) -> Vec<Case> {
    let with = |seed, storage, group, q_len, lengths: &[usize]| Case {
        seed,
        storage,
        group,
        q_len,
        lengths: lengths.to_vec(),
        ..case.clone()
    };
    vec![
        with(0, Storage::paged(64), 4, 1, &[200, 0, 65]),
        Case { splits: Splits::Fixed(2), ..with(1, Storage::paged(3), 64, 1, &[130]) },
        Case { layout: Layout::Bhsd, ..with(2, Storage::Dense, 8, 3, &[3, 129]) },
        Case { splits: Splits::BatchInvariant, ..with(3, Storage::paged(16), 2, 70, &[90]) },
        with(4, Storage::paged(16), 4, 1, &[]).with_packed(&[(1, 70), (20, 20), (2, 9)]),
    ]
}

fn deepseek_v32_rows(harness: &Harness) -> Result<()> {
    let others =
        [Case { kv_heads: 2, ..Case::mla(3) }, Case { storage: Storage::PACKED, ..Case::mla(3) }];
    let cases = [steps(&Case::mla(1)), steps(&Case::sparse_mla(1, 70)), others.to_vec()].concat();
    cases.iter().try_for_each(|case| verify_in(harness, Format::DeepSeekV32, case))
}

fn deepseek_v4_rows_in_both_pools(harness: &Harness) -> Result<()> {
    let dense_pool = Case { pool: Some(Pool::new(2)), ..Case::deepseek_v4(1, 2, None) };
    let cases = [Case::mla(1).with_dim(512), Case::deepseek_v4(1, 4, Some(20)), dense_pool];
    cases.iter().flat_map(steps).try_for_each(|case| verify_in(harness, Format::DeepSeekV4, &case))
}

fn a_scale_for_each_token(harness: &Harness) -> Result<()> {
    let cases = [
        Case { kv_heads: 2, rules: Rules::causal(), ..Case::of_dim(128) },
        Case { dtype: DType::F16, value_dim: 48, ..Case::of_dim(208) },
        Case::mla(1).with_values_in_keys(400, 320),
    ];
    let others = [
        Case { storage: Storage::PACKED, kv_heads: 3, ..Case::prefill(130, 130) },
        Case { lists: Some(Lists::new(70, ListPattern::Hostile)), ..Case::of_dim(16) },
    ];
    let mut cases = cases.iter().flat_map(steps).chain(others);
    cases.try_for_each(|case| verify_in(harness, Format::PerToken, &case))
}

fn drawn_scales_for_each_token(harness: &Harness) -> Result<()> {
    let shape = ([1..=16usize, 1..=16usize], 1..3usize, 1..6usize, 1..50usize, 1..20usize);
    let inputs = (shape, prop::collection::vec(0..150usize, 1..3), any::<u64>().no_shrink());
    harness.for_heavy(inputs, |&((dims, kv_heads, group, q_len, page_size), ref lengths, seed)| {
        let ([head_dim, value_dim], lengths) = (dims.map(|it| 16 * it), lengths.clone());
        let (storage, rules) = (Storage::paged(page_size), Rules::causal());
        let case = Case {
            head_dim,
            value_dim,
            kv_heads,
            group,
            q_len,
            storage,
            rules,
            lengths,
            seed,
            ..Case::default()
        };
        verify_in(harness, Format::PerToken, &case)
    })
}

/// Decode puts V's scales on the weights, which must then fit f16. Where values shrink as scores rise, the largest
/// of them end up with no weight, and must not hide the rest.
fn scales_of_values_far_apart(harness: &Harness) -> Result<()> {
    // The change of score and of exponent from key to key, and the exponent of the last.
    for (rise, growth, last) in
        [(0.0, 0.0, 60.0), (0.0, 0.0, -10.0), (0.0, 0.125, 40.0), (0.125, -0.125, 0.0)]
    {
        let (scores, splits) = (Scores::Ramp(rise), Splits::Fixed(1));
        let case =
            Case { scores, splits, scale: Some(1.0), lengths: vec![400], ..Case::of_dim(128) };
        let mut sample = Sample::new(&case)?;
        let size = |key: usize| f32::exp2(last + growth * (key as f32 - 399.0));
        sample.change(&case, Part::V, |[_, key, _], _, old| old * size(key));
        let coded = sample.recode(Format::PerToken)?;
        verify_alike(harness, &sample, &coded, case.seed)
            .with_context(|| format!("with values growing by {growth} to {last}"))?;
    }
    Ok(())
}

fn parts_apart(harness: &Harness) -> Result<()> {
    let f16 = Case { dtype: DType::F16, kv_heads: 2, ..Case::mla(3) };
    let both = [steps(&Case::mla(1)), vec![Case::sparse_mla(16, 70), f16]].concat();
    both.iter().try_for_each(|case| verify_in(harness, Format::Apart([true; 2]), case))?;
    for apart in [[true, false], [false, true]] {
        verify_in(harness, Format::Apart(apart), &Case::mla(16))?;
    }
    // The queries may be apart whatever the cache is.
    let (mut plain, mut e4m3) =
        (uneven(&Case::mla(16))?, Sample::new(&Case { e4m3_cache: true, ..Case::mla(16) })?);
    for whole in [&mut plain.recode(Format::DeepSeekV32)?, &mut e4m3] {
        let apart = whole.recode(Format::Apart([true, false]))?;
        verify_alike(harness, whole, &apart, 0)?;
    }
    Ok(())
}

/// Each part is given in a copy of the whole tensor, in which the other's columns are NaN.
fn parts_as_views_of_one_tensor(harness: &Harness) -> Result<()> {
    let whole = Sample::new(&Case { q_len: 2, ..Case::mla(16) })?;
    let only = |tensor: &HostTensor, is_pe: bool| {
        let keep = |(index, &bits)| if (index % 576 >= 512) == is_pe { bits } else { POISON };
        HostTensor {
            buffer: tensor.elements().iter().enumerate().map(keep).collect(),
            lead: if is_pe { 512 } else { 0 },
        }
    };
    let (q, k) = (whole.problem.q_strides(), whole.problem.k_strides());
    let apart = Sample {
        problem: (whole.problem.clone())
            .with_q_strides(q)
            .with_q_pe_strides(q)
            .with_k_strides(k)
            .with_k_pe_strides(k),
        q: only(&whole.q, false),
        k: only(&whole.k, false),
        pe: [&whole.q, &whole.k].map(|tensor| Some(only(tensor, true))),
        ..whole.clone()
    };
    verify_alike(harness, &whole, &apart, 0)
}

fn sinks_of_the_output_type(harness: &Harness) -> Result<()> {
    for (dtype, shape) in
        [(DType::Bf16, HeadValues::PerSequenceAndHead), (DType::F16, HeadValues::PerHead)]
    {
        for case in steps(&Case { dtype, sinks: Some(Sinks::Random(shape)), ..Case::default() }) {
            let mut wide = Sample::new(&case)?;
            let bits: Vec<_> =
                wide.sinks.iter().flatten().map(|&sink| narrow(dtype, sink)).collect();
            wide.sinks = Some(bits.iter().map(|&bits| crate::widen(dtype, bits)).collect());
            let problem = wide.problem.clone().with_sink_type(BiasType::Output);
            let narrow = Sample { problem, sinks: None, sinks_16: Some(bits), ..wide.clone() };
            verify_alike(harness, &wide, &narrow, case.seed)?;
        }
    }
    Ok(())
}
