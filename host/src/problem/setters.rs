//! How a [`Problem`] is built up. Nothing is checked here.

use super::{
    Align, BiasType, Compressed, HeadValues, Layout, Problem, Sage, Scale, ScoreStrides, Splits,
    Strides, TransposedStrides,
};
use crate::DType;

/// # Setters
impl Problem {
    /// Sets the number of sequences.
    pub fn with_batch(self, batch: usize) -> Self {
        self.edit(|it| it.shape.batch = batch)
    }

    /// Sets the number of query tokens in each sequence or, if they are packed, a bound on those of
    /// one sequence. That bound is a [hint](Self::with_max_kv_len).
    pub fn with_q_len(self, q_len: usize) -> Self {
        self.edit(|it| it.bounds.q_len = Some(q_len))
    }

    /// Lays the queries of all sequences end to end, so that each may have its own number.
    ///
    /// Under either layout Q is `[tokens, heads, head_dim]`, the output `[tokens, heads, value_dim]`
    /// and the LSE `[tokens, heads]`. Every run gives
    /// [`cu_seqlens_q`](crate::Tensors::cu_seqlens_q). One sequence may have all the tokens, unless
    /// [`with_q_len`](Self::with_q_len) sets a tighter bound, which helps the choice of kernels.
    pub fn with_packed_queries(self, tokens: usize) -> Self {
        self.edit(|it| it.shape.packed_queries = Some(tokens))
    }

    /// Has runs write the packed rows that belong to no sequence, as rows that see no key: an output of
    /// zero and an LSE of `-inf`. That spares clearing an output whose buffer is longer than the batch.
    pub fn with_zeroed_padding(self, zeroed_padding: bool) -> Self {
        self.edit(|it| it.shape.zeroed_padding = zeroed_padding)
    }

    /// Sets a bound on the keys of one sequence, no more than [`Cache::max_len`], which is the
    /// default. A dense cache with no `kv_lens` has this many. The cache's strides do not change.
    ///
    /// The bound is a hint for choosing kernels, and a longer sequence is still right. With a bias, a mask
    /// or [`Sage`] it is also the size of a tensor, and a longer sequence gets NaN.
    ///
    /// [`Cache::max_len`]: crate::Cache::max_len
    pub fn with_max_kv_len(self, max_kv_len: usize) -> Self {
        self.edit(|it| it.bounds.max_kv_len = Some(max_kv_len))
    }

    /// Sets the number of KV heads, a divisor of `heads`. Query head `h` reads KV head
    /// `h / (heads / kv_heads)`.
    pub fn with_kv_heads(self, kv_heads: usize) -> Self {
        self.edit(|it| it.shape.kv_heads = kv_heads)
    }

    /// Sets the length of a row of V and of the output, if it is not `head_dim`.
    pub fn with_value_dim(self, value_dim: usize) -> Self {
        self.edit(|it| it.shape.value_dim = value_dim)
    }

    /// Sets the order of axes in the LSE, and in tensors with no explicit strides.
    pub fn with_layout(self, layout: Layout) -> Self {
        self.edit(|it| it.strides.layout = layout)
    }

    /// Sets the strides of Q.
    pub fn with_q_strides(self, strides: Strides) -> Self {
        self.edit(|it| it.strides.q = Some(strides))
    }

    /// Sets the strides of K.
    pub fn with_k_strides(self, strides: Strides) -> Self {
        self.edit(|it| it.strides.k = Some(strides))
    }

    /// Sets the strides of a V that is not transposed.
    pub fn with_v_strides(self, strides: Strides) -> Self {
        self.edit(|it| it.strides.v = Some(strides))
    }

    /// Sets the strides of the output. Taken from smallest to largest, each must step past all that
    /// the smaller ones reach, so that no two rows overlap.
    pub fn with_out_strides(self, strides: Strides) -> Self {
        self.edit(|it| it.strides.out = Some(strides))
    }

