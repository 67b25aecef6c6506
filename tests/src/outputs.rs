//! What a run wrote, and the ways to judge it.

use anyhow::{Result, bail, ensure};
use fmha::Problem;
use fmha::internal::Expected;

use crate::sample::{POISON, Sample, widen};

/// A NaN that arithmetic does not produce.
pub const LSE_POISON: u32 = 0xffa5_a5a5;

/// The whole output and LSE buffers after a run. Both were poison before it.
pub struct Outputs {
    pub problem: Problem,
    pub out: Vec<u16>,
    /// The elements of `out` before its first row.
    pub out_lead: usize,
    pub lse: Option<Vec<f32>>,
}

/// The result for one query in one head.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    /// The sequence, query and head.
    pub at: [usize; 3],
    pub bits: &'a [u16],
    pub lse: Option<f32>,
}

impl Outputs {
    /// Holds the result to the accuracy rule, and checks that nothing else was written.
    pub fn judge(&self, sample: &Sample) -> Result<()> {
        let expected = Expected::new(&sample.problem, &sample.inputs())?;
        let report = expected.judge(&self.out[self.out_lead..], self.lse.as_deref())?;
        ensure!(report.passed(), "{report}");
        self.expect_gaps_untouched()
    }

    /// Every row, by sequence, then query, then head.
    pub fn rows(&self) -> impl Iterator<Item = Row<'_>> {
        let (q_len, heads) = (self.problem.q_len(), self.problem.heads());
        (0..self.problem.batch() * q_len * heads).map(move |index| {
            let at @ [sequence, query, head] =
                [index / heads / q_len, index / heads % q_len, index % heads];
            let lse_index = self.problem.lse_strides().offset(sequence, query, head);
            Row {
                at,
                bits: &self.out[self.row_start(at)..][..self.problem.value_dim()],
                lse: self.lse.as_ref().map(|lse| lse[lse_index]),
            }
        })
    }

    /// The rows of one sequence.
    pub fn sequence(&self, sequence: usize) -> impl Iterator<Item = Row<'_>> {
        self.rows().filter(move |row| row.at[0] == sequence)
    }

    /// The elements of a row.
    pub fn values(&self, row: Row<'_>) -> impl Iterator<Item = f32> {
        row.bits.iter().map(|&bits| widen(self.problem.dtype(), bits))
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

    fn row_start(&self, [sequence, query, head]: [usize; 3]) -> usize {
        self.out_lead + self.problem.out_strides().offset(sequence, query, head)
    }

    fn expect_gaps_untouched(&self) -> Result<()> {
        let mut gaps = self.out.clone();
        for row in self.rows() {
            gaps[self.row_start(row.at)..][..row.bits.len()].fill(POISON);
        }
        if let Some(index) = gaps.iter().position(|&bits| bits != POISON) {
            bail!("element {index} of the output buffer is in no row, but was written");
        }
        let mut past_lse = self.lse.iter().flatten().skip(self.rows().count());
        ensure!(
            past_lse.all(|lse| lse.to_bits() == LSE_POISON),
            "the LSE was written past its end"
        );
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
        let same_lse = a.lse.map(f32::to_bits) == b.lse.map(f32::to_bits);
        ensure!(same_lse, "the LSE of row {:?} was {:?} and is now {:?}", a.at, a.lse, b.lse);
    }
    Ok(())
}
