//! Rounding to int8.

use core::arch::asm;

use super::math::fma;

/// Rounds four values times `factor`, which must lie within ±127, to int8, the first in the lowest byte.
pub fn pack(values: [f32; 4], factor: f32) -> u32 {
    /// Adding this leaves the nearest integer in the low bits. `cvt` has an eighth of the rate.
    const ROUNDER: f32 = 12_582_912.0;
    let [a, b, c, d] = values.map(|value| fma(value, factor, ROUNDER));
    let word;
    // SAFETY: touches only its operands.
    unsafe {
        asm!(
            "{{ .reg .b32 low, high;",
            "prmt.b32 low, {1}, {2}, 0x40;",
            "prmt.b32 high, {3}, {4}, 0x40;",
            "prmt.b32 {0}, low, high, 0x5410; }}",
            out(reg32) word, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
            options(pure, nomem),
        );
    }
    word
}
