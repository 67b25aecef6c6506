//! A second pool of keys, each of which stands for several tokens.

use super::{Cache, ListLens, Strides};

/// A pool of compressed entries that queries read beside the main cache, as in DeepSeek-V4. Given to
/// [`Problem::with_compressed`](crate::Problem::with_compressed).
///
/// Entry `c` stands for tokens `c * ratio .. (c + 1) * ratio`, and a query sees it once it is
/// complete: at position `p` of a sequence with `kv_len` keys, when `c < min(p + 1, kv_len) / ratio`.
/// That holds whether or not the problem is causal, and no window or chunk applies. Entries that no
/// query of the sequence sees may hold anything.
///
/// ```
/// use fmha::{Cache, Compressed, DType, Problem};
///
/// // The last 128 tokens, and a chosen 512 of the entries that each stand for four.
/// let pool = Compressed::new(Cache::paged(100, 64, 32), 4).with_indices(512);
/// let problem = Problem::new(DType::Bf16, 64, 512, Cache::paged(3, 64, 128))
///     .with_kv_heads(1)
///     .with_values_in_keys()
///     .with_window(Some(127), Some(0))
///     .with_compressed(pool);
/// assert_eq!(problem.sizes()?.compressed_k, 100 * 64 * 512);
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Compressed {
    cache: Cache,
    ratio: usize,
    indices: Option<usize>,
    index_lens: Option<ListLens>,
    strides: Option<Strides>,
}

impl Compressed {
    /// Entries in a dense or paged `cache`, one for every `ratio` tokens, from 1 to 2^30.
    ///
    /// They have K's type, KV heads, head dim and layout. A page table has no gaps between its rows.
    /// A sequence has at most [`Cache::max_len`] entries, however long it is.
    ///
    /// The cache may also be one of [slots](Cache::slots). A query then sees all that its list names, and the ratio
    /// is not used.
    pub const fn new(cache: Cache, ratio: usize) -> Self {
        Self { cache, ratio, indices: None, index_lens: None, strides: None }
    }

    /// Declares that every run gives each query a list of `count` entries, of which it reads those
    /// that are complete. Lists are as in [`Problem::with_indices`](crate::Problem::with_indices).
    pub const fn with_indices(self, count: usize) -> Self {
        Self { indices: Some(count), ..self }
    }

    /// Declares that every run gives `compressed_index_lens`, as in
    /// [`Problem::with_index_lens`](crate::Problem::with_index_lens).
    pub const fn with_index_lens(self, shape: ListLens) -> Self {
        Self { index_lens: Some(shape), ..self }
    }

    /// Sets the strides of the entries.
    pub const fn with_strides(self, strides: Strides) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// How the entries are stored.
    pub const fn cache(self) -> Cache {
        self.cache
    }

    /// The number of tokens that one entry stands for.
    pub const fn ratio(self) -> usize {
        self.ratio
    }

    /// The length of each query's list, if there are lists.
    pub const fn indices(self) -> Option<usize> {
        self.indices
    }

    /// With the strides that `in_effect` makes of those that were given. Nothing is checked here.
    pub(super) fn resolve(
        self,
        in_effect: impl Fn(Option<Strides>) -> Strides,
    ) -> CheckedCompressed {
        let Self { cache, ratio, indices, index_lens, strides } = self;
        CheckedCompressed { cache, ratio, strides: in_effect(strides), indices, index_lens }
    }
}

/// The pool of a [`Checked`](super::Checked) problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CheckedCompressed {
    /// Dense, paged or of slots, with fewer than 2^30 entries for a sequence.
    pub(crate) cache: Cache,
    /// From 1 to 2^30.
    pub(crate) ratio: usize,
    pub(crate) strides: Strides,
    /// The length of a list, below 2^30.
    pub(crate) indices: Option<usize>,
    pub(crate) index_lens: Option<ListLens>,
}

impl CheckedCompressed {
    /// How many entries are complete for the query at `position` of a sequence with `kv_len` keys.
    pub(crate) fn complete(&self, position: i64, kv_len: usize) -> usize {
        let tokens = (position + 1).clamp(0, kv_len as i64) as usize;
        match self.cache {
            Cache::Slots { .. } => self.cache.max_len(),
            _ => (tokens / self.ratio).min(self.cache.max_len()),
        }
    }

    /// The entries from one row of the page table to the next. Zero unless the cache is paged.
    pub(crate) fn page_table_stride(&self) -> usize {
        match self.cache {
            Cache::Paged { table_width, .. } => table_width,
            _ => 0,
        }
    }
}
