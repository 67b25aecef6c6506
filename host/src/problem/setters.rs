//! How a [`Problem`] is built up. Nothing is checked here.

use super::{
    Align, BiasType, Compressed, HeadValues, Layout, ListLens, Problem, RowFormat, Sage, Scale,
    ScoreStrides, Splits, Strides, TransposedStrides,
};
use crate::DType;

/// Each line is a setter, the field that holds its value, and the getter if that gives the value back as
/// it is. Getters that fill in a default are in a file of their own.
macro_rules! options {
    ($($(#[$doc:meta])* $set:ident($value:ident: $type:ty) => $group:ident.$field:ident
        $(, $get:ident() -> $held:ty)?;)*) => {
        /// # Options
        impl Problem {$(
            $(#[$doc])*
            pub fn $set(self, $value: $type) -> Self {
                self.edit(|it| it.$group.$field = $value.into())
            }
            $(
                #[doc = concat!("What [`", stringify!($set), "`](Self::", stringify!($set), ") set.")]
                pub fn $get(&self) -> $held {
                    self.$group.$field
                }
            )?
        )*}
    };
}

options! {
    /// Sets the number of sequences.
    with_batch(batch: usize) => shape.batch, batch() -> usize;

    /// Sets the number of query tokens in each sequence or, if they are packed, a bound on those of
    /// one sequence. That bound is a [hint](Self::with_max_kv_len).
    with_q_len(q_len: usize) => bounds.q_len;

    /// Lays the queries of all sequences end to end, so that each may have its own number.
    ///
    /// Under either layout Q is `[tokens, heads, head_dim]`, the output `[tokens, heads, value_dim]`
    /// and the LSE `[tokens, heads]`. Every run gives
    /// [`cu_seqlens_q`](crate::Tensors::cu_seqlens_q). One sequence may have all the tokens, unless
    /// [`with_q_len`](Self::with_q_len) sets a tighter bound, which helps the choice of kernels.
    with_packed_queries(tokens: usize) => shape.packed_queries, packed_queries() -> Option<usize>;

    /// Has runs write the packed rows that belong to no sequence, as rows that see no key: an output of
    /// zero and an LSE of `-inf`. That spares clearing an output whose buffer is longer than the batch.
    with_zeroed_padding(zeroed_padding: bool) => shape.zeroed_padding, zeroed_padding() -> bool;

    /// Sets a bound on the keys of one sequence, no more than [`Cache::max_len`], which is the
    /// default. A dense cache with no `kv_lens` has this many. The cache's strides do not change.
    ///
    /// The bound is a hint for choosing kernels, and a longer sequence is still right. With a bias, a mask
    /// or [`Sage`] it is also the size of a tensor, and a longer sequence gets NaN.
    ///
    /// [`Cache::max_len`]: crate::Cache::max_len
    with_max_kv_len(max_kv_len: usize) => bounds.max_kv_len;

    /// Sets the number of KV heads, a divisor of `heads`. Query head `h` reads KV head
    /// `h / (heads / kv_heads)`.
    with_kv_heads(kv_heads: usize) => shape.kv_heads, kv_heads() -> usize;

    /// Sets the length of a row of V and of the output, if it is not `head_dim`.
    with_value_dim(value_dim: usize) => shape.value_dim, value_dim() -> usize;

    /// Sets the order of axes in the LSE, and in tensors with no explicit strides.
    with_layout(layout: Layout) => strides.layout, layout() -> Layout;

    /// Sets the order of axes in the LSE alone. With [`Layout::Bhsd`], that of packed queries is
    /// `[heads, tokens]`, as in FlashAttention.
    with_lse_layout(layout: Layout) => strides.lse_layout;

    /// Sets the strides of Q.
    with_q_strides(strides: Strides) => strides.q;

    /// Sets the strides of K.
    with_k_strides(strides: Strides) => strides.k;

    /// Sets the strides of a V that is not transposed.
    with_v_strides(strides: Strides) => strides.v;

    /// Sets the strides of the output. Taken from smallest to largest, each must step past all that
    /// the smaller ones reach, so that no two rows overlap.
    with_out_strides(strides: Strides) => strides.out;

    /// Reads V as `[batch, kv_heads, value_dim, max_len]` under either layout. Dense caches only.
    with_v_transposed(v_transposed: bool) => kv.v_transposed;

    /// Sets the entries from one row of the page table to the next, if not the table's width.
    with_page_table_stride(stride: usize) => strides.page_table;

    /// Says that each sequence has so many keys more than its `kv_lens`, which were counted before the step's
    /// tokens were appended. That is FlashAttention's `cache_seqlens`.
    with_appended_keys(keys: usize) => counting.appended_keys, appended_keys() -> usize;

    /// Declares that every run gives `left_padding`: each sequence's keys start so many slots into its part of
    /// a dense or paged cache. Its `kv_lens` count the padding, and positions start at the first real key.
    ///
    /// The padding may hold anything. It is slow to read with more than one page for each sequence.
    with_left_padding(left_padding: bool) => counting.left_padding, left_padding() -> bool;

    /// Declares that every run gives each query a list of `count` keys, and that it reads no others.
    ///
    /// The lists are i32 `[batch, q_len, count]` under either layout, or `[tokens, count]` for packed
    /// queries, with no gaps. One serves all of a query's heads. Its entries are positions in the
    /// sequence, before paging, and every other rule still applies to them; or else they name
    /// [slots](crate::Cache::slots). A duplicate counts twice, and -1 or any other entry out of range is no key. Keys
    /// that no list of their sequence names may hold anything. V cannot be transposed.
    with_indices(count: usize) => kv.indices, indices() -> Option<usize>;

    /// Declares that every run gives `index_lens`, and that only so many of a list's first entries count. A length
    /// below zero or past the list makes its queries NaN.
    with_index_lens(shape: ListLens) => kv.index_lens, index_lens() -> Option<ListLens>;

    /// Takes MLA's queries in two parts, with no copy: `q` has the first 512 columns, and `q_pe` the last 64. The head
    /// dim is 576, and the queries have 16 bits.
    with_q_pe_apart(q_pe_apart: bool) => kv.q_pe_apart;

    /// Likewise for a cache of 16 bits: `k` has the 512 columns that are also the values, and `k_pe` the last 64. Both
    /// have the same pages. It needs [values in the keys](Self::with_values_in_keys), and excludes a compressed pool.
    with_k_pe_apart(k_pe_apart: bool) => kv.k_pe_apart;

    /// Adds a pool of compressed entries, which share one softmax with the visible keys and the sink.
    /// The scale and the softcap apply to them too.
    ///
    /// It needs [`with_values_in_keys`](Self::with_values_in_keys). Entries have no position, so it
    /// excludes a bias, a mask, ALiBi and a prefix.
    with_compressed(compressed: Compressed) => kv.compressed, compressed() -> Option<Compressed>;

    /// Keeps only keys `j <= p`.
    with_causal(causal: bool) => rules.causal, causal() -> bool;

    /// Sets where the queries stand among the keys.
    with_align(align: Align) => rules.align, align() -> Align;

    /// Keeps only keys in the query's own chunk: `floor(j / chunk) == floor(p / chunk)`.
    with_chunk(chunk: usize) => rules.chunk, chunk() -> Option<usize>;

    /// Exempts keys `j < prefix` from the window's left edge and from chunking.
    with_prefix(prefix: usize) => rules.prefix, prefix() -> usize;

    /// Declares that every run gives each sequence `count` ranges of positions, such as its images. A query
    /// in a range also sees the rest of it, whatever the causal rule and the window's right edge say. The
    /// left edge and chunks still apply.
    ///
    /// They are i32 `[batch, count, 2]`, each a start and an end that is not included. An empty one, such as
    /// `[0, 0]`, is padding. They exclude lists, a compressed pool, [`Align::TopLeft`] and [`Sage`].
    with_ranges(count: usize) => rules.ranges, ranges() -> usize;

    /// Caps scaled scores smoothly: `cap(x) = softcap * tanh(x / softcap)`. It must be positive.
    with_softcap(softcap: f32) => scores.softcap, softcap() -> Option<f32>;

    /// Declares that every run gives a mask: key `j` is kept if bit `j % 32` of word `j / 32` is set.
    /// A row has `ceil(max_kv_len / 32)` words, and the strides count words.
    ///
    /// K may hold anything at a key that the mask hides. A NaN or an infinity in its value may give NaN.
    with_mask(strides: ScoreStrides) => scores.mask, mask() -> Option<ScoreStrides>;

    /// Declares that every run gives a mask over only the last `keys` keys of each sequence, such as a tree of
    /// drafts. Key `kv_len - keys + j` is kept if bit `j % 32` of word `j / 32` is set, and so is any earlier key.
    ///
    /// It is `[batch, q_len, ceil(keys / 32)]` under either layout, or `[tokens, ceil(keys / 32)]` for packed
    /// queries, with no gaps. One row serves all of a query's heads, and every other rule still applies. It
    /// excludes lists, a compressed pool and [`Sage`].
    with_tail_mask(keys: usize) => scores.tail_mask, tail_mask() -> usize;

    /// Declares that every run gives ALiBi slopes.
    with_alibi_slopes(shape: HeadValues) => scores.alibi_slopes, alibi_slopes() -> Option<HeadValues>;

    /// Sets how split-KV cuts the keys among the multiprocessors.
    with_splits(splits: Splits) => modes.splits, splits() -> Splits;

    /// Sets the type of K, V and the compressed pool: Q's, which is the default, or
    /// [`DType::E4m3`] under bf16 or f16 queries.
    ///
    /// The dims and strides of an 8-bit tensor are multiples of 16, and V cannot be transposed.
    with_cache_dtype(dtype: DType) => types.cache_dtype;

    /// Sets how the rows of K and of the compressed pool are stored.
    with_row_format(format: RowFormat) => types.row_format, row_format() -> RowFormat;

    /// Sets the type of the sinks, if it is not f32.
    with_sink_type(sink_type: BiasType) => types.sink_type, sink_type() -> BiasType;

    /// Declares that every run gives factors on an e4m3 Q. Without them the factor is 1.
    with_q_scale(shape: Scale) => types.q_scale, q_scale() -> Option<Scale>;

    /// Declares that every run gives factors on an e4m3 K. They also serve values that are in the
    /// keys, and the compressed pool.
    with_k_scale(shape: Scale) => types.k_scale, k_scale() -> Option<Scale>;

    /// Declares that every run gives factors on an e4m3 V that is not part of K.
    with_v_scale(shape: Scale) => types.v_scale, v_scale() -> Option<Scale>;

    /// Computes both MMAs in 8 bits, with a scale for each block of tokens. Hopper only.
    ///
    /// Dims are multiples of 16 up to 256. It excludes lists, a compressed pool, values in keys, a
    /// transposed V, an e4m3 cache, a CSR table, left padding, a tail mask, ranges, more than one fixed split
    /// and Skip-Softmax.
    with_sage(sage: Sage) => modes.sage, sage() -> Option<Sage>;

    /// Skips a tile of keys when, for every row of a group, `exp(tile max - row max)` is below
    /// `min(factor / kv_len, 1)`. Such a tile adds nothing to the output or the LSE.
    ///
    /// The weight left out of a row is below `factor` times its largest weight. `factor` is finite and
    /// at least 0, and 0 gives the kernels and the bits of exact attention. Any other excludes
    /// [`Sage`] and a transposed V. Runs may ask for [`skip_counts`](crate::Tensors::skip_counts).
    with_skip_softmax(factor: f32) => modes.skip_softmax, skip_softmax() -> Option<f32>;
}

impl Problem {
    /// Reads V as transposed, with these strides.
    pub fn with_v_transposed_strides(self, strides: TransposedStrides) -> Self {
        self.with_v_transposed(true).edit(|it| it.strides.transposed_v = Some(strides))
    }

    /// Takes `q_pe` [apart](Self::with_q_pe_apart), with these strides.
    pub fn with_q_pe_strides(self, strides: Strides) -> Self {
        self.with_q_pe_apart(true).edit(|it| it.strides.q_pe = Some(strides))
    }

    /// Takes `k_pe` [apart](Self::with_k_pe_apart), with these strides.
    pub fn with_k_pe_strides(self, strides: Strides) -> Self {
        self.with_k_pe_apart(true).edit(|it| it.strides.k_pe = Some(strides))
    }

    /// Reads V as the first `value_dim` columns of K, as in MLA and DeepSeek-V4. `value_dim` is then
    /// at most `head_dim`, V has no strides of its own and is not transposed, and runs give no V: see
    /// [`Tensors::without_v`](crate::Tensors::without_v).
    pub fn with_values_in_keys(self) -> Self {
        self.edit(|it| it.kv.values_in_keys = true)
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

    /// Keeps only keys `p - left <= j <= p + right`, where `None` is unbounded. A model's sliding
    /// window of `W` tokens is `left = W - 1`.
    pub fn with_window(self, left: Option<usize>, right: Option<usize>) -> Self {
        self.edit(|it| (it.rules.window_left, it.rules.window_right) = (left, right))
    }

    /// Declares that every run gives a bias, which is added to the scores after the scale and the
    /// softcap. The strides count its elements.
    ///
    /// A bias of `-inf` hides a key, whatever K holds there. A NaN or an infinity in its value still
    /// gives NaN. Where another rule hides the key, or past a sequence's lengths, the bias may be
    /// anything. Prefill reads it fastest when its address and strides are multiples of 16 bytes.
    pub fn with_bias(self, element: BiasType, strides: ScoreStrides) -> Self {
        self.edit(|it| it.scores.bias = Some((element, strides)))
    }

    /// Declares that every run gives attention sinks: unscaled scores that take weight and add no
    /// value. A sink of `-inf` is none; a sink of 0 is a real one.
    pub fn with_sinks(self, shape: HeadValues) -> Self {
        self.edit(|it| it.sinks = Some(shape))
    }

    fn edit(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }
}
