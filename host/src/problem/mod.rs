//! The description of an attention call, and its validation.

mod checked;
mod compressed;
mod derived;
mod format;
mod getters;
mod groups;
mod latent;
mod limits;
mod modes;
mod operands;
mod options;
mod quantised;
mod roles;
mod setters;
mod sizes;
mod step_size;
mod strides;

pub(crate) use checked::{Checked, CheckedStrides, Limits, Mode, Values};
pub(crate) use compressed::CheckedCompressed;
pub use compressed::Compressed;
pub(crate) use format::{BlockScales, CacheFormat, DeepSeek, LATENT_DIM, PE_DIM, ScaleLayout};
pub(crate) use groups::{Counting, MaskRules, ScoreMods, Shape};
pub(crate) use limits::{
    INDEX_BITS, POSITION_BITS, below, check_axes_are_disjoint, check_row_strides,
    check_rows_are_disjoint, check_value_dim,
};
pub(crate) use operands::{Operand, Operands, check_alignment};
pub use options::{Align, BiasType, Cache, HeadValues, ListLens, Splits};
pub use quantised::{RowFormat, Sage, Scale};
pub(crate) use roles::{Role, with_tensors};
pub use sizes::Sizes;
pub(crate) use sizes::span;
pub use step_size::StepSize;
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
/// | queries, keys or compressed entries in a sequence, page size, length of a list or of a tail mask | below 2^30 |
/// | the entries of a CSR page table times the page size, or the slots that lists may name | below 2^30 |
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
    shape: Shape,
    bounds: Bounds,
    types: Types,
    kv: KeysAndValues,
    counting: Counting,
    strides: GivenStrides,
    rules: MaskRules,
    scale: Option<f32>,
    scores: ScoreMods,
    sinks: Option<HeadValues>,
    modes: Modes,
}

// These groups hold what the caller said, conflicts included, so that an error can name them. `Checked`
// has an enum wherever they exclude each other.

/// On the lengths of one sequence.
#[derive(Clone, Debug, Default, PartialEq)]
struct Bounds {
    q_len: Option<usize>,
    max_kv_len: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
struct Types {
    dtype: DType,
    cache_dtype: Option<DType>,
    q_scale: Option<Scale>,
    k_scale: Option<Scale>,
    v_scale: Option<Scale>,
    row_format: RowFormat,
    sink_type: BiasType,
}

#[derive(Clone, Debug, PartialEq)]
struct KeysAndValues {
    cache: Cache,
    v_transposed: bool,
    values_in_keys: bool,
    q_pe_apart: bool,
    k_pe_apart: bool,
    indices: Option<usize>,
    index_lens: Option<ListLens>,
    compressed: Option<Compressed>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct GivenStrides {
    layout: Layout,
    lse_layout: Option<Layout>,
    q: Option<Strides>,
    k: Option<Strides>,
    v: Option<Strides>,
    q_pe: Option<Strides>,
    k_pe: Option<Strides>,
    transposed_v: Option<TransposedStrides>,
    out: Option<Strides>,
    page_table: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
struct Modes {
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
            shape: Shape {
                batch: 1,
                heads,
                kv_heads: heads,
                head_dim,
                value_dim: head_dim,
                packed_queries: None,
                zeroed_padding: false,
            },
            bounds: Bounds::default(),
            types: Types {
                dtype,
                cache_dtype: None,
                q_scale: None,
                k_scale: None,
                v_scale: None,
                row_format: RowFormat::Plain,
                sink_type: BiasType::F32,
            },
            kv: KeysAndValues {
                cache,
                v_transposed: false,
                values_in_keys: false,
                q_pe_apart: false,
                k_pe_apart: false,
                indices: None,
                index_lens: None,
                compressed: None,
            },
            counting: Counting::default(),
            strides: GivenStrides::default(),
            rules: MaskRules::default(),
            scale: None,
            scores: ScoreMods::default(),
            sinks: None,
            modes: Modes::default(),
        }
    }

    /// Checks the problem, and says how many elements each tensor needs.
    pub fn sizes(&self) -> Result<Sizes> {
        Ok(Checked::new(self)?.sizes)
    }
}
