//! What a run wrote, and the ways to judge it.

mod approximate;

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use fmha::Problem;

use crate::case::Statistics;
use crate::sample::{HostTensor, POISON, POISON_F32, Sample, epsilon, widen};

/// The whole output buffers after a run. All were poison before it.
pub struct Outputs {
    pub problem: Problem,
    pub cu_seqlens_q: Option<Vec<i32>>,
    pub out: HostTensor,
    pub statistics: Statistics<Option<Vec<f32>>>,
    /// Tiles skipped and tiles seen, over all runs so far, if the problem has Skip-Softmax.
    pub skip_counts: Option<[u32; 2]>,
}

/// The result for one query in one head.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// The sequence, query and head.
    pub at: [usize; 3],
    pub bits: &'a [u16],
    pub lse: Option<f32>,
    pub max: Option<f32>,
    pub sum: Option<f32>,
    /// Its offset in the output.
    start: usize,
    /// Its place in the LSE.
    index: usize,
}

impl Outputs {
    /// Holds the result to the accuracy rule, or to the bound of a mode that approximates, and checks
    /// that nothing else was written.
    pub fn judge(&self, sample: &Sample) -> Result<()> {
        match (&sample.quantised, sample.problem.skip_softmax()) {
            (Some(quantised), _) => self.judge_quantising(sample, quantised)?,
            (_, Some(factor)) if factor > 0.0 => self.judge_skipping(sample, factor)?,
            _ => self.judge_by_rule(sample)?,
        }
        self.expect_gaps_untouched()
    }

    fn judge_by_rule(&self, sample: &Sample) -> Result<()> {
        let Statistics { lse, row_max, row_sum } = &self.statistics;
        let expected = sample.expected()?;
        let report = expected.judge(self.out.elements(), lse.as_deref());
        ensure!(report.passed(), "{report}");
        if let Some(row_max) = row_max {
            let report = expected.judge_row_max(row_max);
            ensure!(report.passed(), "row_max: {report}");
        }
        if let Some(row_sum) = row_sum {
            let report = expected.judge_row_sum(row_sum);
            ensure!(report.passed(), "row_sum: {report}");
        }
        Ok(())
    }

