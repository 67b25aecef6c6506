//! Enumerations and flags, which C passes as integers.

use fmha::{Align, BiasType, Chip, DType, HeadValues, Layout, ListLens, RowFormat, Scale};

use crate::status::{Failure, Result};

/// The type of a tensor's elements: an `FMHA_DTYPE_` constant.
pub type fmha_dtype = u32;
/// bfloat16.
pub const FMHA_DTYPE_BF16: fmha_dtype = 1;
/// IEEE half precision.
pub const FMHA_DTYPE_F16: fmha_dtype = 2;
/// OCP's 8-bit float e4m3fn, whose largest value is 448.
pub const FMHA_DTYPE_E4M3: fmha_dtype = 3;
/// Signed bytes: Q and K as the caller quantised them for SageAttention.
pub const FMHA_DTYPE_INT8: fmha_dtype = 4;

/// The shape of the float factors on an e4m3 tensor: an `FMHA_SCALE_` constant.
pub type fmha_scale = u32;
/// There are none, so the factor is 1.
pub const FMHA_SCALE_NONE: fmha_scale = 0;
/// `[1]`.
pub const FMHA_SCALE_PER_TENSOR: fmha_scale = 1;
/// `[kv_heads]`, for Q too.
pub const FMHA_SCALE_PER_HEAD: fmha_scale = 2;
/// `[batch, kv_heads]`.
pub const FMHA_SCALE_PER_SEQUENCE_AND_HEAD: fmha_scale = 3;
/// For K and V together: shaped as the cache without its last axis, with no gaps. An append finds them.
pub const FMHA_SCALE_PER_TOKEN_AND_HEAD: fmha_scale = 4;

/// How each row of a cache is stored: an `FMHA_ROWS_` constant. DeepSeek's formats are FlashMLA's. They need bf16
/// queries and `values_in_keys` with a `value_dim` of 512, and their strides count bytes.
pub type fmha_rows = u32;
/// Elements of `cache_dtype`.
pub const FMHA_ROWS_PLAIN: fmha_rows = 0;
/// 656 bytes for a head dim of 576: 512 e4m3, four float scales and 64 bf16.
pub const FMHA_ROWS_DEEPSEEK_V32: fmha_rows = 1;
/// 584 bytes for a head dim of 512 and one KV head: 448 e4m3 and 64 bf16, and after a page's rows eight bytes of scales
/// for each. Only the outer stride is used, and by default it pads a page to a multiple of 576 bytes.
pub const FMHA_ROWS_DEEPSEEK_V4: fmha_rows = 2;

/// The shape of the lengths of lists: an `FMHA_LIST_LENS_` constant.
pub type fmha_list_lens = u32;
/// There are none, so every entry counts.
pub const FMHA_LIST_LENS_NONE: fmha_list_lens = 0;
/// `[batch]`.
pub const FMHA_LIST_LENS_PER_SEQUENCE: fmha_list_lens = 1;
/// `[batch, q_len]`, or `[packed_queries]`.
pub const FMHA_LIST_LENS_PER_QUERY: fmha_list_lens = 2;

/// How keys and values are stored: an `FMHA_CACHE_` constant.
pub type fmha_cache = u32;
/// K and V are `[batch, max_len, kv_heads, dim]`.
pub const FMHA_CACHE_DENSE: fmha_cache = 0;
/// K and V are `[pages, page_size, kv_heads, dim]`. Runs give `kv_lens` and `page_table`.
pub const FMHA_CACHE_PAGED: fmha_cache = 1;
/// K and V are `[packed_keys, kv_heads, dim]`. Runs give `cu_seqlens_k`.
pub const FMHA_CACHE_PACKED: fmha_cache = 2;
/// Paged, under a table of compressed sparse rows. Runs give `page_table`, `page_offsets`, and `kv_lens` or
/// `last_page_lens`.
pub const FMHA_CACHE_CSR: fmha_cache = 3;
/// Pages whose lists name slots, `page * page_size + offset`. Runs give no lengths and no page table.
pub const FMHA_CACHE_SLOTS: fmha_cache = 4;

/// The order of axes in the LSE, and in tensors with no strides given: an `FMHA_LAYOUT_` constant.
pub type fmha_layout = u32;
/// `[batch, token, head, dim]`. Pages are NHD.
pub const FMHA_LAYOUT_BSHD: fmha_layout = 0;
/// `[batch, head, token, dim]`. Pages are HND.
pub const FMHA_LAYOUT_BHSD: fmha_layout = 1;

/// Where the queries stand among the keys: an `FMHA_ALIGN_` constant.
pub type fmha_align = u32;
/// The last query stands at the last key.
pub const FMHA_ALIGN_BOTTOM_RIGHT: fmha_align = 0;
/// The first query stands at the first key.
pub const FMHA_ALIGN_TOP_LEFT: fmha_align = 1;

/// The type of a bias: an `FMHA_BIAS_` constant.
pub type fmha_bias = u32;
/// There is no bias.
pub const FMHA_BIAS_NONE: fmha_bias = 0;
/// The bias is float.
pub const FMHA_BIAS_F32: fmha_bias = 1;
/// The bias has the type of the output.
pub const FMHA_BIAS_OUTPUT: fmha_bias = 2;

/// The shape of sinks or ALiBi slopes: an `FMHA_HEAD_VALUES_` constant.
pub type fmha_head_values = u32;
/// There are none.
pub const FMHA_HEAD_VALUES_NONE: fmha_head_values = 0;
/// `[heads]`.
pub const FMHA_HEAD_VALUES_PER_HEAD: fmha_head_values = 1;
/// `[batch, heads]`.
pub const FMHA_HEAD_VALUES_PER_SEQUENCE_AND_HEAD: fmha_head_values = 2;

