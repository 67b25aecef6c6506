//! The accuracy rule that every kernel is held to.

use std::fmt;

use crate::problem::Checked;
use crate::reference::{self, Exact, Inputs, Output, Plain, Source};
use crate::{DType, Element, Problem, Result};

/// Outputs count as cancelled when the largest is below this share of the size that terms of random
/// sign would sum to. Rounding errors do not cancel with them, so no relative bound can hold.
const CANCELLATION: f64 = 0.5;

/// Attention as a framework computes it unfused: f32 sums, with scores, weights and output rounded
/// to the input type.
pub fn plain_attention(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    reference::evaluate::<Plain>(problem, inputs)
}

/// The right answer to one problem, and how far from it a kernel may be.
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
    /// The largest error of [`plain_attention`].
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

impl Expected {
    /// Computes the reference and plain attention.
    pub fn new(problem: &Problem, inputs: &Inputs<'_>) -> Result<Self> {
        let exact = reference::evaluate::<Exact>(problem, inputs)?;
        let plain = plain_attention(problem, inputs)?;
        let largest_output = exact.out.iter().fold(0.0, |max, value| value.abs().max(max));
        let plain_error =
            plain.out.iter().zip(&exact.out).map(|(&a, &b)| distance(a, b)).fold(0.0, f64::max);

        let (mantissa_bits, min_normal, relative_bound) = match problem.dtype() {
            DType::Bf16 => (7, half::bf16::MIN_POSITIVE.to_f64(), 0.01),
            DType::F16 => (10, half::f16::MIN_POSITIVE.to_f64(), 0.003),
        };
        let last_place =
            (largest_output.max(min_normal).log2().floor() - f64::from(mantissa_bits)).exp2();
        let mut allowed_error = 2.0 * plain_error + last_place;
        if largest_output >= min_normal.max(CANCELLATION * exact.uncancelled_size) {
            allowed_error = allowed_error.min(relative_bound * largest_output);
        }
        Ok(Self { problem: problem.clone(), exact, largest_output, plain_error, allowed_error })
    }

    /// The f64 reference.
    pub fn exact(&self) -> &Output {
        &self.exact
    }

    /// Measures a kernel's output, laid out by the problem's `out_strides`, and its LSE.
    pub fn judge<T: Element>(&self, out: &[T], lse: Option<&[f32]>) -> Result<Report> {
        let problem = Checked::new(&self.problem)?;
        let operands = problem.operands();
        let out = Source::new(out).checked(&operands.out)?;
        if let Some(lse) = lse {
            operands.lse.check_given(operands.lse.kind, lse.len())?;
        }

        let mut report = Report {
            error: 0.0,
            error_at: [0; 4],
            allowed_error: self.allowed_error,
            plain_error: self.plain_error,
            largest_output: self.largest_output,
            lse_error: 0.0,
            lse_error_at: [0; 3],
            allowed_lse_error: lse_tolerance(&problem, 0.0),
        };
        let (heads, q_len, value_dim) = (problem.heads, problem.q_len, problem.value_dim);
        for index in 0..problem.sizes.lse {
            let (sequence, query, head) =
                (index / heads / q_len, index / heads % q_len, index % heads);
            let row = problem.lse_strides.offset(sequence, query, head);
            let found = &out[problem.out_strides.offset(sequence, query, head)..];
            for (dim, &exact) in self.exact.out[row * value_dim..][..value_dim].iter().enumerate() {
                let error = distance(reference::widen(problem.dtype, found[dim]).into(), exact);
                if error > report.error {
                    report.error = error;
                    report.error_at = [sequence, query, head, dim];
                }
            }
            if let Some(lse) = lse {
                let error = distance(lse[row].into(), self.exact.lse[row]);
                let allowed = lse_tolerance(&problem, self.exact.lse[row]);
                if error / allowed > report.lse_error / report.allowed_lse_error {
                    report.lse_error = error;
                    report.lse_error_at = [sequence, query, head];
                    report.allowed_lse_error = allowed;
                }
            }
        }
        Ok(report)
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

fn lse_tolerance(problem: &Checked, exact: f64) -> f64 {
    // The GPU's tanh is good to about 2^-11 of its value.
    let relative = if problem.softcap.is_some() { 1e-3 } else { 1e-5 };
    2e-3 + if exact.is_finite() { relative * exact.abs() } else { 0.0 }
}

/// Zero between equal infinities, and infinite from a NaN, so that no maximum can lose it.
fn distance(found: f64, exact: f64) -> f64 {
    match (found - exact).abs() {
        _ if found == exact => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    }
}
