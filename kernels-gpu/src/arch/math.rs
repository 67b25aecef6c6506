//! Arithmetic that `core` lacks, or would not compile to one instruction.

use core::arch::asm;

macro_rules! instruction {
    ($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $ptx:literal) => {
        $(#[$doc])*
        pub fn $name($($argument: $type),*) -> $result {
            let result;
            // SAFETY: touches only its operands.
            unsafe { asm!($ptx, out(reg32) result, $(in(reg32) $argument,)* options(pure, nomem)) };
            result
        }
    };
}

instruction! {
    /// 2 to the power `x`, to two units in the last place.
    exp2(x: f32) -> f32 = "ex2.approx.ftz.f32 {}, {};"
}
instruction! {
    /// The logarithm to base 2.
    log2(x: f32) -> f32 = "lg2.approx.ftz.f32 {}, {};"
}
instruction! {
    /// `1 / x`, to one unit in the last place.
    reciprocal(x: f32) -> f32 = "rcp.approx.ftz.f32 {}, {};"
}
instruction! {
    /// `a + b`, for the arms of a branch. LLVM would move a plain sum past the end of the branch,
    /// and so keep all its operands in registers.
    add(a: f32, b: f32) -> f32 = "add.f32 {}, {}, {};"
}
instruction! {
    /// `a * b + c`, rounded once.
    fma(a: f32, b: f32, c: f32) -> f32 = "fma.rn.f32 {}, {}, {}, {};"
}
instruction! {
    /// The larger, or the one that is not NaN.
    max(a: f32, b: f32) -> f32 = "max.f32 {}, {}, {};"
}
instruction! {
    /// The larger magnitude, likewise. LLVM would spend an instruction on clearing each sign.
    max_magnitude(a: f32, b: f32) -> f32 =
        "{{ .reg .f32 a, b; abs.f32 a, {1}; abs.f32 b, {2}; max.f32 {0}, a, b; }}"
}
instruction! {
    /// The larger, or NaN if either is.
    max_or_nan(a: f32, b: f32) -> f32 = "max.NaN.f32 {}, {}, {};"
}
instruction! {
    /// The smaller, or the one that is not NaN.
    min(a: f32, b: f32) -> f32 = "min.f32 {}, {}, {};"
}
instruction! {
    /// `x as u32`, for which LLVM would check the range that the instruction checks.
    truncate(x: f32) -> u32 = "cvt.rzi.u32.f32 {}, {};"
}
instruction! {
    /// Rounds two values to bf16, side by side.
    pack_bf16(low: f32, high: f32) -> u32 = "cvt.rn.bf16x2.f32 {0}, {2}, {1};"
}
instruction! {
    /// Rounds two values to f16, side by side.
    pack_f16(low: f32, high: f32) -> u32 = "cvt.rn.f16x2.f32 {0}, {2}, {1};"
}
instruction! {
    /// The products of two pairs of f16.
    multiply_f16_pairs(a: u32, b: u32) -> u32 = "mul.f16x2 {}, {}, {};"
}
instruction! {
    /// `value << by`, which is zero from 32 on.
    shift_left(value: u32, by: u32) -> u32 = "shl.b32 {}, {}, {};"
}
instruction! {
    /// The larger of the low halves, and of the high ones, as unsigned integers.
    max_pairs(a: u32, b: u32) -> u32 = "max.u16x2 {}, {}, {};"
}

/// [`exp2`] within one register. Given two, ptxas may copy a whole accumulator.
#[cfg(feature = "wgmma")]
pub fn exp2_in_place(x: &mut f32) {
    // SAFETY: touches only its operand.
    unsafe { asm!("ex2.approx.ftz.f32 {0}, {0};", inout(reg32) * x) };
}

/// `score + bias`, except that a bias of -inf hides even a score that is NaN or infinite.
pub fn add_bias(score: f32, bias: f32) -> f32 {
    core::hint::select_unpredictable(bias == f32::NEG_INFINITY, bias, add(score, bias))
}

/// Widens an f16.
pub fn widen_f16(bits: u16) -> f32 {
    let value;
    // SAFETY: touches only its operands.
    unsafe { asm!("cvt.f32.f16 {}, {};", out(reg32) value, in(reg16) bits, options(pure, nomem)) };
    value
}

/// Keeps ptxas, which sees through [`opaque`], from unrolling the loop whose body starts with this.
pub fn keep_rolled() {
    // SAFETY: only a hint.
    unsafe { asm!(".pragma \"nounroll\";", options(nomem)) };
}

/// Hides a value from LLVM, which then neither unrolls a loop that runs up to it nor lifts what
/// follows from it out of a loop. Both cost registers.
pub fn opaque(mut value: u32) -> u32 {
    // SAFETY: assembles to nothing.
    unsafe { asm!("/* {} */", inout(reg32) value, options(nomem)) };
    value
}

/// [`opaque`], for an address.
pub fn opaque_address(mut address: u64) -> u64 {
    // SAFETY: assembles to nothing.
    unsafe { asm!("/* {} */", inout(reg64) address, options(nomem)) };
    address
}

/// Quotient and remainder. Division is slow, and stands before a CTA's first load, so the usual cases go
/// without. A divisor of zero counts as one.
pub fn div_rem(dividend: u32, divisor: u32) -> (u32, u32) {
    match divisor {
        0 | 1 => (dividend, 0),
        _ if dividend < divisor => (0, dividend),
        _ => (dividend / divisor, dividend % divisor),
    }
}
