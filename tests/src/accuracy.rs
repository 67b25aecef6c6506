//! The accuracy rule that every kernel is held to.

use std::convert::identity;
use std::fmt;

use fmha::reference::{self, Inputs, Output, Row};
use fmha::{DType, Layout, Problem, Result, bf16, f16};

use crate::sample::widen;

/// Outputs count as cancelled when the largest is below this share of the size that terms of random
/// sign would sum to. Rounding errors do not cancel with them, so no relative bound can hold.
const CANCELLATION: f64 = 0.5;

/// The right answer to one problem, and how far from it a kernel may be.
///
/// Packed rows that belong to no sequence are not judged. Rows whose input cannot be honoured must be NaN.
#[derive(Clone, Debug)]
pub struct Expected {
    problem: Problem,
    exact: Output,
    largest_output: f64,
    plain_error: f64,
    allowed_error: f64,
}

/// How a kernel's result measures up.
#[derive(Clone, Debug)]
pub struct Report {
    /// The largest error of any output element. Infinite for a NaN.
    pub error: f64,
    /// The sequence, query, head and dimension of that element.
    pub error_at: [usize; 4],
    /// The most that the rule allows.
    pub allowed_error: f64,
    /// The largest error of [`reference::unfused_attention`].
    pub plain_error: f64,
    /// The largest magnitude in the exact output.
    pub largest_output: f64,
    /// The error of the LSE that comes closest to its tolerance, or goes furthest past it.
    pub lse_error: f64,
    /// The sequence, query and head of that LSE.
    pub lse_error_at: [usize; 3],
    /// Its tolerance.
    pub allowed_lse_error: f64,
}

/// How a result with one value for each row measures up, at the row that comes closest to its
/// tolerance or goes furthest past it.
#[derive(Clone, Debug)]
pub struct RowReport {
    /// The error. Infinite for a NaN.
    pub error: f64,
    /// The sequence, query and head.
    pub error_at: [usize; 3],
    /// The tolerance of that row's LSE.
    pub allowed_error: f64,
}

impl Expected {
    /// Computes the reference and plain attention.
    pub fn new(problem: &Problem, inputs: &Inputs<'_>) -> Result<Self> {
        let exact = reference::attention(problem, inputs)?;
        let plain = reference::unfused_attention(problem, inputs)?;
        let problem = problem.clone();
        let (mut largest_output, mut plain_error) = (0.0, 0.0);
        for row in exact.rows.iter().filter(|row| !row.is_refused) {
            for (&plain, &exact) in
                row_of(&plain, &problem, row).iter().zip(row_of(&exact, &problem, row))
            {
                largest_output = exact.abs().max(largest_output);
                plain_error = distance(plain, exact).max(plain_error);
            }
        }

        let (mantissa_bits, min_normal, relative_bound) = match problem.dtype() {
            DType::Bf16 => (7, bf16::MIN_POSITIVE.to_f64(), 0.01),
            DType::F16 => (10, f16::MIN_POSITIVE.to_f64(), 0.003),
            _ => (3, bf16::MIN_POSITIVE.to_f64(), 0.08),
        };
        let last_place =
            (largest_output.max(min_normal).log2().floor() - f64::from(mantissa_bits)).exp2();
        let mut allowed_error = 2.0 * plain_error + last_place;
        if largest_output >= min_normal.max(CANCELLATION * exact.uncancelled_size) {
            allowed_error = allowed_error.min(relative_bound * largest_output);
        }
        Ok(Self { problem, exact, largest_output, plain_error, allowed_error })
    }

    /// The f64 reference.
    pub fn exact(&self) -> &Output {
        &self.exact
    }

    /// Measures the bits of a kernel's output, laid out by the problem's `out_strides`, and its LSE.
    pub fn judge(&self, out: &[u16], lse: Option<&[f32]>) -> Report {
        let problem = &self.problem;
        let lse = match lse {
            Some(lse) => self.judge_rows(lse, &self.exact.lse, identity),
            None => RowReport::flawless(problem),
        };
        let mut report = Report {
            error: 0.0,
            error_at: [0; 4],
            allowed_error: self.allowed_error,
            plain_error: self.plain_error,
            largest_output: self.largest_output,
            lse_error: lse.error,
            lse_error_at: lse.error_at,
            allowed_lse_error: lse.allowed_error,
        };
        for row in &self.exact.rows {
            let start = problem.out_strides().offset(row.sequence, row.token, row.head);
            for (dim, &exact) in row_of(&self.exact, problem, row).iter().enumerate() {
                let error = error(row, widen(problem.out_dtype(), out[start + dim]).into(), exact);
                if error > report.error {
                    report.error = error;
                    report.error_at = [row.sequence, row.query, row.head, dim];
                }
            }
        }
        report
    }

