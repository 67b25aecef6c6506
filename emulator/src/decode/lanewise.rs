//! Makes a warp's instruction out of what it does in one lane.

use super::{Decoder, Result};
use crate::program::Operation;
use crate::registers::{Mask, Registers, Value, per_lane};
use crate::simd::vectorized;

pub fn arithmetic(work: impl Fn(&mut Registers, Mask) + Send + Sync + 'static) -> Operation {
    Operation::Arithmetic(Box::new(move |registers, mask| {
        vectorized(
            #[inline(always)]
            || work(registers, mask),
        );
    }))
}

/// Defines a method that takes a destination and one source for each argument of `function`.
macro_rules! lanewise {
    ($method:ident: $($source:ident: $type:ident),*) => {
        pub(super) fn $method<$($type: Value,)* R: Value>(
            &mut self,
            function: impl Fn($($type),*) -> R + Send + Sync + 'static,
        ) -> Result<Operation> {
            let destination = self.destination::<R>()?;
            $(let $source = self.source::<$type>()?;)*
            Ok(arithmetic(
                #[inline(always)]
                move |registers, mask| {
                    $(let $source = registers.read::<$type>($source);)*
                    let results = per_lane(#[inline(always)] |lane| function($($source[lane]),*));
                    registers.write(destination, results, mask);
                },
            ))
        }
    };
}

impl Decoder<'_, '_> {
    lanewise!(unary: a: A);
    lanewise!(binary: a: A, b: B);
    lanewise!(ternary: a: A, b: B, c: C);
    lanewise!(quaternary: a: A, b: B, c: C, d: D);
}

/// The outcomes of a comparison for which `setp` gives true.
#[derive(Clone, Copy)]
pub struct Comparison {
    less: bool,
    equal: bool,
    greater: bool,
    unordered: bool,
}

impl Comparison {
    pub fn named(name: &str) -> Option<Self> {
        let (ordered, unordered) = match name.strip_suffix('u') {
            Some(ordered) => (ordered, true),
            None => (name, name == "nan"),
        };
        let (less, equal, greater) = match ordered {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" | "lo" => (true, false, false),
            "le" | "ls" => (true, true, false),
            "gt" | "hi" => (false, false, true),
            "ge" | "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered })
    }

    #[inline(always)]
    pub fn holds<T: PartialOrd>(self, a: T, b: T) -> bool {
        let (less, equal, greater) = (a < b, a == b, a > b);
        let unordered = !(less | equal | greater);
        (self.less & less)
            | (self.equal & equal)
            | (self.greater & greater)
            | (self.unordered & unordered)
    }
}
