//! The description of rotary position embedding.

use fmha_abi::PIECE_COLUMNS;

use crate::element::Kind;
use crate::problem::{Checked, INDEX_BITS, below, span};
use crate::{Error, Result};

/// Rotary position embedding (RoPE), which an [`Appender`](crate::Appender) applies to Q and K.
///
/// At position `p`, pair `i` of a row goes from `(x, y)` to `(x * c - y * s, x * s + y * c)`, where `c` is
/// `cos[p][i]` and `s` is `sin[p][i]`. That is computed in f32 and rounded once. Each run gives the two tables,
/// `[positions, dim / 2]`, so any scaling of the frequencies is the caller's.
///
/// ```
/// // DeepSeek's MLA turns neighbours, in the last 64 of 576 columns.
/// let rope = fmha::Rope::interleaved(64, 163_840).with_first_column(512).with_f32_tables();
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Rope {
    pub(crate) dim: usize,
    pub(crate) positions: usize,
    pub(crate) first_column: usize,
    pub(crate) table_stride: usize,
    pub(crate) is_interleaved: bool,
    pub(crate) has_f32_tables: bool,
}

impl Rope {
    /// Turns `dim` columns, a multiple of 16, and pairs column `i` with column `i + dim / 2`, as Llama and
    /// GPT-NeoX do. The tables have so many `positions`, and Q's type.
    pub const fn halves(dim: usize, positions: usize) -> Self {
        Self {
            dim,
            positions,
            first_column: 0,
            table_stride: dim / 2,
            is_interleaved: false,
            has_f32_tables: false,
        }
    }

    /// The same with column `2 * i` paired with column `2 * i + 1`, as in GPT-J.
    pub const fn interleaved(dim: usize, positions: usize) -> Self {
        Self { is_interleaved: true, ..Self::halves(dim, positions) }
    }

    /// Starts at this column of a row, a multiple of 16, and not at the first.
    pub const fn with_first_column(self, first_column: usize) -> Self {
        Self { first_column, ..self }
    }

    /// Sets the elements from one position to the next, a multiple of 8. Where one tensor has the cosines and then
    /// the sines in each row, as in vLLM, that is `dim`.
    pub const fn with_table_stride(self, table_stride: usize) -> Self {
        Self { table_stride, ..self }
    }

    /// Takes the tables as f32.
    pub const fn with_f32_tables(self) -> Self {
        Self { has_f32_tables: true, ..self }
    }

    /// The type and the size of a table, if this fits the problem.
    pub(super) fn table(self, problem: &Checked) -> Result<(Kind, usize)> {
        const PIECE: usize = PIECE_COLUMNS as usize;
        let head_dim = problem.shape.head_dim;
        if problem.dtype.is_8_bit() {
            return Err(Error::invalid("dtype", problem.dtype, "bf16 or f16 with RoPE"));
        }
        if !self.first_column.is_multiple_of(PIECE) || self.first_column >= head_dim {
            let allowed = format_args!("a multiple of {PIECE} below head_dim ({head_dim})");
            return Err(Error::invalid("rope_first_column", self.first_column, allowed));
        }
        let room = head_dim - self.first_column;
        if !self.dim.is_multiple_of(PIECE) || !(PIECE..=room).contains(&self.dim) {
            let allowed = format_args!("a multiple of {PIECE}, from {PIECE} to {room}");
            return Err(Error::invalid("rope_dim", self.dim, allowed));
        }
        if !self.table_stride.is_multiple_of(PIECE / 2) {
            return Err(Error::invalid("rope_table_stride", self.table_stride, "a multiple of 8"));
        }
        below("rope_positions", self.positions, INDEX_BITS)?;
        below("rope_table_stride", self.table_stride, INDEX_BITS)?;
        let kind = if self.has_f32_tables { Kind::F32 } else { problem.dtype.kind() };
        Ok((kind, span("cos", kind, &[(self.positions, self.table_stride)], self.dim / 2)?))
    }
}
