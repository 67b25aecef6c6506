//! The dotted words after a mnemonic. Each must be taken, so none is ignored by accident.

use super::{Result, not_emulated};
use crate::program::Space;

pub struct Modifiers<'a>(Vec<&'a str>);

/// A type of integer or plain bits.
#[derive(Clone, Copy)]
pub struct Integer {
    pub bits: u32,
    pub signed: bool,
}

impl Integer {
    pub fn named(name: &str) -> Option<Self> {
        let (kind, bits) = name.split_at_checked(1)?;
        let bits = bits.parse().ok().filter(|bits| matches!(bits, 8 | 16 | 32 | 64))?;
        matches!(kind, "b" | "u" | "s").then_some(Self { bits, signed: kind == "s" })
    }

    /// Cuts a value down to this type, and extends it to 64 bits again.
    #[inline(always)]
    pub fn extend(self, value: u64) -> u64 {
        let kept = u64::MAX >> (64 - self.bits);
        let sign = u64::from(self.signed) << (self.bits - 1);
        ((value & kept) ^ sign).wrapping_sub(sign)
    }
}

impl<'a> Modifiers<'a> {
    pub fn split(opcode: &'a str) -> (&'a str, Self) {
        let mut words = opcode.split('.');
        (words.next().unwrap_or_default(), Self(words.collect()))
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn take_with<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (at, found) =
            self.0.iter().enumerate().find_map(|(at, word)| Some((at, meaning(word)?)))?;
        self.0.remove(at);
        Some(found)
    }

    pub fn take_any(&mut self, choices: &[&str]) -> Option<&'a str> {
        self.take_with(|word| choices.contains(&word).then_some(word))
    }

    pub fn take(&mut self, word: &str) -> bool {
        self.take_any(&[word]).is_some()
    }

    pub fn take_first(&mut self) -> Result<&'a str> {
        self.take_with(Some).map_or_else(not_emulated, Ok)
    }

    pub fn take_last(&mut self) -> Result<&'a str> {
        self.0.pop().map_or_else(not_emulated, Ok)
    }

    pub fn require(&mut self, words: &[&str]) -> Result<()> {
        match words.iter().find(|word| !self.take(word)) {
            Some(missing) => Err(format!("it is emulated only with `.{missing}`")),
            None => Ok(()),
        }
    }

    pub fn integer(&mut self) -> Result<Integer> {
        self.take_with(Integer::named).map_or_else(not_emulated, Ok)
    }

    /// Takes the type of an instruction that only moves bits, to which a float is no different.
    pub fn bit_type(&mut self) -> Result<Integer> {
        if self.take("f32") { Ok(Integer { bits: 32, signed: false }) } else { self.integer() }
    }

    pub fn space(&mut self) -> Space {
        let space = self.take_with(|word| match word {
            "global" => Some(Space::Global),
            "param" => Some(Space::Param),
            "shared" | "shared::cta" => Some(Space::Shared),
            "shared::cluster" => Some(Space::Cluster),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    /// Drops ordering and scope: with one thread running at a time, every access has them all.
    pub fn drop_ordering(&mut self) {
        self.take_any(&["weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc"]);
        self.take_any(&["cta", "cluster", "gpu", "gl", "sys"]);
    }

    /// Drops cache hints, and says whether one of them comes with an operand.
    pub fn drop_cache_hints(&mut self) -> bool {
        let has_policy = self.take("L2::cache_hint");
        self.take_any(&["ca", "cg", "cs", "lu", "cv", "wb", "wt"]);
        self.0.retain(|word| !word.starts_with("L1::") && !word.starts_with("L2::"));
        has_policy
    }

    pub fn finish(self) -> Result<()> {
        match self.0.first() {
            Some(word) => Err(format!("`.{word}` is not emulated here")),
            None => Ok(()),
        }
    }
}
