//! Tensors of either 16-bit float are held as bits, so that no other code depends on which.

use fmha::{DType, bf16, f16};

/// A NaN in both types.
pub const NAN: u16 = 0x7fff;

/// The bits of the nearest `dtype` value.
pub fn round(dtype: DType, value: f64) -> u16 {
    match dtype {
        DType::F16 => f16::from_f64(value).to_bits(),
        _ => bf16::from_f64(value).to_bits(),
    }
}

pub fn widen(dtype: DType, bits: u16) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    }
}