    /// Every row, by sequence, then query, then head.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.problem.batch()).flat_map(|sequence| self.sequence(sequence))
    }

    /// The rows of one sequence.
    pub fn sequence(&self, sequence: usize) -> impl Iterator<Item = Row<'_>> {
        let ((outer, tokens), heads) = (self.tokens(sequence), self.problem.heads());
        let (out_strides, lse_strides) = (self.problem.out_strides(), self.problem.lse_strides());
        (0..tokens.len() * heads).map(move |row| {
            let (query, head) = (row / heads, row % heads);
            let start = out_strides.offset(outer, tokens.start + query, head);
            let index = lse_strides.offset(outer, tokens.start + query, head);
            let entry = |values: &Option<Vec<f32>>| values.as_ref().map(|values| values[index]);
            Row {
                at: [sequence, query, head],
                bits: &self.out.elements()[start..][..self.problem.value_dim()],
                lse: entry(&self.statistics.lse),
                max: entry(&self.statistics.row_max),
                sum: entry(&self.statistics.row_sum),
                start,
                index,
            }
        })
    }

    /// The elements of a row.
    pub fn values(&self, row: Row<'_>) -> impl Iterator<Item = f32> {
        row.bits.iter().map(|&bits| widen(self.problem.out_dtype(), bits))
    }

    /// Checks that every element of a row is exactly `expected`.
    pub fn expect_row(&self, row: Row<'_>, expected: f32) -> Result<()> {
        match self.values(row).find(|&found| found != expected) {
            Some(found) => bail!("row {:?} holds {found}, not {expected}", row.at),
            None => Ok(()),
        }
    }

    /// Checks that every element of the output is exactly `expected`.
    pub fn expect_all(&self, expected: f32) -> Result<()> {
        self.rows().try_for_each(|row| self.expect_row(row, expected))
    }

    /// Checks that a row gave one score of zero to each of `values`, and saw nothing else.
    pub fn expect_mean(&self, row: Row<'_>, values: impl IntoIterator<Item = usize>) -> Result<()> {
        let values: Vec<_> = values.into_iter().collect();
        if values.is_empty() {
            return self.expect_empty(row, f32::NEG_INFINITY);
        }
        let (count, lse) = (values.len() as f32, row.lse.unwrap_or(f32::NAN));
        let is_close = (lse - count.ln()).abs() < 1e-4;
        ensure!(is_close, "row {:?} saw {} keys, not {count}", row.at, lse.exp());
        let mean = values.iter().sum::<usize>() as f32 / count;
        let last_place = mean * epsilon(self.problem.out_dtype());
        for found in self.values(row) {
            ensure!(
                (found - mean).abs() <= last_place,
                "row {:?} holds {found}, not {mean}",
                row.at
            );
        }
        Ok(())
    }

    /// Checks that a row is one that saw no key. Its LSE is then the sink, or minus infinity.
    pub fn expect_empty(&self, row: Row<'_>, lse: f32) -> Result<()> {
        let found = row.lse.unwrap_or(f32::NAN);
        let close = found == lse || (found - lse).abs() < 1e-5;
        ensure!(close, "row {:?} sees no key, but its LSE is {found} and not {lse}", row.at);
        self.expect_row(row, 0.0)
    }

    /// Checks that these sequences are NaN in every output, and that no other is in any.
    pub fn expect_nan_in(&self, sequences: &[usize]) -> Result<()> {
        for row in self.rows() {
            let is_bad = sequences.contains(&row.at[0]);
            let mut values = self.values(row).chain(row.lse).chain(row.max).chain(row.sum);
            ensure!(
                values.all(|value| value.is_nan() == is_bad),
                "row {:?}: NaN is not {is_bad}",
                row.at
            );
        }
        Ok(())
    }

    pub fn is_untouched(&self) -> bool {
        self.out.buffer.iter().all(|&bits| bits == POISON)
    }

    /// The outer index of a sequence's queries, and those of their tokens that lie in the tensor.
    fn tokens(&self, sequence: usize) -> (usize, Range<usize>) {
        let Some((offsets, tokens)) = self.cu_seqlens_q.as_ref().zip(self.problem.packed_queries())
        else {
            return (sequence, 0..self.problem.q_len());
        };
        let clamped = |entry: usize| (offsets[entry].max(0) as usize).min(tokens);
        let start = clamped(sequence);
        (0, start..clamped(sequence + 1).max(start))
    }

    /// The packed rows that a run zeroes, as their places in the output and in the LSE.
    fn zeroed_rows(&self) -> Vec<[usize; 2]> {
        let problem = &self.problem;
        let claimed: Vec<_> =
            (0..problem.batch()).map(|sequence| self.tokens(sequence).1).collect();
        let tokens = problem.packed_queries().filter(|_| problem.zeroed_padding()).unwrap_or(0);
        let padding = (0..tokens).filter(|token| claimed.iter().all(|own| !own.contains(token)));
        let places = |token, head| {
            [problem.out_strides(), problem.lse_strides()].map(|it| it.offset(0, token, head))
        };
        padding
            .flat_map(|token| (0..problem.heads()).map(move |head| places(token, head)))
            .collect()
    }

    /// Checks that every row was written, even with NaN, and that nothing else was but zeroed padding.
    pub fn expect_gaps_untouched(&self) -> Result<()> {
        let (mut gaps, padding, dim) =
            (self.out.clone(), self.zeroed_rows(), self.problem.value_dim());
        for row in self.rows() {
            ensure!(!row.bits.contains(&POISON), "row {:?} was not written whole", row.at);
            gaps.elements_mut()[row.start..][..dim].fill(POISON);
        }
        for &[start, _] in &padding {
            let row = &mut gaps.elements_mut()[start..][..dim];
            ensure!(
                row.iter().all(|&bits| bits == 0),
                "the padding at element {start} is not zero"
            );
            row.fill(POISON);
        }
        if let Some(index) = gaps.buffer.iter().position(|&bits| bits != POISON) {
            bail!("element {index} of the output buffer is in no row, but was written");
        }

        let Statistics { lse, row_max, row_sum } = self.statistics.clone();
        let no_key = f32::NEG_INFINITY;
        for (name, gaps, empty) in
            [("lse", lse, no_key), ("row_max", row_max, no_key), ("row_sum", row_sum, 0.0)]
        {
            let Some(mut gaps) = gaps else { continue };
            self.rows().for_each(|row| gaps[row.index] = POISON_F32);
            for &[_, index] in &padding {
                let found = std::mem::replace(&mut gaps[index], POISON_F32);
                ensure!(found == empty, "{name}[{index}] is padding, but holds {found}");
            }
            if let Some(index) = gaps.iter().position(|gap| gap.to_bits() != POISON_F32.to_bits()) {
                bail!("{name}[{index}] belongs to no row, but was written");
            }
        }
        Ok(())
    }
}

/// Checks that two lists of rows agree in every bit.
pub fn expect_same_bits<'a, 'b>(
    first: impl Iterator<Item = Row<'a>>,
    second: impl Iterator<Item = Row<'b>>,
) -> Result<()> {
    let (first, second): (Vec<_>, Vec<_>) = (first.collect(), second.collect());
    ensure!(first.len() == second.len(), "{} rows against {}", first.len(), second.len());
    for (a, b) in first.iter().zip(&second) {
        if let Some(column) = a.bits.iter().zip(b.bits).position(|(a, b)| a != b) {
            let (was, is) = (a.bits[column], b.bits[column]);
            bail!("row {:?}, column {column} was {was:#06x} and is now {is:#06x}", a.at);
        }
        for (name, was, is) in [("LSE", a.lse, b.lse), ("max", a.max, b.max), ("sum", a.sum, b.sum)]
        {
            let same = was.map(f32::to_bits) == is.map(f32::to_bits);
            ensure!(same, "the {name} of row {:?} was {was:?} and is now {is:?}", a.at);
        }
    }
    Ok(())
}