    /// Reads V as `[batch, kv_heads, value_dim, max_len]` under either layout. Dense caches only.
    pub fn with_v_transposed(self, v_transposed: bool) -> Self {
        self.edit(|it| it.kv.v_transposed = v_transposed)
    }

    /// Reads V as transposed, with these strides.
    pub fn with_v_transposed_strides(self, strides: TransposedStrides) -> Self {
        self.with_v_transposed(true).edit(|it| it.strides.transposed_v = Some(strides))
    }

    /// Reads V as the first `value_dim` columns of K, as in MLA and DeepSeek-V4. `value_dim` is then
    /// at most `head_dim`, V has no strides of its own and is not transposed, and runs give no V: see
    /// [`Tensors::without_v`](crate::Tensors::without_v).
    pub fn with_values_in_keys(self) -> Self {
        self.edit(|it| it.kv.values_in_keys = true)
    }

    /// Sets the entries from one row of the page table to the next, if not the table's width.
    pub fn with_page_table_stride(self, stride: usize) -> Self {
        self.edit(|it| it.strides.page_table = Some(stride))
    }

    /// Declares that every run gives each query a list of `count` keys, and that it reads no others.
    ///
    /// The lists are i32 `[batch, q_len, count]` under either layout, or `[tokens, count]` for packed
    /// queries, with no gaps. One serves all of a query's heads. Its entries are positions in the
    /// sequence, before paging, and every other rule still applies to them. A duplicate counts twice,
    /// and -1 or any other entry out of range is no key. Keys that no list of their sequence names may
    /// hold anything. V cannot be transposed.
    pub fn with_indices(self, count: usize) -> Self {
        self.edit(|it| it.kv.indices = Some(count))
    }

    /// Adds a pool of compressed entries, which share one softmax with the visible keys and the sink.
    /// The scale and the softcap apply to them too.
    ///
    /// It needs [`with_values_in_keys`](Self::with_values_in_keys). Entries have no position, so it
    /// excludes a bias, a mask, ALiBi and a prefix.
    pub fn with_compressed(self, compressed: Compressed) -> Self {
        self.edit(|it| it.kv.compressed = Some(compressed))
    }

    /// Sets the factor on `q.k`, any finite number, in place of `1 / sqrt(head_dim)`.
    pub fn with_scale(self, scale: f32) -> Self {
        self.edit(|it| it.scale = Some(scale))
    }

    /// Declares that every run gives the factor on `q.k` in device memory, so that it can change
    /// between replays of a graph. This excludes [`with_scale`](Self::with_scale).
    pub fn with_device_scale(self) -> Self {
        self.edit(|it| it.scores.device_scale = true)
    }

    /// Keeps only keys `j <= p`.
    pub fn with_causal(self, causal: bool) -> Self {
        self.edit(|it| it.rules.causal = causal)
    }

    /// Sets where the queries stand among the keys.
    pub fn with_align(self, align: Align) -> Self {
        self.edit(|it| it.rules.align = align)
    }

    /// Keeps only keys `p - left <= j <= p + right`, where `None` is unbounded. A model's sliding
    /// window of `W` tokens is `left = W - 1`.
    pub fn with_window(self, left: Option<usize>, right: Option<usize>) -> Self {
        self.edit(|it| (it.rules.window_left, it.rules.window_right) = (left, right))
    }

    /// Keeps only keys in the query's own chunk: `floor(j / chunk) == floor(p / chunk)`.
    pub fn with_chunk(self, chunk: usize) -> Self {
        self.edit(|it| it.rules.chunk = Some(chunk))
    }

    /// Exempts keys `j < prefix` from the window's left edge and from chunking.
    pub fn with_prefix(self, prefix: usize) -> Self {
        self.edit(|it| it.rules.prefix = prefix)
    }

    /// Caps scaled scores smoothly: `cap(x) = softcap * tanh(x / softcap)`. It must be positive.
    pub fn with_softcap(self, softcap: f32) -> Self {
        self.edit(|it| it.scores.softcap = Some(softcap))
    }