/// What the emulator stands in for: an `FMHA_CHIP_` constant.
pub type fmha_chip = u32;
/// Hopper.
pub const FMHA_CHIP_SM90: fmha_chip = 0;
/// Blackwell in data centres.
pub const FMHA_CHIP_SM100: fmha_chip = 1;
/// Ampere in data centres.
pub const FMHA_CHIP_SM80: fmha_chip = 2;
/// Other Ampere.
pub const FMHA_CHIP_SM86: fmha_chip = 3;
/// Ada.
pub const FMHA_CHIP_SM89: fmha_chip = 4;
/// RTX Blackwell.
pub const FMHA_CHIP_SM120: fmha_chip = 5;

pub(crate) fn unknown(name: &str, value: u32, prefix: &str) -> Failure {
    Failure::invalid(name, value, format_args!("an {prefix} constant"))
}

pub(crate) fn flag(name: &str, value: u32) -> Result<bool> {
    match value {
        0 | 1 => Ok(value == 1),
        _ => Err(Failure::invalid(name, value, "0 or 1")),
    }
}

pub(crate) fn dtype(name: &str, value: fmha_dtype) -> Result<DType> {
    match value {
        FMHA_DTYPE_BF16 => Ok(DType::Bf16),
        FMHA_DTYPE_F16 => Ok(DType::F16),
        FMHA_DTYPE_E4M3 => Ok(DType::E4m3),
        FMHA_DTYPE_INT8 => Ok(DType::Int8),
        _ => Err(unknown(name, value, "FMHA_DTYPE_")),
    }
}

pub(crate) fn scale(name: &str, value: fmha_scale) -> Result<Option<Scale>> {
    match value {
        FMHA_SCALE_NONE => Ok(None),
        FMHA_SCALE_PER_TENSOR => Ok(Some(Scale::PerTensor)),
        FMHA_SCALE_PER_HEAD => Ok(Some(Scale::PerHead)),
        FMHA_SCALE_PER_SEQUENCE_AND_HEAD => Ok(Some(Scale::PerSequenceAndHead)),
        FMHA_SCALE_PER_TOKEN_AND_HEAD => Ok(Some(Scale::PerTokenAndHead)),
        _ => Err(unknown(name, value, "FMHA_SCALE_")),
    }
}

pub(crate) fn row_format(value: fmha_rows) -> Result<RowFormat> {
    match value {
        FMHA_ROWS_PLAIN => Ok(RowFormat::Plain),
        FMHA_ROWS_DEEPSEEK_V32 => Ok(RowFormat::DeepSeekV32),
        FMHA_ROWS_DEEPSEEK_V4 => Ok(RowFormat::DeepSeekV4),
        _ => Err(unknown("row_format", value, "FMHA_ROWS_")),
    }
}

pub(crate) fn list_lens(name: &str, value: fmha_list_lens) -> Result<Option<ListLens>> {
    match value {
        FMHA_LIST_LENS_NONE => Ok(None),
        FMHA_LIST_LENS_PER_SEQUENCE => Ok(Some(ListLens::PerSequence)),
        FMHA_LIST_LENS_PER_QUERY => Ok(Some(ListLens::PerQuery)),
        _ => Err(unknown(name, value, "FMHA_LIST_LENS_")),
    }
}

pub(crate) fn layout(value: fmha_layout) -> Result<Layout> {
    match value {
        FMHA_LAYOUT_BSHD => Ok(Layout::Bshd),
        FMHA_LAYOUT_BHSD => Ok(Layout::Bhsd),
        _ => Err(unknown("layout", value, "FMHA_LAYOUT_")),
    }
}

pub(crate) fn align(value: fmha_align) -> Result<Align> {
    match value {
        FMHA_ALIGN_BOTTOM_RIGHT => Ok(Align::BottomRight),
        FMHA_ALIGN_TOP_LEFT => Ok(Align::TopLeft),
        _ => Err(unknown("align", value, "FMHA_ALIGN_")),
    }
}

pub(crate) fn bias(name: &str, value: fmha_bias) -> Result<Option<BiasType>> {
    match value {
        FMHA_BIAS_NONE => Ok(None),
        FMHA_BIAS_F32 => Ok(Some(BiasType::F32)),
        FMHA_BIAS_OUTPUT => Ok(Some(BiasType::Output)),
        _ => Err(unknown(name, value, "FMHA_BIAS_")),
    }
}

pub(crate) fn head_values(name: &str, value: fmha_head_values) -> Result<Option<HeadValues>> {
    match value {
        FMHA_HEAD_VALUES_NONE => Ok(None),
        FMHA_HEAD_VALUES_PER_HEAD => Ok(Some(HeadValues::PerHead)),
        FMHA_HEAD_VALUES_PER_SEQUENCE_AND_HEAD => Ok(Some(HeadValues::PerSequenceAndHead)),
        _ => Err(unknown(name, value, "FMHA_HEAD_VALUES_")),
    }
}

pub(crate) fn chip(value: fmha_chip) -> Result<Chip> {
    match value {
        FMHA_CHIP_SM90 => Ok(Chip::Sm90),
        FMHA_CHIP_SM100 => Ok(Chip::Sm100),
        FMHA_CHIP_SM80 => Ok(Chip::Sm80),
        FMHA_CHIP_SM86 => Ok(Chip::Sm86),
        FMHA_CHIP_SM89 => Ok(Chip::Sm89),
        FMHA_CHIP_SM120 => Ok(Chip::Sm120),
        _ => Err(unknown("chip", value, "FMHA_CHIP_")),
    }
}
