//! Arithmetic on pairs of 16-bit values. Subnormals are kept.

use super::float::maximum;
use super::{Decoder, Result, not_emulated};
use crate::numeric::{Half, fma_to_odd};
use crate::program::Operation;

/// Decodes `$body` as a function of the low halves, and of the high ones.
macro_rules! pairwise {
    ($decoder:ident.$arity:ident, $format:ident, |$($x:ident),*| $body:expr) => {
        $decoder.$arity(
            #[inline(always)]
            move |$($x: u32),*| {
                let mut pair = 0;
                for shift in [0, 16] {
                    $(let $x = $format.widen($x >> shift);)*
                    pair |= $format.narrow($body) << shift;
                }
                pair
            },
        )
    };
}

impl Decoder<'_, '_> {
    pub(super) fn pairs(&mut self, mnemonic: &str, format: Half) -> Result<Operation> {
        match (mnemonic, self.modifiers.take("rn")) {
            ("mul", _) => pairwise!(self.binary, format, |a, b| fma_to_odd(a, b, -0.0)),
            ("fma", true) => pairwise!(self.ternary, format, |a, b, c| fma_to_odd(a, b, c)),
            ("min", false) => pairwise!(self.binary, format, |a, b| -maximum(-a, -b)),
            ("max", false) => pairwise!(self.binary, format, |a, b| maximum(a, b)),
            _ => not_emulated(),
        }
    }

    pub(super) fn larger_halves(&mut self) -> Result<Operation> {
        const LOW: u32 = 0xffff;
        self.binary(|a: u32, b: u32| (a & LOW).max(b & LOW) | (a & !LOW).max(b & !LOW))
    }
}
