//! Integer, bit and predicate instructions.

use super::lanewise::Comparison;
use super::modifiers::Integer;
use super::{Decoder, Result, not_emulated};
use crate::program::Operation;

/// Evaluates `$body` with `$T` as the Rust type for `$type`, and `$Double` as one twice as wide.
macro_rules! with_type {
    ($type:expr, |$T:ident $(, $Double:ident)?| $body:expr) => {
        match ($type.bits, $type.signed) {
            (16, false) => { type $T = u16; $(type $Double = u32;)? $body }
            (16, true) => { type $T = i16; $(type $Double = i32;)? $body }
            (32, false) => { type $T = u32; $(type $Double = u64;)? $body }
            (32, true) => { type $T = i32; $(type $Double = i64;)? $body }
            (64, false) => { type $T = u64; $(type $Double = u128;)? $body }
            (64, true) => { type $T = i64; $(type $Double = i128;)? $body }
            _ => not_emulated(),
        }
    };
}

/// Like `with_type`, for where the sign makes no difference and the low bits of a result depend
/// only on the low bits of the sources. Fewer types are less code to compile.
macro_rules! with_width {
    ($type:expr, |$T:ident| $body:expr) => {
        if $type.bits == 64 {
            type $T = u64;
            $body
        } else {
            type $T = u32;
            $body
        }
    };
}

impl Decoder<'_, '_> {
    pub(super) fn logic(&mut self, mnemonic: &str) -> Result<Operation> {
        match mnemonic {
            "and" => self.binary(|a: bool, b: bool| a & b),
            "or" => self.binary(|a: bool, b: bool| a | b),
            "xor" => self.binary(|a: bool, b: bool| a ^ b),
            "not" => self.unary(|a: bool| !a),
            _ => not_emulated(),
        }
    }

    pub(super) fn select(&mut self) -> Result<Operation> {
        let ty = self.modifiers.bit_type()?;
        with_width!(ty, |T| self.ternary(|a: T, b: T, first: bool| if first { a } else { b }))
    }

    pub(super) fn integer(&mut self, mnemonic: &str) -> Result<Operation> {
        let ty = self.modifiers.integer()?;
        match mnemonic {
            "add" => with_width!(ty, |T| self.binary(T::wrapping_add)),
            "sub" => with_width!(ty, |T| self.binary(T::wrapping_sub)),
            "neg" => with_width!(ty, |T| self.unary(T::wrapping_neg)),
            "and" => with_width!(ty, |T| self.binary(|a: T, b: T| a & b)),
            "or" => with_width!(ty, |T| self.binary(|a: T, b: T| a | b)),
            "xor" => with_width!(ty, |T| self.binary(|a: T, b: T| a ^ b)),
            "not" => with_width!(ty, |T| self.unary(|a: T| !a)),
            "shl" => with_width!(ty, |T| self.binary(T::unbounded_shl)),
            "shr" => with_type!(ty, |T| self.binary(T::unbounded_shr)),
            "min" => with_type!(ty, |T| self.binary(T::min)),
            "max" => with_type!(ty, |T| self.binary(T::max)),
            "abs" => with_type!(ty, |T| self.unary(|a: T| a.max(a.wrapping_neg()))),
            // PTX leaves division by zero unspecified, and it does not trap.
            "div" => with_type!(ty, |T| self.binary(|a: T, b: T| if b == 0 {
                !0
            } else {
                a.wrapping_div(b)
            })),
            "rem" => with_type!(ty, |T| self.binary(|a: T, b: T| if b == 0 {
                !0
            } else {
                a.wrapping_rem(b)
            })),
            "mul" => self.multiply(ty),
            "mad" => self.multiply_add(ty),
            "setp" => {
                let Some(test) = self.modifiers.take_with(Comparison::named) else {
                    return not_emulated();
                };
                with_type!(ty, |T| self.binary(move |a: T, b: T| test.holds(a, b)))
            }
            _ if ty.bits >= 32 => self.bit_field(mnemonic, ty),
            _ => not_emulated(),
        }
    }