    /// Declares that every run gives a bias, which is added to the scores after the scale and the
    /// softcap. The strides count its elements.
    ///
    /// A bias of `-inf` hides a key, whatever K holds there. A NaN or an infinity in its value still gives NaN. Where another rule hides the
    /// key, or past a sequence's lengths, the bias may be anything. Prefill reads it fastest when its
    /// address and strides are multiples of 16 bytes.
    pub fn with_bias(self, element: BiasType, strides: ScoreStrides) -> Self {
        self.edit(|it| it.scores.bias = Some((element, strides)))
    }

    /// Declares that every run gives a mask: key `j` is kept if bit `j % 32` of word `j / 32` is set.
    /// A row has `ceil(max_kv_len / 32)` words, and the strides count words.
    ///
    /// K may hold anything at a key that the mask hides. A NaN or an infinity in its value may give NaN.
    pub fn with_mask(self, strides: ScoreStrides) -> Self {
        self.edit(|it| it.scores.mask = Some(strides))
    }

    /// Declares that every run gives attention sinks: unscaled scores that take weight and add no
    /// value. A sink of `-inf` is none; a sink of 0 is a real one.
    pub fn with_sinks(self, shape: HeadValues) -> Self {
        self.edit(|it| it.sinks = Some(shape))
    }

    /// Declares that every run gives ALiBi slopes.
    pub fn with_alibi_slopes(self, shape: HeadValues) -> Self {
        self.edit(|it| it.scores.alibi_slopes = Some(shape))
    }

    /// Sets how keys are shared out among the multiprocessors.
    pub fn with_splits(self, splits: Splits) -> Self {
        self.edit(|it| it.modes.splits = splits)
    }

    /// Sets the type of K, V and the compressed pool: Q's, which is the default, or
    /// [`DType::E4m3`] under bf16 or f16 queries.
    ///
    /// The dims and strides of an 8-bit tensor are multiples of 16, and V cannot be transposed.
    pub fn with_cache_dtype(self, dtype: DType) -> Self {
        self.edit(|it| it.types.cache_dtype = Some(dtype))
    }

    /// Declares that every run gives factors on an e4m3 Q. Without them the factor is 1.
    pub fn with_q_scale(self, shape: Scale) -> Self {
        self.edit(|it| it.types.scales[0] = Some(shape))
    }

    /// Declares that every run gives factors on an e4m3 K. They also serve values that are in the
    /// keys, and the compressed pool.
    pub fn with_k_scale(self, shape: Scale) -> Self {
        self.edit(|it| it.types.scales[1] = Some(shape))
    }

    /// Declares that every run gives factors on an e4m3 V that is not part of K.
    pub fn with_v_scale(self, shape: Scale) -> Self {
        self.edit(|it| it.types.scales[2] = Some(shape))
    }

    /// Computes both products in 8 bits, with a scale for each block of tokens. Hopper only.
    ///
    /// Dims are multiples of 16 up to 256. It excludes lists, a compressed pool, values in keys, a
    /// transposed V, an e4m3 cache, more than one fixed split and Skip-Softmax.
    pub fn with_sage(self, sage: Sage) -> Self {
        self.edit(|it| it.modes.sage = Some(sage))
    }

    /// Skips a tile of keys when, for every row of a group, `exp(tile max - running max)` is below
    /// `min(factor / kv_len, 1)`. Such a tile adds nothing to the output or the LSE.
    ///
    /// The weight left out of a row is below `factor` times its largest weight. `factor` is finite and
    /// at least 0, and 0 gives the kernels and the bits of exact attention. Any other excludes
    /// [`Sage`] and a transposed V. Runs may ask for [`skip_counts`](crate::Tensors::skip_counts).
    pub fn with_skip_softmax(self, factor: f32) -> Self {
        self.edit(|it| it.modes.skip_softmax = Some(factor))
    }

    fn edit(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}
