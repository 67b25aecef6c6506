//! Where a sequence's keys are, and the page that each lies in.

use fmha_abi::Paging;

use crate::attention::mask::{KeySet, KvTiles};
use crate::attention::pack_gqa::{RowBlock, Span, ThreadRows};
use crate::kernel::{Kernel, Params};

/// One sequence's keys.
#[derive(Clone, Copy)]
pub struct SequenceKeys {
    span: Span,
    visible: KeySet,
    /// The columns that all of its queries see; once it is narrowed, all of a row block's.
    pub unmasked: KeySet,
    /// The KV tiles that hold visible columns; once it is narrowed, those that a row block sees.
    pub tiles: KvTiles,
}

impl SequenceKeys {
    /// For a sequence with `q_len` queries.
    ///
    /// # Safety
    /// `span` lies within the cache, and within the launch's limit.
    pub unsafe fn new<K: Kernel>(params: &Params, q_len: u32, span: Span) -> Self {
        let tokens = [0, q_len.saturating_sub(1)];
        let [visible, unmasked] =
            KeySet::union_and_intersection::<K>(params, None, tokens, q_len, span.count);
        Self { span, visible, unmasked, tiles: visible.tiles(K::CONFIG.keys) }
    }

    /// Narrowed to what a block of `rows` sees.
    pub fn narrowed<K: Kernel>(self, params: &Params, rows: RowBlock) -> Self {
        let tokens = [rows.get(params, 0).token(), rows.get(params, K::CONFIG.rows).token()];
        let [seen, unmasked] = KeySet::union_and_intersection::<K>(
            params,
            Some(rows.sequence()),
            tokens,
            rows.queries().count,
            self.span.count,
        );
        Self { unmasked, tiles: seen.tiles(K::CONFIG.keys), ..self }
    }

    /// Where they are.
    pub fn span(self) -> Span {
        self.span
    }

    /// The columns that any of its queries sees. The others may hold anything.
    pub fn visible(self) -> KeySet {
        self.visible
    }

    /// A block of the sequence's `rows`, as this thread sees them.
    pub fn thread_rows<K: Kernel>(self, params: &Params, rows: RowBlock) -> ThreadRows<'_, K> {
        // SAFETY: the span is within the limit.
        unsafe { ThreadRows::new(params, rows, self.span.count) }
    }
}

/// The address of an `entry` in a sequence's row of the page table. The page id there is not to be trusted.
pub fn entry_address(paging: &Paging, sequence: u32, entry: u32) -> u64 {
    paging.table + u64::from(sequence) * paging.table_stride + u64::from(entry) * 4
}

/// A sequence's page in a cache that has no table. A dense one has a page for each, and a packed one is one page.
pub fn page_without_table(paging: &Paging, sequence: u32) -> u32 {
    sequence.min(paging.pages - 1)
}