    /// Measures a kernel's row maxima, with the LSE's tolerance.
    pub fn judge_row_max(&self, row_max: &[f32]) -> RowReport {
        self.judge_rows(row_max, &self.exact.row_max, identity)
    }

    /// Measures the logarithms of a kernel's row sums, with the LSE's tolerance.
    pub fn judge_row_sum(&self, row_sum: &[f32]) -> RowReport {
        self.judge_rows(row_sum, &self.exact.row_sum, f64::ln)
    }

    /// Compares values after `to_score` has brought them to the LSE's scale.
    fn judge_rows(&self, found: &[f32], exact: &[f64], to_score: fn(f64) -> f64) -> RowReport {
        let problem = &self.problem;
        let mut worst = RowReport::flawless(problem);
        for row @ &Row { sequence, query, token, head, .. } in &self.exact.rows {
            let index = problem.lse_strides().offset(sequence, token, head);
            let error = error(row, to_score(found[index].into()), to_score(exact[index]));
            let allowed_error = lse_tolerance(problem, self.exact.lse[index]);
            if error / allowed_error > worst.error / worst.allowed_error {
                worst = RowReport { error, error_at: [sequence, query, head], allowed_error };
            }
        }
        worst
    }
}

impl RowReport {
    fn flawless(problem: &Problem) -> Self {
        Self { error: 0.0, error_at: [0; 3], allowed_error: lse_tolerance(problem, 0.0) }
    }

    /// Whether every row is within the rule.
    pub fn passed(&self) -> bool {
        self.error <= self.allowed_error
    }
}

impl fmt::Display for RowReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { error, error_at, allowed_error } = self;
        write!(f, "error {error:.2e} at {error_at:?} (allowed {allowed_error:.2e})")
    }
}

impl Report {
    /// Whether every element is within the rule.
    pub fn passed(&self) -> bool {
        self.error.is_finite()
            && self.error <= self.allowed_error
            && self.lse_error <= self.allowed_lse_error
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "output error {:.2e} at {:?} (allowed {:.2e}, plain attention {:.2e}, largest output \
             {:.2e}); LSE error {:.2e} at {:?} (allowed {:.2e})",
            self.error,
            self.error_at,
            self.allowed_error,
            self.plain_error,
            self.largest_output,
            self.lse_error,
            self.lse_error_at,
            self.allowed_lse_error,
        )
    }
}

fn row_of<'a>(output: &'a Output, problem: &Problem, row: &Row) -> &'a [f64] {
    // The reference's rows follow Q's, as the LSE's do unless they have a layout of their own.
    let layout = if problem.packed_queries().is_some() { Layout::Bshd } else { problem.layout() };
    let strides = problem.clone().with_lse_layout(layout).lse_strides();
    let index = strides.offset(row.sequence, row.token, row.head);
    &output.out[index * problem.value_dim()..][..problem.value_dim()]
}

fn lse_tolerance(problem: &Problem, exact: f64) -> f64 {
    // The GPU's tanh is good to about 2^-11 of its value.
    let relative = if problem.softcap().is_some() { 1e-3 } else { 1e-5 };
    let tolerance = 2e-3 + if exact.is_finite() { relative * exact.abs() } else { 0.0 };
    if problem.dtype().bytes() == 1 { 8.0 * tolerance } else { tolerance }
}

fn error(row: &Row, found: f64, exact: f64) -> f64 {
    if found.is_nan() && row.is_refused { 0.0 } else { distance(found, exact) }
}

/// Zero between equal infinities, and infinite from a NaN, so that no maximum can lose it.
fn distance(found: f64, exact: f64) -> f64 {
    match (found - exact).abs() {
        _ if found == exact => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    }
}
