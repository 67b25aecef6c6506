//! The choices that a [`Problem`](super::Problem) is made of.

use crate::DType;
use crate::element::Kind;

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
    /// The same with a page table in compressed sparse rows. Made by [`Cache::csr`].
    #[non_exhaustive]
    Csr {
        /// Pages in the pool.
        pages: usize,
        /// Slots in a page.
        page_size: usize,
        /// Page-table entries of all sequences together.
        entries: usize,
    },
    /// The keys of all sequences lie end to end. Made by [`Cache::packed`].
    #[non_exhaustive]
    Packed {
        /// Slots in all.
        tokens: usize,
    },
    /// A pool of pages that is read through lists of its slots. Made by [`Cache::slots`].
    #[non_exhaustive]
    Slots {
        /// Pages in the pool.
        pages: usize,
        /// Slots in a page.
        page_size: usize,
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

    /// Such a pool under a CSR page table, as in FlashInfer: the page ids of all sequences lie end to end,
    /// up to `entries` of them. Every run gives those as its `page_table`, their
    /// [`page_offsets`](crate::Tensors::page_offsets), and either `kv_lens` or
    /// [`last_page_lens`](crate::Tensors::last_page_lens).
    pub const fn csr(pages: usize, page_size: usize, entries: usize) -> Self {
        Self::Csr { pages, page_size, entries }
    }

    /// K and V are `[tokens, kv_heads, dim]` under either layout. Every run gives
    /// [`cu_seqlens_k`](crate::Tensors::cu_seqlens_k). With `kv_lens` too, a sequence uses only so many of
    /// its slots.
    pub const fn packed(tokens: usize) -> Self {
        Self::Packed { tokens }
    }

    /// A pool whose [lists](crate::Problem::with_indices) name slots, `page * page_size + offset`, as in
    /// FlashMLA. Runs give no lengths and no page table.
    ///
    /// Its keys have no position, so it excludes the causal rule, a window, chunks, a bias, a mask and ALiBi.
    pub const fn slots(pages: usize, page_size: usize) -> Self {
        Self::Slots { pages, page_size }
    }

    /// The most keys that it can hold for one sequence.
    pub const fn max_len(self) -> usize {
        match self {
            Self::Dense { max_len } => max_len,
            Self::Paged { page_size, table_width, .. } => page_size.saturating_mul(table_width),
            Self::Csr { page_size, entries, .. } => page_size.saturating_mul(entries),
            Self::Packed { tokens } => tokens,
            Self::Slots { pages, page_size } => page_size.saturating_mul(pages),
        }
    }

    /// The slots in a page, if there is a page table.
    pub(crate) const fn page_size(self) -> Option<usize> {
        match self {
            Self::Paged { page_size, .. } | Self::Csr { page_size, .. } => Some(page_size),
            Self::Dense { .. } | Self::Packed { .. } | Self::Slots { .. } => None,
        }
    }

    /// The extents of the batch-or-page axis and the token axis of K.
    pub(crate) const fn extents(self, batch: usize) -> (usize, usize) {
        match self {
            Self::Dense { max_len } => (batch, max_len),
            Self::Paged { pages, page_size, .. }
            | Self::Csr { pages, page_size, .. }
            | Self::Slots { pages, page_size } => (pages, page_size),
            Self::Packed { tokens } => (1, tokens),
        }
    }
}

/// The shape of a contiguous i32 tensor that says how many of each list's first entries count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ListLens {
    /// `[batch]`.
    PerSequence,
    /// `[batch, q_len]`, or `[tokens]` for packed queries.
    PerQuery,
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

/// The type of a bias's elements, or of the sinks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BiasType {
    /// f32.
    F32,
    /// The type of the output, which is Q's unless that has 8 bits.
    Output,
}

impl BiasType {
    pub(crate) const fn kind(self, out_dtype: DType) -> Kind {
        match self {
            Self::F32 => Kind::F32,
            Self::Output => out_dtype.kind(),
        }
    }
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

/// How split-KV cuts each sequence's keys among the GPU's multiprocessors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Splits {
    /// Stream-K: the batch's keys are dealt out evenly, by the lengths found on the device. The last
    /// bits of a sequence's result may depend on the rest of the batch.
    #[default]
    Balanced,
    /// Into this many parts, 1 to 128.
    Fixed(usize),
    /// By the sequence's own length, so that its bits never depend on the rest of the batch. This
    /// may be slower.
    BatchInvariant,
}
