//! The description of an attention call, and its validation.

mod checked;
mod options;
mod sizes;

pub(crate) use checked::{Checked, ValueStrides};
pub use options::{Align, Cache, HeadValues, Layout, Splits, Strides, TransposedStrides};
pub use sizes::Sizes;
pub(crate) use sizes::{Operand, Operands};

use crate::{DType, Result};

/// The shapes and options of an attention call: everything but the data.
///
/// For a query at position `p` (see [`Align`]) in head `h`:
///
/// ```text
/// score[j] = cap(scale * q.k[j]) - slope[h] * |p - j|
/// lse      = ln(sum over visible j of exp(score[j]) + exp(sink[h]))
/// out      = sum over visible j of exp(score[j] - lse) * v[j]
/// ```
///
/// A key is visible when the length, causal, window and chunk rules all keep it. A query that sees
/// none gives `out = 0`, and `lse = -inf` or the sink.
///
/// The setters accept anything; [`Problem::sizes`] and [`Device::plan`](crate::Device::plan) check
/// it. A batch, query count, cache or pool may be empty.
///
/// # Limits
///
/// | quantity | limit |
/// |---|---|
/// | head and value dim | a multiple of 8, from 8 to 256 |
/// | queries or keys in a sequence, page size | below 2^30 |
/// | `batch * q_len * heads`, pages, page-table stride | below 2^31 |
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
    batch: usize,
    q_len: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    value_dim: usize,
    cache: Cache,
    layout: Layout,
    q_strides: Option<Strides>,
    k_strides: Option<Strides>,
    v_strides: Option<Strides>,
    out_strides: Option<Strides>,
    v_transposed: bool,
    v_transposed_strides: Option<TransposedStrides>,
    page_table_stride: Option<usize>,
    scale: Option<f32>,
    causal: bool,
    align: Align,
    window: (Option<usize>, Option<usize>),
    chunk: Option<usize>,
    prefix: usize,
    softcap: Option<f32>,
    sinks: Option<HeadValues>,
    alibi_slopes: Option<HeadValues>,
    splits: Splits,
}

impl Problem {
    /// One sequence with one query token in `heads` heads, which sees every key.
    pub fn new(dtype: DType, heads: usize, head_dim: usize, cache: Cache) -> Self {
        Self {
            dtype,
            batch: 1,
            q_len: 1,
            heads,
            kv_heads: heads,
            head_dim,
            value_dim: head_dim,
            cache,
            layout: Layout::default(),
            q_strides: None,
            k_strides: None,
            v_strides: None,
            out_strides: None,
            v_transposed: false,
            v_transposed_strides: None,
            page_table_stride: None,
            scale: None,
            causal: false,
            align: Align::default(),
            window: (None, None),
            chunk: None,
            prefix: 0,
            softcap: None,
            sinks: None,
            alibi_slopes: None,
            splits: Splits::default(),
        }
    }

    /// Checks the problem, and says how many elements each tensor needs.
    pub fn sizes(&self) -> Result<Sizes> {
        Ok(Checked::new(self)?.sizes)
    }
}

/// # Setters
impl Problem {
    /// Sets the number of sequences.
    pub fn with_batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// Sets the number of query tokens in each sequence.
    pub fn with_q_len(self, q_len: usize) -> Self {
        Self { q_len, ..self }
    }

    /// Sets the number of KV heads, a divisor of `heads`. Query head `h` reads KV head
    /// `h / (heads / kv_heads)`.
    pub fn with_kv_heads(self, kv_heads: usize) -> Self {
        Self { kv_heads, ..self }
    }

    /// Sets the length of a row of V and of the output, if it is not `head_dim`.
    pub fn with_value_dim(self, value_dim: usize) -> Self {
        Self { value_dim, ..self }
    }

    /// Sets the order of axes in the LSE, and in tensors with no explicit strides.
    pub fn with_layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets the strides of Q.
    pub fn with_q_strides(self, strides: Strides) -> Self {
        Self { q_strides: Some(strides), ..self }
    }

    /// Sets the strides of K.
    pub fn with_k_strides(self, strides: Strides) -> Self {
        Self { k_strides: Some(strides), ..self }
    }

    /// Sets the strides of a V that is not transposed.
    pub fn with_v_strides(self, strides: Strides) -> Self {
        Self { v_strides: Some(strides), ..self }
    }

    /// Sets the strides of the output. Taken from smallest to largest, each must step past all that
    /// the smaller ones reach, so that no two rows overlap.
    pub fn with_out_strides(self, strides: Strides) -> Self {
        Self { out_strides: Some(strides), ..self }
    }

    /// Reads V as `[batch, kv_heads, value_dim, max_len]` under either layout. Dense caches only.
    pub fn with_v_transposed(self, v_transposed: bool) -> Self {
        Self { v_transposed, ..self }
    }

    /// Reads V as transposed, with these strides.
    pub fn with_v_transposed_strides(self, strides: TransposedStrides) -> Self {
        Self { v_transposed: true, v_transposed_strides: Some(strides), ..self }
    }

    /// Sets the entries from one row of the page table to the next, if not the table's width.
    pub fn with_page_table_stride(self, stride: usize) -> Self {
        Self { page_table_stride: Some(stride), ..self }
    }

    /// Sets the factor on `q.k`, any finite number, in place of `1 / sqrt(head_dim)`.
    pub fn with_scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Keeps only keys `j <= p`.
    pub fn with_causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Sets where the queries stand among the keys.
    pub fn with_align(self, align: Align) -> Self {
        Self { align, ..self }
    }

