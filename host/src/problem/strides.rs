//! Where the elements of a tensor are.

/// The order of axes in tensors that have no explicit [`Strides`], and in the LSE.
///
/// Packed tensors have no batch axis, and are `[token, head, dim]` under either.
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
    pub(crate) const fn gapless(self, tokens: usize, heads: usize, dim: usize) -> Strides {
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
    /// From one sequence to the next or, in a paged cache, from one page to the next. A packed
    /// tensor has no such axis, and its stride reads as zero.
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

    /// The strides of a `[tokens, heads, dim]` tensor, which has no gaps unless they are `given`.
    pub(crate) fn of_packed(given: Option<Self>, heads: usize, dim: usize) -> Self {
        Self { outer: 0, ..given.unwrap_or(Self::new(0, heads.saturating_mul(dim), dim)) }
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

/// The strides of a bias or a mask, `[batch, heads, q_len, max_kv_len]`. Keys are contiguous. The
/// strides need no alignment, and one of zero broadcasts.
///
/// Queries and keys count from the start of their own sequence, however they are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ScoreStrides {
    /// From one sequence to the next.
    pub batch: usize,
    /// From one query head to the next.
    pub head: usize,
    /// From one query to the next.
    pub query: usize,
}

impl ScoreStrides {
    /// The strides of the first three axes.
    pub const fn new(batch: usize, head: usize, query: usize) -> Self {
        Self { batch, head, query }
    }

    /// Where a row begins.
    pub const fn offset(self, sequence: usize, head: usize, query: usize) -> usize {
        sequence * self.batch + head * self.head + query * self.query
    }
}
