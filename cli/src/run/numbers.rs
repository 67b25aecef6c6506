//! Reads a tensor of any integer type, or of any float type, as the one type that the library takes.

use anyhow::{Result, bail, ensure};
use bytemuck::{Pod, Zeroable};
use fmha::{DType, bf16, f16};
use fmha_conformance::widen;
use safetensors::Dtype::*;

use super::input_file::Entry;
use crate::limits;

const INTEGERS: &str = "an integer type";
const FLOATS: &str = "f64, f32, f16, bf16, e4m3, e5m2 or e8m0";

impl Entry<'_> {
    pub fn check_integers(&self) -> Result<()> {
        let is_integer = matches!(self.dtype(), I8 | U8 | I16 | U16 | I32 | U32 | I64 | U64);
        ensure!(is_integer, self.wrong_type(INTEGERS));
        Ok(())
    }

    pub fn check_floats(&self) -> Result<()> {
        let is_float = matches!(self.dtype(), F64 | F32 | F16 | BF16 | F8_E4M3 | F8_E5M2 | F8_E8M0);
        ensure!(is_float, self.wrong_type(FLOATS));
        Ok(())
    }

    /// Gives each value to `convert` in a type that holds them all.
    pub fn read_integers<T: Zeroable>(&self, convert: impl Fn(i128) -> T) -> Result<Vec<T>> {
        match self.dtype() {
            I8 => self.read_as(|value: i8| convert(value.into())),
            U8 => self.read_as(|value: u8| convert(value.into())),
            I16 => self.read_as(|value: i16| convert(value.into())),
            U16 => self.read_as(|value: u16| convert(value.into())),
            I32 => self.read_as(|value: i32| convert(value.into())),
            U32 => self.read_as(|value: u32| convert(value.into())),
            I64 => self.read_as(|value: i64| convert(value.into())),
            U64 => self.read_as(|value: u64| convert(value.into())),
            _ => bail!(self.wrong_type(INTEGERS)),
        }
    }

    /// Only f64 is rounded.
    pub fn read_floats(&self) -> Result<Vec<f32>> {
        match self.dtype() {
            F64 => self.read_as(|value: f64| value as f32),
            F32 => self.read(),
            F16 => self.read_as(f16::to_f32),
            BF16 => self.read_as(bf16::to_f32),
            F8_E4M3 => self.read_as(|bits: u8| widen(DType::E4m3, bits.into())),
            F8_E5M2 => self.read_as(|bits: u8| f16::from_bits(u16::from(bits) << 8).to_f32()),
            F8_E8M0 => self.read_as(e8m0),
            _ => bail!(self.wrong_type(FLOATS)),
        }
    }

    /// The same, naming the first value that is not `allowed`. `rule` says which are.
    pub fn read_floats_that_are(&self, rule: &str, allowed: fn(f32) -> bool) -> Result<Vec<f32>> {
        let values = self.read_floats()?;
        if let Some(index) = values.iter().position(|&value| !allowed(value)) {
            let place = match *self.shape() {
                [] => String::new(),
                [_, columns] => format!("[{}][{}]", index / columns, index % columns),
                _ => format!("[{index}]"),
            };
            bail!("{}{place} is {}, but must be {rule}", self.name, values[index]);
        }
        Ok(values)
    }

    fn read_as<S: Pod, T: Zeroable>(&self, convert: impl Fn(S) -> T) -> Result<Vec<T>> {
        limits::collect(self.read()?.into_iter().map(convert))
    }
}

/// A length, a page id or a list's entry as i32. One that does not fit becomes -1, which is out of
/// range too: no key in a list, and harmless in a page-table entry that no query sees.
pub fn narrow(value: i128) -> i32 {
    value.try_into().unwrap_or(-1)
}

/// A power of two, as quantisers store scales.
fn e8m0(bits: u8) -> f32 {
    if bits == u8::MAX { f32::NAN } else { (f64::from(bits) - 127.0).exp2() as f32 }
}
