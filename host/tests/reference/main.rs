//! The reference, on problems whose answers are known in closed form.

mod bias_and_mask;
mod compressed;
mod formula;
mod lists;
mod merge;
mod packed;
mod quantised;

use fmha::reference::Output;
use fmha::{Cache, DType, Problem, f16};

const DIM: usize = 8;
const NOTHING: f64 = f64::NEG_INFINITY;

/// A row of `DIM` equal elements for each value.
fn rows(values: impl IntoIterator<Item = f32>) -> Vec<f16> {
    values.into_iter().flat_map(|value| [f16::from_f32(value); DIM]).collect()
}

fn one_head(keys: usize) -> Problem {
    Problem::new(DType::F16, 1, DIM, Cache::dense(keys))
}

#[track_caller]
fn assert_close(found: &[f64], expected: &[f64]) {
    let close = |(a, b): (&f64, &f64)| a == b || (a - b).abs() < 1e-6 || (a.is_nan() && b.is_nan());
    let same = found.len() == expected.len() && found.iter().zip(expected).all(close);
    assert!(same, "found {found:?}, expected {expected:?}");
}

#[track_caller]
fn assert_rows(output: &Output, expected: &[f64]) {
    let expected: Vec<f64> = expected.iter().flat_map(|&value| [value; DIM]).collect();
    assert_close(&output.out, &expected);
}
