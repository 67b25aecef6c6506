//! The choices that a [`Problem`](super::Problem) is made of.

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cache {
    /// Each sequence has its own run of slots. Made by [`Cache::dense`].
    #[non_exhaustive]
    Dense {
        /// Slots for each sequence.
        max_len: usize,
    },
    /// Sequences draw pages from one pool. Made by [`Cache::paged`].
    #[non_exhaustive]
    Paged {
        /// Pages in the pool.
        pages: usize,
        /// Slots in a page.
        page_size: usize,
        /// Page-table entries for each sequence.
        table_width: usize,
    },
}

impl Cache {
    /// `max_len` slots for each sequence. All of them are keys unless a run gives `kv_lens`.
    pub const fn dense(max_len: usize) -> Self {
        Self::Dense { max_len }
    }

    /// A pool of `pages` pages with `page_size` slots each. Key `j` of sequence `b` is in slot
    /// `j % page_size` of page `page_table[b][j / page_size]`. Every run gives `kv_lens` and a
    /// `page_table` with `table_width` entries in a row.
    pub const fn paged(pages: usize, page_size: usize, table_width: usize) -> Self {
        Self::Paged { pages, page_size, table_width }
    }

    /// The most keys that one sequence can have.
    pub const fn max_len(self) -> usize {
        match self {
            Self::Dense { max_len } => max_len,
            Self::Paged { page_size, table_width, .. } => page_size.saturating_mul(table_width),
        }
    }

    /// The extents of the batch-or-page axis and the token axis of K.
    pub(crate) const fn extents(self, batch: usize) -> (usize, usize) {
        match self {
            Self::Dense { max_len } => (batch, max_len),
            Self::Paged { pages, page_size, .. } => (pages, page_size),
        }
    }
}

/// The order of axes in tensors that have no explicit [`Strides`], and in the LSE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Layout {
    /// `[batch, token, head, dim]`. Pages are NHD, and the LSE is `[batch, token, head]`.
    #[default]
    Bshd,
    /// `[batch, head, token, dim]`. Pages are HND, and the LSE is `[batch, head, token]`.
    Bhsd,
}

impl Layout {
    /// The strides of a tensor with no gaps. They saturate, and the size limits then refuse them.
    pub(crate) const fn packed(self, tokens: usize, heads: usize, dim: usize) -> Strides {
        let outer = tokens.saturating_mul(heads).saturating_mul(dim);
        match self {
            Self::Bshd => Strides::new(outer, heads.saturating_mul(dim), dim),
            Self::Bhsd => Strides::new(outer, dim, tokens.saturating_mul(dim)),
        }
    }
}

/// The strides of Q, K, V or the output, in elements. The last axis is always contiguous.
///
/// Each is a multiple of 16 bytes. An input may have a stride of zero, to broadcast.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Strides {
    /// From one sequence to the next or, in a paged cache, from one page to the next.
    pub outer: usize,
    /// From one token to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
}

impl Strides {
    /// The arguments come in this order under either [`Layout`].
    pub const fn new(outer: usize, token: usize, head: usize) -> Self {
        Self { outer, token, head }
    }

    /// Where a row begins.
    pub const fn offset(self, outer: usize, token: usize, head: usize) -> usize {
        outer * self.outer + token * self.token + head * self.head
    }
}

/// The strides of a transposed V, `[batch, kv_heads, value_dim, max_len]`, in elements. Tokens are
/// contiguous, and the strides need no alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct TransposedStrides {
    /// From one sequence to the next.
    pub batch: usize,
    /// From one head to the next.
    pub head: usize,
    /// From one row of tokens to the next.
    pub dim: usize,
}

impl TransposedStrides {
    /// The strides of the first three axes.
    pub const fn new(batch: usize, head: usize, dim: usize) -> Self {
        Self { batch, head, dim }
    }
}

/// Where the queries stand among the keys, for the causal, window, chunk and ALiBi rules.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Align {
    /// The last query stands at the last key: query `i` is at `i + kv_len - q_len`.
    #[default]
    BottomRight,
    /// Query `i` stands at key `i`.
    TopLeft,
}

/// The shape of a contiguous f32 tensor with a value for each query head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum HeadValues {
    /// `[heads]`.
    PerHead,
    /// `[batch, heads]`.
    PerSequenceAndHead,
}

/// How each sequence's keys are shared out among the GPU's multiprocessors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Splits {
    /// Evenly, by the lengths found on the device. The last bits of a sequence's result may depend
    /// on the rest of the batch.
    #[default]
    Balanced,
    /// Into this many parts, 1 to 128.
    Fixed(usize),
    /// By the sequence's own length, so that its bits never depend on the rest of the batch. This
    /// may be slower.
    BatchInvariant,
}