    fn multiply(&mut self, ty: Integer) -> Result<Operation> {
        match (self.modifiers.take_any(&["lo", "hi", "wide"]), ty.bits, ty.signed) {
            (Some("lo"), ..) => with_width!(ty, |T| self.binary(T::wrapping_mul)),
            (Some("hi"), ..) => with_type!(ty, |T, Double| self
                .binary(|a: T, b: T| ((Double::from(a) * Double::from(b)) >> T::BITS) as T)),
            (Some(_), 16, false) => self.binary(|a: u16, b: u16| u32::from(a) * u32::from(b)),
            (Some(_), 16, true) => self.binary(|a: i16, b: i16| i32::from(a) * i32::from(b)),
            (Some(_), 32, false) => self.binary(|a: u32, b: u32| u64::from(a) * u64::from(b)),
            (Some(_), 32, true) => self.binary(|a: i32, b: i32| i64::from(a) * i64::from(b)),
            _ => not_emulated(),
        }
    }

    fn multiply_add(&mut self, ty: Integer) -> Result<Operation> {
        let widened = move |a: u32, b: u32| ty.extend(a.into()).wrapping_mul(ty.extend(b.into()));
        match (self.modifiers.take_any(&["lo", "wide"]), ty.bits) {
            (Some("lo"), _) => {
                with_width!(ty, |T| self
                    .ternary(|a: T, b: T, c: T| a.wrapping_mul(b).wrapping_add(c)))
            }
            (Some(_), 16) => self.ternary(move |a, b, c: u32| c.wrapping_add(widened(a, b) as u32)),
            (Some(_), 32) => self.ternary(move |a, b, c: u64| c.wrapping_add(widened(a, b))),
            _ => not_emulated(),
        }
    }

    fn bit_field(&mut self, mnemonic: &str, ty: Integer) -> Result<Operation> {
        match (mnemonic, ty.bits) {
            ("popc", _) => with_width!(ty, |T| self.unary(T::count_ones)),
            ("clz", _) => with_width!(ty, |T| self.unary(T::leading_zeros)),
            ("brev", _) => with_width!(ty, |T| self.unary(T::reverse_bits)),
            ("bfe", 32) => self.ternary(move |a: u32, at, n| extract(ty, a.into(), at, n) as u32),
            ("bfe", _) => self.ternary(move |a, at, n| extract(ty, a, at, n)),
            ("bfi", _) => {
                with_width!(ty, |T| self.quaternary(|new: T, old: T, at: u32, n: u32| {
                    let field = (!T::MAX.unbounded_shl(n & 0xff)).unbounded_shl(at & 0xff);
                    old & !field | new.unbounded_shl(at & 0xff) & field
                }))
            }
            ("prmt", 32) => self.ternary(permute_bytes),
            ("shf", 32) => self.funnel_shift(),
            _ => not_emulated(),
        }
    }

    fn funnel_shift(&mut self) -> Result<Operation> {
        let direction = self.modifiers.take_any(&["l", "r"]);
        let overflow = self.modifiers.take_any(&["clamp", "wrap"]);
        let (Some(direction), Some(overflow)) = (direction, overflow) else {
            return not_emulated();
        };
        let (left, clamp) = (direction == "l", overflow == "clamp");
        self.ternary(move |low: u32, high: u32, shift: u32| {
            let shift = if clamp { shift.min(32) } else { shift % 32 };
            let both = u64::from(high) << 32 | u64::from(low);
            (if left { both << shift >> 32 } else { both >> shift }) as u32
        })
    }
}

#[inline(always)]
fn extract(ty: Integer, value: u64, start: u32, length: u32) -> u64 {
    let (value, start) = (ty.extend(value), start & 0xff);
    let unused = 64u32.saturating_sub(length & 0xff);
    if ty.signed {
        (value as i64).unbounded_shr(start).unbounded_shl(unused).unbounded_shr(unused) as u64
    } else {
        value.unbounded_shr(start).unbounded_shl(unused).unbounded_shr(unused)
    }
}

#[inline(always)]
fn permute_bytes(low: u32, high: u32, selectors: u32) -> u32 {
    let mut result = 0;
    for position in 0..4 {
        let selector = selectors >> (4 * position);
        let word = if selector & 4 == 0 { low } else { high };
        let byte = (word >> (8 * (selector & 3))) as i8;
        let byte_or_sign = if selector & 8 == 0 { byte } else { byte >> 7 };
        result |= u32::from(byte_or_sign as u8) << (8 * position);
    }
    result
}
