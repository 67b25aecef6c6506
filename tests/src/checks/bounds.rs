//! Sequences that are longer than the plan was told, and packed rows that belong to none.

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, Chip, DType, Splits};
use proptest::prelude::*;

use super::mixed::step;
use crate::case::{
    Bias, BiasPattern, Blocks, Case, Mask, MaskPattern, Packing, Padding, Statistics, Storage,
};
use crate::harness::{Harness, chip, describe};
use crate::outputs::{Outputs, expect_same_bits};
use crate::run::Run;
use crate::sample::Sample;
use crate::strategies::{
    Layer, any_storage, cases, masked, prefill_cases, sometimes_packed, split, wide_or_sparse_cases,
};

checks! { "bounds":
    one_short_and_far_too_low,
    low_bounds_are_hints,
    low_bounds_are_hints_when_wide_or_sparse,
    a_low_bound_keeps_invariant_bits,
    a_bound_that_sizes_a_tensor_gives_nan,
    padding_is_zeroed_when_asked,
}

const LAYERS: &[Layer] = &[sometimes_packed, any_storage, masked, split];

/// A sample under these bounds on its queries, if they are packed, and on its keys.
fn with_bounds(case: &Case, [queries, keys]: [usize; 2]) -> Result<Sample> {
    let mut sample = Sample::new(case)?;
    if sample.cu_seqlens_k.is_none() {
        sample.kv_lens = Some(case.lengths.iter().map(|&length| length as i32).collect());
    }
    let queries = if case.packing.is_some() { queries } else { case.q_len };
    sample.problem = sample.problem.with_q_len(queries).with_max_kv_len(keys);
    Ok(sample)
}

/// Holds a run under low bounds to what the reference gives under true ones.
fn verify_under(harness: &Harness, case: &Case, bounds: [usize; 2]) -> Result<Outputs> {
    let outputs = Run::new(harness.device_for(case.seed), &with_bounds(case, bounds)?)?.once()?;
    outputs.judge(&Sample::new(case)?)?;
    Ok(outputs)
}

fn one_short_and_far_too_low(harness: &Harness) -> Result<()> {
    for storage in [Storage::PACKED, Storage::paged(16), Storage::Dense] {
        let case = Case { storage, ..step(&[(100, 100), (1, 90)]) };
        for bounds in [[100, 99], [100, 4], [99, 100], [1, 1], [0, 0]] {
            verify_under(harness, &case, bounds)
                .with_context(|| format!("{bounds:?}, {}", describe(&case)))?;
        }
    }
    Ok(())
}

/// Each bound is a share, in 256ths, of the true one.
fn verify_under_shares(harness: &Harness, (case, [queries, keys]): &(Case, [u8; 2])) -> Result<()> {
    let lowered = |bound: usize, share: &u8| bound * usize::from(*share) / 256;
    verify_under(harness, case, [lowered(case.q_len, queries), lowered(case.longest(), keys)])
        .map(drop)
}

fn low_bounds_are_hints(harness: &Harness) -> Result<()> {
    let inputs = (prop_oneof![2 => cases(LAYERS), 1 => prefill_cases(LAYERS)], any::<[u8; 2]>());
    harness.for_all(inputs, |input| verify_under_shares(harness, input))
}

fn low_bounds_are_hints_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    let inputs = (wide_or_sparse_cases(LAYERS), any::<[u8; 2]>());
    harness.for_heavy(inputs, |input| verify_under_shares(harness, input))
}

fn a_low_bound_keeps_invariant_bits(harness: &Harness) -> Result<()> {
    let case = Case { splits: Splits::BatchInvariant, ..step(&[(3, 1500), (1, 40)]) };
    let (bounded, low) = (harness.verify(&case)?, verify_under(harness, &case, [1, 64])?);
    expect_same_bits(bounded.rows(), low.rows())
}

/// Of the three sequences, only the first keeps to both bounds.
fn a_bound_that_sizes_a_tensor_gives_nan(harness: &Harness) -> Result<()> {
    for [short, long] in [[2, 5], [70, 200]] {
        let plain = Case { wants: Statistics::ALL, ..step(&[(short, 100), (long, 100), (1, 101)]) };
        let masked = Case { mask: Some(Mask::new(MaskPattern::OneIn(2))), ..plain.clone() };
        let biased =
            Case { bias: Some(Bias::new(BiasType::F32, BiasPattern::Normal)), ..plain.clone() };
        let sage = (chip(harness.device()) == Chip::Sm90)
            .then(|| plain.with_sage(DType::Bf16, Blocks::default()));
        for case in [masked, biased].into_iter().chain(sage) {
            let sample = with_bounds(&case, [short, 100])?;
            let outputs = Run::new(harness.device(), &sample)?.once()?;
            outputs.judge(&sample).with_context(|| describe(&case))?;
            outputs.expect_nan_in(&[1, 2]).with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// Also where the last offsets go back to zero, as in a buffer that is only partly filled.
fn padding_is_zeroed_when_asked(harness: &Harness) -> Result<()> {
    let (before, after) = (3, 106);
    for (counts, dim) in [([1, 2, 0], 64), ([100, 50, 0], 72), ([20, 1, 0], 512)] {
        let packing = Some(Packing { counts: counts.into(), padding: Padding { before, after } });
        let sequences = counts.map(|queries| (queries, 110));
        let case = Case { packing, wants: Statistics::ALL, ..step(&sequences).with_dim(dim) };
        for goes_back in [false, true] {
            let mut sample = Sample::new(&case)?;
            sample.problem = sample.problem.with_zeroed_padding(true);
            sample.cu_seqlens_q.iter_mut().filter(|_| goes_back).for_each(|offsets| offsets[3] = 0);
            let outputs = Run::new(harness.device(), &sample)?.once()?;
            outputs.judge(&sample).with_context(|| describe(&case))?;
            let zeros = outputs.out.elements().iter().filter(|&&bits| bits == 0).count();
            ensure!(
                zeros >= (before + after) * case.heads() * dim,
                "only {zeros} elements are zero"
            );
        }
    }
    Ok(())
}
