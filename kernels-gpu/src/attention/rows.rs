//! The rows of a block: query tokens and heads that share one KV head.

use fmha_abi::{DecodeParams, PerHead, Tensor};

use crate::ptx::global;

/// The rows of one block. They run through the heads of a group, token by token.
#[derive(Clone, Copy, Default)]
pub struct Rows {
    /// The sequence that they belong to.
    pub sequence: u32,
    /// The KV head that they read.
    pub kv_head: u32,
    first: u32,
}

/// One query token of one head.
#[derive(Clone, Copy)]
pub struct Row {
    sequence: u32,
    /// The token's index among the queries of its sequence.
    pub token: u32,
    head: u32,
}

impl Rows {
    /// A sequence's block of rows number `unit`, counted through all KV heads.
    #[inline(always)]
    pub fn new(p: &DecodeParams, sequence: u32, unit: u32) -> Self {
        let (kv_head, row_block) = p.row_blocks.div_rem(unit);
        Self { sequence, kv_head, first: row_block * p.block_rows }
    }

    /// The block of rows with this [`Self::number`].
    #[inline(always)]
    pub fn from_number(p: &DecodeParams, number: u32) -> Self {
        let units = p.sharing.units().max(1);
        Self::new(p, number / units, number % units)
    }

    /// Counts blocks of rows through the whole batch.
    #[inline(always)]
    pub fn number(self, p: &DecodeParams) -> u32 {
        self.sequence * p.sharing.units()
            + self.kv_head * p.row_blocks.get()
            + self.first / p.block_rows.max(1)
    }

    /// How many rows exist. The tensor cores compute the rest too, and they are dropped.
    #[inline(always)]
    pub fn count(self, p: &DecodeParams) -> u32 {
        (p.q_len * p.group.get() - self.first).min(p.block_rows)
    }

    /// Row `index`, or the last one that exists.
    #[inline(always)]
    pub fn get(self, p: &DecodeParams, index: u32) -> Row {
        let (token, member) = p.group.div_rem(self.first + index.min(self.count(p) - 1));
        Row { sequence: self.sequence, token, head: self.kv_head * p.group.get() + member }
    }
}

impl Row {
    /// This row's address in Q, the output or the LSE.
    #[inline(always)]
    pub fn address(self, tensor: &Tensor) -> u64 {
        tensor.at(self.sequence, self.token, self.head)
    }

    /// This row's sink or slope, or `default` if there are none.
    #[inline(always)]
    pub fn lookup(self, values: &PerHead, default: f32) -> f32 {
        if values.address == 0 {
            return default;
        }
        let offset = u64::from(self.sequence) * values.stride + u64::from(self.head) * 4;
        // SAFETY: a `Row` exists, and the host checked that every head has a value.
        f32::from_bits(unsafe { global::load_u32(values.address + offset) })
    }
}
