//! Single-precision instructions.

use super::lanewise::Comparison;
use super::{Decoder, Result, not_emulated};
use crate::numeric::{Subnormals, exp2, tanh};
use crate::program::Operation;

/// Decodes `$body` as a function of floats, with `$subnormals` applied on the way in and out.
macro_rules! float {
    ($decoder:ident.$arity:ident, $subnormals:ident, |$($x:ident),*| $body:expr) => {
        $decoder.$arity(
            #[inline(always)]
            move |$($x: f32),*| {
                $(let $x = $subnormals.apply($x);)*
                $subnormals.apply($body)
            },
        )
    };
}

impl Decoder<'_, '_> {
    pub(super) fn float(&mut self, mnemonic: &str) -> Result<Operation> {
        let ftz = Subnormals::new(self.modifiers.take("ftz"));
        // An approximation may be as good as rounding to nearest. Other roundings are refused.
        self.modifiers.take_any(&["rn", "approx", "full"]);
        match mnemonic {
            "add" => float!(self.binary, ftz, |a, b| a + b),
            "sub" => float!(self.binary, ftz, |a, b| a - b),
            "mul" => float!(self.binary, ftz, |a, b| a * b),
            "div" => float!(self.binary, ftz, |a, b| a / b),
            "fma" | "mad" => float!(self.ternary, ftz, |a, b, c| a.mul_add(b, c)),
            "min" => float!(self.binary, ftz, |a, b| -maximum(-a, -b)),
            "max" if self.modifiers.take("NaN") => float!(self.binary, ftz, |a, b| {
                if a.is_nan() || b.is_nan() { f32::NAN } else { maximum(a, b) }
            }),
            "max" => float!(self.binary, ftz, |a, b| maximum(a, b)),
            "neg" => float!(self.unary, ftz, |a| -a),
            "abs" => float!(self.unary, ftz, |a| a.abs()),
            "copysign" => self.binary(|sign: f32, magnitude: f32| magnitude.copysign(sign)),
            "rcp" => float!(self.unary, ftz, |a| a.recip()),
            "sqrt" => float!(self.unary, ftz, |a| a.sqrt()),
            "rsqrt" => float!(self.unary, ftz, |a| a.sqrt().recip()),
            "ex2" => float!(self.unary, ftz, |a| exp2(a)),
            "lg2" => float!(self.unary, ftz, |a| a.log2()),
            "tanh" => float!(self.unary, ftz, |a| tanh(a)),
            "setp" => match self.modifiers.take_with(Comparison::named) {
                Some(test) => self.binary(move |a, b| test.holds(ftz.apply(a), ftz.apply(b))),
                None => not_emulated(),
            },
            _ => not_emulated(),
        }
    }
}

/// Passes over a NaN like `f32::max`, and unlike it always puts +0 above -0.
#[inline(always)]
pub fn maximum(a: f32, b: f32) -> f32 {
    if a == b { f32::from_bits(a.to_bits() & b.to_bits()) } else { a.max(b) }
}