    /// Keeps only keys `p - left <= j <= p + right`, where `None` is unbounded. A model's sliding
    /// window of `W` tokens is `left = W - 1`.
    pub fn with_window(self, left: Option<usize>, right: Option<usize>) -> Self {
        Self { window: (left, right), ..self }
    }

    /// Keeps only keys in the query's own chunk: `floor(j / chunk) == floor(p / chunk)`.
    pub fn with_chunk(self, chunk: usize) -> Self {
        Self { chunk: Some(chunk), ..self }
    }

    /// Exempts keys `j < prefix` from the window's left edge and from chunking.
    pub fn with_prefix(self, prefix: usize) -> Self {
        Self { prefix, ..self }
    }

    /// Caps scaled scores smoothly: `cap(x) = softcap * tanh(x / softcap)`. It must be positive.
    pub fn with_softcap(self, softcap: f32) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Declares that every run gives attention sinks: unscaled scores that take weight and add no
    /// value. A sink of `-inf` is none; a sink of 0 is a real one.
    pub fn with_sinks(self, shape: HeadValues) -> Self {
        Self { sinks: Some(shape), ..self }
    }

    /// Declares that every run gives ALiBi slopes.
    pub fn with_alibi_slopes(self, shape: HeadValues) -> Self {
        Self { alibi_slopes: Some(shape), ..self }
    }

    /// Sets how keys are shared out among the multiprocessors.
    pub fn with_splits(self, splits: Splits) -> Self {
        Self { splits, ..self }
    }
}

/// # Getters
///
/// Each returns what was set, or else the default.
impl Problem {
    /// The type of Q, K, V and the output.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of sequences.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// The number of query tokens in each sequence.
    pub fn q_len(&self) -> usize {
        self.q_len
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.heads
    }

    /// The number of KV heads.
    pub fn kv_heads(&self) -> usize {
        self.kv_heads
    }

    /// The length of a row of Q and of K.
    pub fn head_dim(&self) -> usize {
        self.head_dim
    }

    /// The length of a row of V and of the output.
    pub fn value_dim(&self) -> usize {
        self.value_dim
    }

    /// How keys and values are stored.
    pub fn cache(&self) -> Cache {
        self.cache
    }

    /// The order of axes in the LSE, and in tensors with no explicit strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The strides of Q.
    pub fn q_strides(&self) -> Strides {
        self.q_strides.unwrap_or(self.layout.packed(self.q_len, self.heads, self.head_dim))
    }

    /// The strides of K.
    pub fn k_strides(&self) -> Strides {
        self.k_strides.unwrap_or(self.packed_cache_strides(self.head_dim))
    }

    /// The strides of V, unless it is transposed.
    pub fn v_strides(&self) -> Option<Strides> {
        (!self.v_transposed).then(|| self.row_major_v_strides())
    }

    /// The strides of V, if it is transposed.
    pub fn v_transposed_strides(&self) -> Option<TransposedStrides> {
        let dim = self.cache.max_len();
        let head = dim.saturating_mul(self.value_dim);
        let packed = TransposedStrides::new(head.saturating_mul(self.kv_heads), head, dim);
        self.v_transposed.then(|| self.v_transposed_strides.unwrap_or(packed))
    }

    /// The strides of the output.
    pub fn out_strides(&self) -> Strides {
        self.out_strides.unwrap_or(self.layout.packed(self.q_len, self.heads, self.value_dim))
    }

    /// The strides of the LSE, which follow from the layout.
    pub fn lse_strides(&self) -> Strides {
        self.layout.packed(self.q_len, self.heads, 1)
    }

    /// The entries from one row of the page table to the next, if the cache is paged.
    pub fn page_table_stride(&self) -> Option<usize> {
        match self.cache {
            Cache::Dense { .. } => None,
            Cache::Paged { table_width, .. } => Some(self.page_table_stride.unwrap_or(table_width)),
        }
    }

    /// The factor on `q.k`.
    pub fn scale(&self) -> f32 {
        self.scale.unwrap_or((self.head_dim as f64).sqrt().recip() as f32)
    }

    /// Whether queries see only keys up to their own position.
    pub fn causal(&self) -> bool {
        self.causal
    }

    /// Where the queries stand among the keys.
    pub fn align(&self) -> Align {
        self.align
    }

    /// How far a query sees to its left and to its right.
    pub fn window(&self) -> (Option<usize>, Option<usize>) {
        self.window
    }

    /// The size of an attention chunk.
    pub fn chunk(&self) -> Option<usize> {
        self.chunk
    }

    /// How many leading keys are exempt from the window's left edge and from chunking.
    pub fn prefix(&self) -> usize {
        self.prefix
    }

    /// The cap on scaled scores.
    pub fn softcap(&self) -> Option<f32> {
        self.softcap
    }

    /// The shape of the sinks.
    pub fn sinks(&self) -> Option<HeadValues> {
        self.sinks
    }

    /// The shape of the ALiBi slopes.
    pub fn alibi_slopes(&self) -> Option<HeadValues> {
        self.alibi_slopes
    }

    /// How keys are shared out among the multiprocessors.
    pub fn splits(&self) -> Splits {
        self.splits
    }

    fn row_major_v_strides(&self) -> Strides {
        self.v_strides.unwrap_or(self.packed_cache_strides(self.value_dim))
    }

    fn packed_cache_strides(&self, dim: usize) -> Strides {
        let (_, tokens) = self.cache.extents(self.batch);
        self.layout.packed(tokens, self.kv_heads, dim)
    }
}
