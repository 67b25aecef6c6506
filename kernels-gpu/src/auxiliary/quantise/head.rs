//! Which tokens a CTA works on, and where they lie. Lengths and page ids are not trusted.

use core::hint::select_unpredictable as select;

use fmha_abi::{CtaRange, QuantiseParams, Quantised, Tensor};

use crate::arch::{global, math};
use crate::attention::mask::KeySet;
use crate::attention::pack_gqa::Span;
use crate::scheduler::SpanReader;

/// Which tensor it is. Known at compile time.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Queries,
    Keys,
    Values,
}

/// One head of one sequence of a tensor.
#[derive(Clone, Copy)]
pub struct Head<'a> {
    pub params: &'a QuantiseParams,
    pub role: Role,
    pub tensor: &'a Quantised,
    pub sequence: u32,
    pub index: u32,
    /// This CTA's place among those that share the head.
    pub part: u32,
    /// The sequence's tokens in this tensor.
    pub span: Span,
    /// Those that attention will read.
    pub wanted: KeySet,
    /// The keys that the mean is over.
    pub keys: KeySet,
}

impl<'a> Head<'a> {
    /// That of number `cta` of `ctas`.
    pub fn new(
        params: &'a QuantiseParams,
        role: Role,
        tensor: &'a Quantised,
        ctas: &CtaRange,
        cta: u32,
    ) -> Self {
        let (outer, index) = ctas.heads.div_rem(cta);
        let (sequence, part) = ctas.parts.div_rem(outer);
        // SAFETY: both are among the parameters.
        let readers = unsafe {
            [
                SpanReader::of_queries(&params.queries, params.batch),
                SpanReader::of_keys(&params.keys, params.batch),
            ]
        };
        let [[queries], [all_keys]] = readers.map(|it| it.load(sequence, 1, false));
        let keys = KeySet::of_sequence(&params.rules, queries.count, all_keys.count);
        let (span, wanted) = match role {
            Role::Queries => (queries, KeySet::first(queries.count)),
            Role::Keys | Role::Values => (all_keys, keys),
        };
        Self { params, role, tensor, sequence, index, part, span, wanted, keys }
    }

    /// The same head, made to depend on `word` by its top bit, which is clear. Addresses are then worked
    /// out after `word` is known, and do not wait in registers through a whole loop.
    pub fn after(&self, word: u32) -> Self {
        let zero = math::opaque(word) >> 31;
        Self { sequence: self.sequence | zero, index: self.index | zero, ..*self }
    }

    /// The head of K that goes with this one.
    pub fn kv_head(&self) -> u32 {
        if self.role == Role::Queries {
            self.params.group.div_rem(self.index).0
        } else {
            self.index
        }
    }

    /// The row of `token` in a tensor that is not paged. A packed one has an outer stride of zero.
    pub fn row_in(&self, tensor: &Tensor, token: u32) -> u64 {
        tensor.at(self.sequence, self.span.start + token, self.index)
    }

    /// The 16-bit rows of `N` tokens from `first` on. One whose bit in `wanted` is clear, or whose page is
    /// outside the pool, has the address zero.
    pub fn sources<const N: usize>(&self, first: u32, wanted: u32) -> [u64; N] {
        let (paging, from) = (&self.params.paging, &self.tensor.from);
        let is_wanted = |index: usize| wanted & (1 << index) != 0;
        let mut sources = [0; N];
        if self.role == Role::Queries || paging.table == 0 {
            let start = self.row_in(from, first);
            for index in 0..N {
                sources[index] = select(is_wanted(index), start + index as u64 * from.row, 0);
            }
            return sources;
        }
        let table = paging.table + u64::from(self.sequence) * paging.table_stride;
        for index in 0..N {
            let (entry, row) = paging.page_size.div_rem(first + index as u32);
            // SAFETY: lengths are clamped to what a row of the table can hold.
            let page =
                unsafe { global::load_if::<32>(is_wanted(index), table + u64::from(entry) * 4) };
            let exists = is_wanted(index) & (page < paging.pages);
            sources[index] = select(exists, from.at(page, row, self.index), 0);
        }
        sources
    }
}
