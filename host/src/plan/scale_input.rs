//! The synchronous check of the factors on 8-bit tensors, and of score offsets.

use std::ops::Range;

use super::index_input::Sequence;
use crate::problem::Checked;
use crate::problem::ScaleLayout::PerBlock;
use crate::{Error, Result};

const NAMES: [&str; 3] = ["q_scale", "k_scale", "v_scale"];

/// Those tensors on the host, each as large as the problem asks. An absent one is empty.
pub(super) struct Scales<'a> {
    /// On Q, K and V.
    pub(super) factors: [&'a [f32]; 3],
    pub(super) score_offsets: &'a [f32],
}

impl Scales<'_> {
    /// Names the first value that `sequences` use and that is out of range.
    pub(super) fn check(
        &self,
        problem: &Checked,
        sequences: impl IntoIterator<Item = Sequence>,
    ) -> Result<()> {
        let [PerBlock(q), PerBlock(k), PerBlock(v)] = problem.scales() else {
            return (0..3)
                .try_for_each(|tensor| self.check_factors(tensor, 0..self.factors[tensor].len()));
        };
        for sequence in sequences.into_iter().filter(|sequence| !sequence.tokens.is_empty()) {
            let q_len = sequence.tokens.len();
            let [prefix, near] = sequence.keys_read(problem);
            let read =
                [(0, 0..q_len), (1, prefix.clone()), (1, near.clone()), (2, prefix), (2, near)];
            for (tensor, tokens) in read.into_iter().filter(|(_, tokens)| !tokens.is_empty()) {
                let heads = if tensor == 0 { problem.shape.heads } else { problem.shape.kv_heads };
                let blocks = [q, k, v][tensor];
                let first = tokens.start / blocks.tokens;
                let end = tokens.end.div_ceil(blocks.tokens);
                for head in 0..heads {
                    let row = (sequence.index * heads + head) * blocks.count;
                    self.check_factors(tensor, row + first..row + end)?;
                }
            }
            self.check_offsets(problem, &sequence)?;
        }
        Ok(())
    }

    fn check_factors(&self, tensor: usize, mut entries: Range<usize>) -> Result<()> {
        entries.try_for_each(|entry| match self.factors[tensor][entry] {
            factor if factor > 0.0 && factor.is_finite() => Ok(()),
            factor => Err(bad_entry(NAMES[tensor], factor, entry, "positive and finite")),
        })
    }

    fn check_offsets(&self, problem: &Checked, sequence: &Sequence) -> Result<()> {
        for token in sequence.tokens.clone() {
            for head in 0..problem.shape.heads {
                let entry = problem.strides.lse.offset(sequence.index, token, head);
                if let Some(&offset) = self.score_offsets.get(entry).filter(|x| !x.is_finite()) {
                    return Err(bad_entry("score_offsets", offset, entry, "finite"));
                }
            }
        }
        Ok(())
    }
}

pub(super) fn bad_entry(argument: &'static str, value: f32, entry: usize, allowed: &str) -> Error {
    Error::invalid(argument, format_args!("{value} at entry {entry}"), allowed)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cache, DType, Problem, Sage, Scale};

    const NAN: f32 = f32::NAN;

    /// Of a batch whose only queries, two, are in its last sequence.
    fn complaint(problem: &Problem, kv_len: usize, scales: Scales<'_>) -> Option<String> {
        let last = Sequence { index: problem.batch() - 1, tokens: 0..2, first_key: 0, kv_len };
        scales.check(&Checked::new(problem).unwrap(), [last]).err().map(|error| error.to_string())
    }

    #[test]
    fn every_factor_on_an_e4m3_tensor_is_positive_and_finite() {
        let problem =
            Problem::new(DType::E4m3, 2, 16, Cache::dense(4)).with_v_scale(Scale::PerHead);
        let with = |factor| {
            complaint(
                &problem,
                0,
                Scales { factors: [&[], &[], &[1.0, factor]], score_offsets: &[] },
            )
        };
        assert_eq!(with(1e-30), None);
        for bad in [0.0, -1.0, NAN, f32::INFINITY] {
            let expected = format!("v_scale is {bad} at entry 1, but must be positive and finite");
            assert_eq!(with(bad), Some(expected));
        }
    }

    #[test]
    fn block_scales_and_offsets_matter_only_where_they_are_used() {
        let problem = Problem::new(DType::Int8, 1, 16, Cache::dense(64))
            .with_batch(2)
            .with_q_len(2)
            .with_window(Some(14), None)
            .with_sage(Sage::new());
        let k_scale = [NAN, NAN, NAN, NAN, NAN, 1.0, 1.0, NAN];
        let with = |kv_len, q_scale, offset| {
            let factors: [&[f32]; 3] = [&[NAN, NAN, 1.0, q_scale], &k_scale, &[NAN, 1.0]];
            complaint(&problem, kv_len, Scales { factors, score_offsets: &[NAN, NAN, 0.0, offset] })
        };
        assert_eq!(with(32, 1.0, -5.0), None);
        assert_eq!(with(48, 1.0, -5.0), None);
        for (found, start) in [
            (with(31, 1.0, 0.0), "k_scale is NaN at entry 4"),
            (with(49, 1.0, 0.0), "k_scale is NaN at entry 7"),
            (with(32, 0.0, 0.0), "q_scale is 0 at entry 3"),
            (with(32, 1.0, NAN), "score_offsets is NaN at entry 3"),
        ] {
            assert!(found.as_ref().is_some_and(|found| found.starts_with(start)), "{found:?}");
        }
    }
}
