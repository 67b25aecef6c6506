//! How the elements of a cache are stored, and where their scales lie.

use super::Scale;
use crate::DType;

/// The format of K, V and the compressed pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheFormat {
    /// bf16 or f16, with no scales.
    Float16(DType),
    /// e4m3, with scales that hold for every token. Values that are in the keys take K's.
    E4m3 { k: Option<Scale>, v: Option<Scale> },
    /// SageAttention's int8 K and e4m3 V.
    Sage { k: BlockScales, v: BlockScales },
}

impl CacheFormat {
    pub(crate) fn k_dtype(self) -> DType {
        match self {
            Self::Float16(dtype) => dtype,
            Self::E4m3 { .. } => DType::E4m3,
            Self::Sage { .. } => DType::Int8,
        }
    }

    pub(crate) fn v_dtype(self) -> DType {
        match self {
            Self::Float16(dtype) => dtype,
            Self::E4m3 { .. } | Self::Sage { .. } => DType::E4m3,
        }
    }

    /// What the kernels know it as. Sage's bytes are never dequantised, and are loaded as e4m3 is.
    pub(crate) fn code(self) -> fmha_abi::CacheFormat {
        match self {
            Self::Float16(_) => fmha_abi::CacheFormat::Half,
            Self::E4m3 { .. } | Self::Sage { .. } => fmha_abi::CacheFormat::E4m3,
        }
    }

    /// The size of an element of K or of V.
    pub(crate) fn element_bytes(self) -> usize {
        self.k_dtype().bytes()
    }

    pub(crate) fn is_8_bit(self) -> bool {
        self.k_dtype().is_8_bit()
    }

    /// Where the scales of K and of V lie.
    pub(crate) fn scales(self) -> [ScaleLayout; 2] {
        match self {
            Self::Float16(_) => [ScaleLayout::Absent; 2],
            Self::E4m3 { k, v } => [k.into(), v.into()],
            Self::Sage { k, v } => [k, v].map(ScaleLayout::PerBlock),
        }
    }
}

/// The shape of the f32 tensor that holds the scales of Q, K or V.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ScaleLayout {
    Absent,
    /// `[1]`.
    PerTensor,
    /// `[kv_heads]`, for Q too.
    PerKvHead,
    /// `[batch, kv_heads]`, likewise.
    PerSequenceAndKvHead,
    /// `[batch, the tensor's own heads, count]`.
    PerBlock(BlockScales),
}

impl From<Option<Scale>> for ScaleLayout {
    fn from(shape: Option<Scale>) -> Self {
        match shape {
            None => Self::Absent,
            Some(Scale::PerTensor) => Self::PerTensor,
            Some(Scale::PerHead) => Self::PerKvHead,
            Some(Scale::PerSequenceAndHead) => Self::PerSequenceAndKvHead,
        }
    }
}

/// A scale for each block of a sequence's tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BlockScales {
    /// In a block: a power of two.
    pub(crate) tokens: usize,
    /// The blocks of one head of one sequence.
    pub(crate) count: usize,
}

impl BlockScales {
    /// Blocks of so many `tokens`, for sequences up to `length` long.
    pub(crate) fn covering(length: usize, tokens: usize) -> Self {
        Self { tokens, count: length.div_ceil(tokens) }
    }
}
