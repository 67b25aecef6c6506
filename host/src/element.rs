//! The types that tensors hold.

use std::fmt;

use bytemuck::Pod;
use half::{bf16, f16};

/// The type of Q, K, V or the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
    /// OCP's 8-bit float e4m3fn, held as `u8`: the largest is 448, and 0x7f and 0xff are NaN.
    E4m3,
    /// Signed bytes, held as `i8` or `u8`: Q and K as a caller quantised them for
    /// [`Sage`](crate::Sage).
    Int8,
}

impl DType {
    /// The name, in the list of kernels, of the output that queries of this type give.
    pub(crate) const fn element(self) -> fmha_abi::Element {
        match self {
            Self::Bf16 | Self::E4m3 | Self::Int8 => fmha_abi::Element::Bf16,
            Self::F16 => fmha_abi::Element::F16,
        }
    }

    /// The size of one element.
    pub const fn bytes(self) -> usize {
        self.kind().bytes()
    }

    pub(crate) const fn kind(self) -> Kind {
        match self {
            Self::Bf16 => Kind::Bf16,
            Self::F16 => Kind::F16,
            Self::E4m3 => Kind::E4m3,
            Self::Int8 => Kind::I8,
        }
    }

    pub(crate) const fn is_8_bit(self) -> bool {
        self.bytes() == 1
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind().fmt(f)
    }
}

/// A Rust type that a tensor can hold: [`bf16`], [`f16`](struct@f16), `f32`, `i64`, `i32`, `u32`,
/// `u16`, `i8` or `u8`.
///
/// `u8` stands for the bits of either 8-bit type. `u16` stands for those of either 16-bit float, for
/// bindings that lack those types. `i32` and `u32` stand for each other, so `u32::MAX` is -1.
pub trait Element: Pod + sealed::Sealed {}

pub(crate) use sealed::Kind;

mod sealed {
    /// An [`Element`](super::Element) type, as a value.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub enum Kind {
        Bf16,
        F16,
        Bits16,
        F32,
        I64,
        I32,
        U32,
        U8,
        I8,
        /// No Rust type has this kind.
        E4m3,
    }

    pub trait Sealed {
        const KIND: Kind;
    }
}

macro_rules! elements {
    ($($rust:ty => $kind:ident),*) => {$(
        impl Element for $rust {}
        impl sealed::Sealed for $rust {
            const KIND: Kind = Kind::$kind;
        }
    )*};
}
elements!(bf16 => Bf16, f16 => F16, u16 => Bits16, f32 => F32, i64 => I64, i32 => I32, u32 => U32, u8 => U8, i8 => I8);

impl Kind {
    pub(crate) const fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::I8 | Self::E4m3 => 1,
            Self::Bf16 | Self::F16 | Self::Bits16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether elements of this kind may be passed where `wanted` is expected.
    pub(crate) fn serves_as(self, wanted: Self) -> bool {
        self == wanted
            || matches!(
                (self, wanted),
                (Self::Bits16, Self::Bf16 | Self::F16)
                    | (Self::I32, Self::U32)
                    | (Self::U32, Self::I32)
                    | (Self::U8, Self::E4m3 | Self::I8)
            )
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Bf16 => "bf16",
            Self::F16 => "f16",
            Self::Bits16 => "u16",
            Self::F32 => "f32",
            Self::I64 => "i64",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::I8 => "int8",
            Self::E4m3 => "e4m3",
        })
    }
}
