//! The 16-bit types of Q, K, V and the output.

use super::{e4m3, math};

/// A 16-bit floating-point type.
pub trait Element: 'static {
    /// Its name for the tensor cores.
    const KIND: fmha_abi::Element;

    /// Rounds two values and packs them, the first in the low half.
    fn pack(low: f32, high: f32) -> u32;

    /// The value with these bits.
    fn widen(bits: u16) -> f32;

    /// Four e4m3 values as two pairs.
    fn from_e4m3(word: u32) -> [u32; 2];

    /// The reverse of [`Self::pack`].
    fn unpack(pair: u32) -> [f32; 2] {
        [Self::widen(pair as u16), Self::widen((pair >> 16) as u16)]
    }
}

/// bfloat16.
pub struct Bf16;

impl Element for Bf16 {
    const KIND: fmha_abi::Element = fmha_abi::Element::Bf16;
    fn pack(low: f32, high: f32) -> u32 {
        math::pack_bf16(low, high)
    }
    fn widen(bits: u16) -> f32 {
        f32::from_bits(u32::from(bits) << 16)
    }
    fn from_e4m3(word: u32) -> [u32; 2] {
        e4m3::to_bf16(word)
    }
}

/// IEEE half precision.
pub struct F16;

impl Element for F16 {
    const KIND: fmha_abi::Element = fmha_abi::Element::F16;
    fn pack(low: f32, high: f32) -> u32 {
        math::pack_f16(low, high)
    }
    fn widen(bits: u16) -> f32 {
        math::widen_f16(bits)
    }
    fn from_e4m3(word: u32) -> [u32; 2] {
        e4m3::to_f16(word)
    }
}
