//! Conversions of e4m3, four to a word with the first in the lowest byte.

use core::arch::asm;
use core::hint::select_unpredictable;

use fmha_abi::Instructions;

use super::math;

/// The largest value.
pub const MAX: f32 = 448.0;

/// Whether the chip lacks the instructions.
const IS_IN_SOFTWARE: bool = matches!(super::CHIP.instructions, Instructions::Ampere);

/// The bytes of `high` and `low` that the four digits of `selector` name, from the lowest digit. With 8
/// added, a digit gives that byte's sign in every bit.
pub fn permute(low: u32, high: u32, selector: u32) -> u32 {
    let result;
    // SAFETY: touches only its operands.
    unsafe {
        asm!("prmt.b32 {}, {}, {}, {};", out(reg32) result, in(reg32) low, in(reg32) high, in(reg32) selector, options(pure, nomem))
    };
    result
}

/// Rounds four values. Those past 448 become that.
pub fn pack([a, b, c, d]: [f32; 4]) -> u32 {
    if IS_IN_SOFTWARE {
        return round(a) | round(b) << 8 | round(c) << 16 | round(d) << 24;
    }
    let word;
    // SAFETY: touches only its operands.
    unsafe {
        asm!(
            "{{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {2}, {1}; \
             cvt.rn.satfinite.e4m3x2.f32 high, {4}, {3}; mov.b32 {0}, {{low, high}}; }}",
            out(reg32) word, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, options(pure, nomem),
        )
    };
    word
}

/// One value's byte, with ties to even.
fn round(value: f32) -> u32 {
    /// Beside this, the last place of an f32 is e4m3's least value.
    const SHIFTER: f32 = 16384.0;
    const DROPPED_BITS: u32 = 20;
    let magnitude = math::min(value.abs(), MAX);
    let bits = magnitude.to_bits();
    let rounded =
        (bits + (1 << (DROPPED_BITS - 1)) - 1 + (bits >> DROPPED_BITS & 1)) >> DROPPED_BITS;
    let (normal, subnormal) =
        (rounded - ((127 - 7) << 3), math::add(magnitude, SHIFTER).to_bits() & 0xf);
    let byte = select_unpredictable(magnitude < 1.0 / 64.0, subnormal, normal);
    select_unpredictable(value.is_nan(), 0x7f, byte | (value.to_bits() >> 24 & 0x80))
}

/// Dequantises the high bytes of both halves of a `pair`. With a zero before their exponent they are f16
/// values 256 times too small. Only NaN has all its other bits set, and so carries into that zero.
fn widen(pair: u32) -> u32 {
    let magnitudes = pair >> 1 & 0x3f80_3f80;
    let nans = (magnitudes + 0x0080_0080) & 0x4000_4000;
    math::multiply_f16_pairs(pair & 0x8000_8000 | magnitudes | nans, 0x5c00_5c00)
}

/// Dequantises to two pairs of f16.
pub fn to_f16(word: u32) -> [u32; 2] {
    if IS_IN_SOFTWARE {
        return [0x1100, 0x3322].map(|selector| widen(permute(word, 0, selector)));
    }
    let (first, second);
    // SAFETY: touches only its operands.
    unsafe {
        asm!(
            "{{ .reg .b16 low, high; mov.b32 {{low, high}}, {2}; \
             cvt.rn.f16x2.e4m3x2 {0}, low; cvt.rn.f16x2.e4m3x2 {1}, high; }}",
            out(reg32) first, out(reg32) second, in(reg32) word, options(pure, nomem),
        )
    };
    [first, second]
}

/// Dequantises to two pairs of bf16, for which there is no instruction. Going through f32 keeps NaN, and the
/// halves that are dropped are zero.
pub fn to_bf16(word: u32) -> [u32; 2] {
    to_f16(word).map(|pair| {
        let widen = |bits: u32| math::widen_f16(bits as u16).to_bits();
        permute(widen(pair), widen(pair >> 16), 0x7632)
    })
}
