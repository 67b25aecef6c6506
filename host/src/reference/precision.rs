//! The two precisions that attention is computed in on the host.

use std::ops::{Add, Mul};

use half::{bf16, f16};

use crate::DType;

/// f32 or f64.
pub(super) trait Number:
    Copy + Default + From<f32> + Into<f64> + Add<Output = Self> + Mul<Output = Self>
{
}

impl Number for f32 {}
impl Number for f64 {}

/// Where a computation rounds.
pub(super) trait Precision {
    /// The type that products are summed in.
    type Sum: Number;

    /// Rounds a score, a weight or an output element, for queries of type `dtype`.
    fn round(dtype: DType, value: f64) -> Self::Sum;
}

/// f64 throughout.
pub(super) struct Exact;

/// f32 sums, with scores, weights and output rounded to Q's type. For 8-bit queries that means the
/// precision of e4m3 at any magnitude, as under an ideal scale.
pub(super) struct Unfused;

impl Precision for Exact {
    type Sum = f64;

    fn round(_: DType, value: f64) -> f64 {
        value
    }
}

impl Precision for Unfused {
    type Sum = f32;

    fn round(dtype: DType, value: f64) -> f32 {
        match dtype {
            DType::Bf16 => bf16::from_f64(value).to_f32(),
            DType::F16 => f16::from_f64(value).to_f32(),
            DType::E4m3 | DType::Int8 => to_e4m3_precision(value) as f32,
        }
    }
}

/// Keeps three bits of mantissa, with ties to even.
fn to_e4m3_precision(value: f64) -> f64 {
    const EXPONENT_FIELD: u64 = 0x7ff << 52;
    if !value.is_normal() {
        return value;
    }
    let last_place = f64::from_bits(value.to_bits() & EXPONENT_FIELD) / 8.0;
    (value / last_place).round_ties_even() * last_place
}

/// The dot product of two rows whose length is a multiple of 8.
pub(super) fn dot<P: Precision>(a: &[P::Sum], b: &[P::Sum]) -> f64 {
    // Separate running sums let the compiler use vector instructions.
    let mut lanes = [P::Sum::default(); 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        lanes = std::array::from_fn(|lane| lanes[lane] + a[lane] * b[lane]);
    }
    lanes.into_iter().fold(P::Sum::default(), Add::add).into()
}
