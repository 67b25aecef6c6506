//! Rounding to int8, and the accesses of the kernels that quantise. A predicate in place of a branch
//! keeps the warp together.
//!
//! # Safety
//! For every access here: if `chosen`, `address` is live device memory, aligned to its size.

use core::arch::asm;

use super::math::fma;

/// Rounds four values times `factor`, which must lie within ±127, to int8, the first in the lowest byte.
#[inline(always)]
pub fn to_int8(values: [f32; 4], factor: f32) -> u32 {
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

/// Loads 16 bytes if `chosen`, and else gives zeros. L2 tries to keep them if they are needed `AGAIN`.
#[inline(always)]
pub unsafe fn load_if<const AGAIN: bool>(chosen: bool, address: u64) -> [u32; 4] {
    let [mut a, mut b, mut c, mut d] = [0; 4];
    macro_rules! load {
        ($cache:literal) => {
            asm!(
                "{{ .reg .pred p; setp.ne.b32 p, {}, 0;",
                concat!("@p ld.global.", $cache, ".v4.b32 {{{}, {}, {}, {}}}, [{}]; }}"),
                in(reg32) u32::from(chosen),
                inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d, in(reg64) address,
            )
        };
    }
    if AGAIN {
        load!("cg")
    } else {
        load!("cs")
    }
    [a, b, c, d]
}

/// Stores eight bytes if `chosen`.
#[inline(always)]
pub unsafe fn store_bytes_if(chosen: bool, address: u64, [a, b]: [u32; 2]) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.v2.b32 [{}], {{{}, {}}}; }}",
        in(reg32) u32::from(chosen), in(reg64) address, in(reg32) a, in(reg32) b,
    );
}

/// Stores a float if `chosen`.
#[inline(always)]
pub unsafe fn store_f32_if(chosen: bool, address: u64, value: f32) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.f32 [{}], {}; }}",
        in(reg32) u32::from(chosen), in(reg64) address, in(reg32) value,
    );
}
