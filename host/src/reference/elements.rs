//! The values that a tensor's bits stand for.

use half::{bf16, f16};

use crate::DType;

/// A tensor of any [`DType`].
#[derive(Clone, Copy)]
pub(crate) struct Elements<'a> {
    dtype: DType,
    bytes: &'a [u8],
}

impl<'a> Elements<'a> {
    pub(crate) fn new(dtype: DType, bytes: &'a [u8]) -> Self {
        Self { dtype, bytes }
    }

    /// So many bytes from one on.
    pub(super) fn bytes<const N: usize>(self, first: usize) -> [u8; N] {
        std::array::from_fn(|index| self.bytes[first + index])
    }

    #[inline]
    pub(crate) fn get(self, index: usize) -> f32 {
        let pair = || self.bytes.as_chunks().0[index];
        match self.dtype {
            DType::Bf16 => bf16::from_ne_bytes(pair()).to_f32(),
            DType::F16 => f16::from_ne_bytes(pair()).to_f32_const(),
            DType::E4m3 => e4m3(self.bytes[index]),
            DType::Int8 => self.bytes[index].cast_signed().into(),
        }
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity.
fn e4m3(bits: u8) -> f32 {
    let (exponent, mantissa) = (bits >> 3 & 15, u32::from(bits & 7));
    let subnormal_steps = match (exponent, mantissa) {
        (15, 7) => return f32::NAN,
        (0, _) => mantissa,
        _ => (8 + mantissa) << (exponent - 1),
    };
    let magnitude = subnormal_steps as f32 / 512.0;
    if bits < 0x80 { magnitude } else { -magnitude }
}
