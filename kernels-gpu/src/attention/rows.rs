//! The rows of a block: query tokens and heads that share one KV head.

use fmha_abi::{Params, PerHead, Tensor, Tiling};

use super::{fragment, visible};

use crate::ptx::global;
use crate::schedule::Span;

/// The rows of one block. They run through the heads of a group, token by token.
#[derive(Clone, Copy, Default)]
pub struct Rows {
    /// The sequence that they belong to.
    pub sequence: u32,
    /// The KV head that they read.
    pub kv_head: u32,
    /// All the queries of the sequence.
    pub queries: Span,
    first: u32,
    count: u32,
}

/// One query token of one head.
#[derive(Clone, Copy)]
pub struct Row {
    /// The sequence that it belongs to.
    pub sequence: u32,
    /// The token's index among the queries of its sequence.
    pub token: u32,
    /// The first query of the sequence, in a packed tensor.
    start: u32,
    /// Its query head.
    pub head: u32,
}

impl Rows {
    /// One of the blocks of rows that a sequence has for a KV head. Where `by_token`, none holds two
    /// tokens, since each has keys of its own.
    #[inline(always)]
    pub fn new(
        p: &Params,
        by_token: bool,
        sequence: u32,
        queries: Span,
        [kv_head, row_block]: [u32; 2],
    ) -> Self {
        let (group, block_rows) = (p.group.get(), p.block_rows.get());
        let (first, end) = if by_token {
            let (token, nth) = p.token_blocks.div_rem(row_block);
            (token * group + nth * block_rows, (token + 1) * group)
        } else {
            (row_block * block_rows, queries.count * group)
        };
        Self { sequence, kv_head, queries, first, count: (end - first).min(block_rows) }
    }

    /// The block of rows with this [`Self::number`], in a batch that is not packed.
    #[inline(always)]
    pub fn from_number(p: &Params, number: u32) -> Self {
        let (units, row_blocks) = (p.units().max(1), p.row_blocks.max(1));
        let (queries, unit) = (Span { start: 0, count: p.queries.max }, number % units);
        let by_token = p.token_blocks.get() != 0;
        Self::new(p, by_token, number / units, queries, [unit / row_blocks, unit % row_blocks])
    }

    /// Counts blocks of rows through the whole batch.
    #[inline(always)]
    pub fn number(self, p: &Params, by_token: bool) -> u32 {
        let (token, row) = if by_token { p.group.div_rem(self.first) } else { (0, self.first) };
        let row_block = token * p.token_blocks.get() + p.block_rows.div_rem(row).0;
        self.sequence * p.units() + self.kv_head * p.row_blocks + row_block
    }

    /// Whether they are the first of their sequence.
    #[inline(always)]
    pub fn are_first(self) -> bool {
        self.kv_head | self.first == 0
    }

    /// How many rows exist. The tensor cores compute the rest too, and they are dropped.
    #[inline(always)]
    pub fn count(self) -> u32 {
        self.count
    }

    /// Row `index`, or the last one that exists.
    #[inline(always)]
    pub fn get(self, p: &Params, index: u32) -> Row {
        let (token, member) = p.group.div_rem(self.first + index.min(self.count - 1));
        Row {
            sequence: self.sequence,
            token,
            start: self.queries.start,
            head: self.kv_head * p.group.get() + member,
        }
    }
}

impl Row {
    /// A row of packed queries, by its token among those of all sequences.
    #[inline(always)]
    pub fn packed(token: u32, head: u32) -> Self {
        Self { sequence: 0, token, start: 0, head }
    }

    /// This row's address in Q, the output or the LSE.
    #[inline(always)]
    pub fn address(self, tensor: &Tensor) -> u64 {
        tensor.at(self.sequence, self.start + self.token, self.head)
    }

    /// Its head, token and sequence in Q's tensor map, where a packed tensor is one sequence.
    #[inline(always)]
    pub fn coordinates(self, p: &Params) -> [u32; 3] {
        [self.head, self.start + self.token, if p.queries.offsets == 0 { self.sequence } else { 0 }]
    }

    /// Its address in the bias or the mask, which are never packed.
    #[inline(always)]
    pub fn table_address(self, table: &Tensor) -> u64 {
        table.at(self.sequence, self.token, self.head)
    }

    /// This row's sink or slope, or `default` if there are none.
    #[inline(always)]
    pub fn lookup(self, values: &PerHead, default: f32) -> f32 {
        if values.address == 0 {
            return default;
        }
        let offset = u64::from(self.sequence) * values.stride + u64::from(self.head) * 4;
        // SAFETY: a `Row` exists, and the host checked that every head has a value.
        f32::from_bits(unsafe { global::load_u32_cached(values.address + offset) })
    }
}

/// The rows of a block as one thread sees them: it has two.
#[derive(Clone, Copy)]
pub struct OwnRows<'a> {
    /// The kernel's parameters.
    pub p: &'a Params,
    /// The kernel's tiling.
    pub tiling: Tiling,
    /// The rows of the block.
    pub rows: Rows,
    /// Keys in their sequence.
    pub keys: u32,
}

impl OwnRows<'_> {
    /// This thread's row `half`, 0 or 1.
    #[inline(always)]
    pub fn get(self, half: usize) -> Row {
        self.rows.get(self.p, fragment::row(self.tiling, half))
    }

    /// Where a row stands among the keys.
    #[inline(always)]
    pub fn position(self, row: Row) -> i32 {
        visible::position(&self.p.rules, row.token, self.rows.queries.count, self.keys)
    }
}
