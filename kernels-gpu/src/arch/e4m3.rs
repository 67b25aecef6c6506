//! Conversions of e4m3, four to a word with the first in the lowest byte.

use core::arch::asm;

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

/// Dequantises to two pairs of f16.
pub fn to_f16(word: u32) -> [u32; 2] {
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
        let widen = |bits: u32| super::math::widen_f16(bits as u16).to_bits();
        permute(widen(pair), widen(pair >> 16), 0x7632)
    })
}
