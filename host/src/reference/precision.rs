//! The two precisions that attention is computed in on the host.

use std::ops::{Add, Mul};

use half::{bf16, f16};

use crate::DType;

/// Where a computation rounds.
pub(crate) trait Precision {
    /// The type that products are summed in.
    type Sum: Copy
        + Default
        + From<f32>
        + Into<f64>
        + Add<Output = Self::Sum>
        + Mul<Output = Self::Sum>;

    /// Rounds a score, a weight or an output element.
    fn round(dtype: DType, value: f64) -> Self::Sum;
}

/// f64 throughout.
pub(crate) struct Exact;

/// f32 sums, with scores, weights and output rounded to the input type.
pub(crate) struct Plain;

impl Precision for Exact {
    type Sum = f64;

    fn round(_: DType, value: f64) -> f64 {
        value
    }
}

impl Precision for Plain {
    type Sum = f32;

    fn round(dtype: DType, value: f64) -> f32 {
        match dtype {
            DType::Bf16 => bf16::from_f64(value).to_f32(),
            DType::F16 => f16::from_f64(value).to_f32(),
        }
    }
}

/// The value of an element's bits.
#[inline]
pub(crate) fn widen(dtype: DType, bits: u16) -> f32 {
    match dtype {
        DType::Bf16 => bf16::from_bits(bits).to_f32(),
        DType::F16 => f16::from_bits(bits).to_f32_const(),
    }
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
