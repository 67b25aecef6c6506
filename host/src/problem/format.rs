//! How the elements of a cache are stored, and where their scales lie.

use super::{RowFormat, Scale, Strides};
use crate::DType;

/// The columns of an MLA head that are also its values.
pub(crate) const LATENT_DIM: usize = fmha_abi::LATENT_COLUMNS as usize;
/// The last columns of one, which carry its position.
pub(crate) const PE_DIM: usize = fmha_abi::PE_COLUMNS as usize;

/// The format of K, V and the compressed pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CacheFormat {
    /// bf16 or f16, with no scales.
    Float16(DType),
    /// The same, with the last [`PE_DIM`] columns in a tensor of their own.
    TwoParts(DType),
    /// e4m3, with a scale for each row in a tensor of its own.
    PerToken,
    /// e4m3 with its scales, and then [`PE_DIM`] bf16.
    DeepSeek(DeepSeek),
    /// e4m3, with scales that hold for every token. Values that are in the keys take K's.
    E4m3 { k: Option<Scale>, v: Option<Scale> },
    /// SageAttention's int8 K and e4m3 V.
    Sage { k: BlockScales, v: BlockScales },
}

impl CacheFormat {
    pub(crate) fn k_dtype(self) -> DType {
        match self {
            Self::Float16(dtype) | Self::TwoParts(dtype) => dtype,
            Self::E4m3 { .. } | Self::PerToken | Self::DeepSeek(_) => DType::E4m3,
            Self::Sage { .. } => DType::Int8,
        }
    }

    pub(crate) fn v_dtype(self) -> DType {
        match self {
            Self::Sage { .. } => DType::E4m3,
            _ => self.k_dtype(),
        }
    }

    /// What the kernels know it as. Sage's bytes are never dequantised, and are loaded as e4m3 is.
    pub(crate) fn code(self) -> fmha_abi::CacheFormat {
        match self {
            Self::Float16(_) => fmha_abi::CacheFormat::Half,
            Self::TwoParts(_) => fmha_abi::CacheFormat::TwoParts,
            Self::PerToken | Self::DeepSeek(_) => fmha_abi::CacheFormat::BlockScaled,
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
            Self::Float16(_) | Self::TwoParts(_) | Self::DeepSeek(_) => [ScaleLayout::Absent; 2],
            Self::PerToken => [ScaleLayout::PerSlot; 2],
            Self::E4m3 { k, v } => [k.into(), v.into()],
            Self::Sage { k, v } => [k, v].map(ScaleLayout::PerBlock),
        }
    }
}

/// One of DeepSeek's [`RowFormat`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DeepSeek {
    pub(crate) head_dim: usize,
    /// The columns that share a scale.
    pub(crate) block: usize,
    /// Whether the scales are bytes that follow a page's rows. Otherwise they are f32 within each row.
    pub(crate) has_footer: bool,
}

impl DeepSeek {
    /// The bytes that each token has after the rows of its page.
    pub(crate) const FOOTER_BYTES: usize = 8;

    pub(crate) fn of(format: RowFormat) -> Option<Self> {
        match format {
            RowFormat::Plain => None,
            RowFormat::DeepSeekV32 => Some(Self { head_dim: 576, block: 128, has_footer: false }),
            RowFormat::DeepSeekV4 => Some(Self { head_dim: 512, block: 64, has_footer: true }),
        }
    }

    /// The columns that are e4m3.
    pub(crate) fn quantised(self) -> usize {
        self.head_dim - PE_DIM
    }

    /// Where the others start in a row, in bytes.
    pub(crate) fn pe_offset(self) -> usize {
        self.quantised()
            + if self.has_footer { 0 } else { size_of::<f32>() * self.quantised() / self.block }
    }

    pub(crate) fn row_bytes(self) -> usize {
        self.pe_offset() + 2 * PE_DIM
    }

    /// The bytes that a page of so many `tokens` has for one head.
    pub(crate) fn page_bytes(self, tokens: usize) -> usize {
        tokens
            .saturating_mul(self.row_bytes() + if self.has_footer { Self::FOOTER_BYTES } else { 0 })
    }

    /// Where the first row's scales start, and their strides, in pages of so many `tokens` whose `rows` lie so.
    pub(crate) fn scales(self, rows: Strides, tokens: usize) -> (usize, Strides) {
        match self.has_footer {
            true => (tokens * self.row_bytes(), Strides::new(rows.outer, Self::FOOTER_BYTES, 0)),
            false => (self.quantised(), rows),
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
    /// As the cache, without its last axis.
    PerSlot,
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
            Some(Scale::PerTokenAndHead) => Self::PerSlot,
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
