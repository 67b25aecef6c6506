//! The description of an attention call, and its validation.

mod checked;
mod compressed;
mod derived;
mod getters;
mod limits;
mod modes;
mod operands;
mod options;
mod quantised;
mod setters;
mod sizes;
mod strides;

pub(crate) use checked::{Checked, Limits, ValueStrides};
pub(crate) use compressed::CheckedCompressed;
pub use compressed::Compressed;
pub(crate) use limits::{
    INDEX_BITS, POSITION_BITS, below, check_row_strides, check_rows_are_disjoint, check_value_dim,
};
pub(crate) use operands::{Operand, Operands, Role, check_alignment};
pub use options::{Align, BiasType, Cache, HeadValues, Splits};
pub use quantised::{Sage, Scale};
pub use sizes::Sizes;
pub(crate) use sizes::span;
pub use strides::{Layout, ScoreStrides, Strides, TransposedStrides};

use crate::{DType, Result};

/// The shapes and options of an attention call: everything but the data.
///
/// For a query at position `p` (see [`Align`]) in head `h`:
///
/// ```text
/// score[j] = cap(scale * q.k[j]) + bias[j] - slope[h] * |p - j|
/// lse      = ln(sum over visible j of exp(score[j]) + exp(sink[h]))
/// out      = sum over visible j of exp(score[j] - lse) * v[j]
/// ```
///
/// A key is visible when the length, causal, window and chunk rules and the mask all keep it, and
/// its bias is not `-inf`. A query that sees none gives `out = 0`, and `lse = -inf` or the sink.
/// [`Problem::with_indices`] narrows the keys to a list, and [`Compressed`] adds a second pool.
///
/// The setters accept anything; [`Problem::sizes`] and [`Device::plan`](crate::Device::plan) check
/// it. A batch, query count, cache or pool may be empty.
///
/// # Limits
///
/// | quantity | limit |
/// |---|---|
/// | head dim | a multiple of 8, from 8 to 576, or to 512 with a transposed V |
/// | value dim | a multiple of 8, from 8 to 512 |
/// | either dim, with an 8-bit cache | a multiple of 16 |
/// | either dim, with [`Sage`] | a multiple of 16, up to 256 |
/// | queries, keys or compressed entries in a sequence, page size, length of a list | below 2^30 |
/// | `batch * q_len * heads` or, with packed queries, their number times `heads` | below 2^31 |
/// | packed keys, pages, page-table stride | below 2^31 |
/// | a stride | below 2^40 bytes |
/// | a tensor, from first to last element | below 2^48 bytes |
///
/// ```
/// use fmha::{Cache, DType, Problem};
///
/// // Four draft tokens for each of 16 sequences, under a sliding window of 1024.
/// let problem = Problem::new(DType::Bf16, 32, 128, Cache::dense(8192))
///     .with_batch(16)
///     .with_q_len(4)
///     .with_kv_heads(8)
///     .with_causal(true)
///     .with_window(Some(1023), None);
/// assert_eq!(problem.sizes()?.k, 16 * 8192 * 8 * 128);
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Problem {
    dtype: DType,
    cache_dtype: Option<DType>,
    /// Of Q, K and V.
    scales: [Option<Scale>; 3],
    batch: usize,
    q_len: Option<usize>,
    packed_queries: Option<usize>,
    zeroed_padding: bool,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    cache: Cache,
    max_kv_len: Option<usize>,
    layout: Layout,
    q_strides: Option<Strides>,
    k_strides: Option<Strides>,
    v_strides: Option<Strides>,
    out_strides: Option<Strides>,
    v_transposed: bool,
    v_transposed_strides: Option<TransposedStrides>,
    values_in_keys: bool,
    page_table_stride: Option<usize>,
    indices: Option<usize>,
    compressed: Option<Compressed>,
    scale: Option<f32>,
    device_scale: bool,
    causal: bool,
    align: Align,
    window: (Option<usize>, Option<usize>),
    chunk: Option<usize>,
    prefix: usize,
    softcap: Option<f32>,
    bias: Option<(BiasType, ScoreStrides)>,
    mask: Option<ScoreStrides>,
    sinks: Option<HeadValues>,
    alibi_slopes: Option<HeadValues>,
    splits: Splits,
    sage: Option<Sage>,
    skip_softmax: Option<f32>,
}

impl Problem {
    /// One sequence with one query token in `heads` heads, which sees every key.
    ///
    /// `dtype` is Q's type, and by default that of K, V and the output. 8-bit queries give a bf16
    /// output, and int8 queries have an e4m3 V.
    pub fn new(dtype: DType, heads: usize, head_dim: usize, cache: Cache) -> Self {
        Self {
            dtype,
            cache_dtype: None,
            scales: [None; 3],
            batch: 1,
            q_len: None,
            packed_queries: None,
            zeroed_padding: false,
            heads,
            kv_heads: heads,
            head_dim,
            value_dim: head_dim,
            cache,
            max_kv_len: None,
            layout: Layout::default(),
            q_strides: None,
            k_strides: None,
            v_strides: None,
            out_strides: None,
            v_transposed: false,
            v_transposed_strides: None,
            values_in_keys: false,
            page_table_stride: None,
            indices: None,
            compressed: None,
            scale: None,
            device_scale: false,
            causal: false,
            align: Align::default(),
            window: (None, None),
            chunk: None,
            prefix: 0,
            softcap: None,
            bias: None,
            mask: None,
            sinks: None,
            alibi_slopes: None,
            splits: Splits::default(),
            sage: None,
            skip_softmax: None,
        }
    }

    /// Checks the problem, and says how many elements each tensor needs.
    pub fn sizes(&self) -> Result<Sizes> {
        Ok(Checked::new(self)?.sizes)
    }
}
