//! The values that a row stands for, in the formats that round each product with its scale.

use half::bf16;

use super::Elements;
use super::precision::{Precision, Unfused};
use crate::DType;
use crate::problem::DeepSeek;

/// The product, in f32 and then in Q's type.
pub(super) fn dequantised(dtype: DType, value: f32, scale: f32) -> f32 {
    Unfused::round(dtype, (value * scale).into())
}

/// A `column` of one of DeepSeek's rows, given where in `cache` it and its scales start.
pub(super) fn deepseek(
    format: DeepSeek,
    cache: Elements<'_>,
    [row, scales]: [usize; 2],
    column: usize,
) -> f32 {
    if let Some(past) = column.checked_sub(format.quantised()) {
        return bf16::from_le_bytes(cache.bytes(row + format.pe_offset() + 2 * past)).to_f32();
    }
    let block = column / format.block;
    let scale = match format.has_footer {
        true => 2f64.powi(i32::from(cache.bytes::<1>(scales + block)[0]) - 127) as f32,
        false => f32::from_le_bytes(cache.bytes(scales + 4 * block)),
    };
    dequantised(DType::Bf16, cache.get(row + column), scale)
}
