//! The bounds of the two modes that approximate. Each is the accuracy rule and a slack.

use anyhow::{Result, ensure};
use fmha::reference::Output;

use super::{Outputs, Row};
use crate::Expected;
use crate::sample::Sample;

/// The LSE's tolerance is this much wider with 8-bit queries.
const EIGHT_BIT_LSE: f64 = 8.0;

/// The errors that one row may have. That of `sum` is in its logarithm.
struct Allowed {
    out: f64,
    lse: f64,
    max: f64,
    sum: f64,
}

impl Outputs {
    /// Sage, quantising by itself, may lose twice what the reference does on input rounded to the
    /// same steps, and what a kernel may lose on such input.
    pub(super) fn judge_quantising(&self, sample: &Sample, quantised: &Sample) -> Result<()> {
        let (exact, rounded) = (sample.expected()?, quantised.expected()?);
        let rule = self.allowed_by_rule(&rounded);
        let (exact, rounded) = (exact.exact(), rounded.exact());
        let twice = |of: fn(&Output) -> &[f64], scale: fn(f64) -> f64| {
            let pairs = of(exact).iter().zip(of(rounded));
            2.0 * pairs.map(|(&a, &b)| distance(scale(a), scale(b))).fold(0.0, f64::max)
        };
        let (out, lse) = (twice(|all| &all.out, |x| x), twice(|all| &all.lse, |x| x));
        let (max, sum) = (twice(|all| &all.row_max, |x| x), twice(|all| &all.row_sum, f64::ln));
        self.expect_within(exact, |row| {
            let tolerance = EIGHT_BIT_LSE * self.lse_tolerance(exact.lse[row.index]);
            Allowed {
                out: rule + out,
                lse: tolerance + lse,
                max: tolerance + max,
                sum: tolerance + sum,
            }
        })
    }

    /// Skip-Softmax leaves out less than `factor` times a row's largest weight, and never that one.
    pub(super) fn judge_skipping(&self, sample: &Sample, factor: f32) -> Result<()> {
        let expected = sample.expected()?;
        let (exact, rule) = (expected.exact(), self.allowed_by_rule(&expected));
        let width = if self.problem.dtype().bytes() == 1 { EIGHT_BIT_LSE } else { 1.0 };
        // A pool has up to one entry for each key.
        let factor = f64::from(factor) * if sample.compressed_k.is_some() { 2.0 } else { 1.0 };
        let largest_value = f64::from(sample.largest_value());
        self.expect_within(exact, |row| {
            let left_out = (factor / exact.row_sum[row.index]).min(1.0);
            let tolerance = width * self.lse_tolerance(exact.lse[row.index]);
            let lse = tolerance + factor.ln_1p();
            Allowed { out: rule + 2.0 * left_out * largest_value, lse, max: tolerance, sum: lse }
        })
    }

    fn allowed_by_rule(&self, expected: &Expected) -> f64 {
        expected.judge(self.out.elements(), None).allowed_error
    }

    fn lse_tolerance(&self, lse: f64) -> f64 {
        let relative = if self.problem.softcap().is_some() { 1e-3 } else { 1e-5 };
        2e-3 + if lse.is_finite() { relative * lse.abs() } else { 0.0 }
    }

    fn expect_within(&self, exact: &Output, allowed: impl Fn(Row<'_>) -> Allowed) -> Result<()> {
        let dim = self.problem.value_dim();
        for row in self.rows() {
            let (allowed, index) = (allowed(row), row.index);
            let elements = self.values(row).zip(&exact.out[index * dim..][..dim]);
            let elements = elements.map(|(a, &b)| ("an element", Some(a.into()), b, allowed.out));
            let statistics = [
                ("the LSE", row.lse.map(f64::from), exact.lse[index], allowed.lse),
                ("row_max", row.max.map(f64::from), exact.row_max[index], allowed.max),
                (
                    "ln(row_sum)",
                    row.sum.map(|sum| sum.ln().into()),
                    exact.row_sum[index].ln(),
                    allowed.sum,
                ),
            ];
            for (name, found, exact, allowed) in elements.chain(statistics) {
                let Some(found) = found else { continue };
                ensure!(
                    distance(found, exact) <= allowed,
                    "{name} of row {:?} is {found}, and not within {allowed:.2e} of {exact}",
                    row.at
                );
            }
        }
        Ok(())
    }
}

/// Zero between equal infinities, and where the reference refuses a row too.
fn distance(found: f64, exact: f64) -> f64 {
    if found == exact || (found.is_nan() && exact.is_nan()) { 0.0 } else { (found - exact).abs() }
}
