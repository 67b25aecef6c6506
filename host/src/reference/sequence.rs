//! Where a sequence's queries and keys are, by its lengths and offsets.

use super::Inputs;
use crate::problem::{Checked, Role};
use crate::{Cache, Result};

/// Where one sequence is, within its tensors.
#[derive(Clone, Copy, Default)]
pub(super) struct Sequence {
    pub(super) index: usize,
    /// On the token axis of packed queries.
    pub(super) first_query: usize,
    pub(super) q_len: usize,
    /// On the token axis of the cache, or among the slots of the pages in its row of the page table. A CSR
    /// table is one row for all.
    pub(super) first_key: usize,
    pub(super) kv_len: usize,
    /// Whether its offsets, lengths and pages can be honoured. If not, nothing else of it is read.
    pub(super) is_valid: bool,
}

impl Sequence {
    /// Sequence number `index`, whose pages have not been looked at.
    pub(super) fn read(problem: &Checked, inputs: &Inputs<'_>, index: usize) -> Result<Self> {
        let from = |role| {
            inputs.checked::<i32>(problem, role).map(|all| all.get(index..).unwrap_or_default())
        };
        let (first_query, q_len, has_its_queries) = match problem.shape.packed_queries {
            Some(tokens) => span(from(Role::CuSeqlensQ)?, tokens),
            None => (0, problem.q_len, true),
        };
        let (first_slot, slots, has_its_slots) = match problem.cache {
            Cache::Dense { .. } | Cache::Paged { .. } | Cache::Slots { .. } => {
                (0, problem.cache.max_len(), true)
            }
            Cache::Packed { tokens } => span(from(Role::CuSeqlensK)?, tokens),
            Cache::Csr { entries, page_size, .. } => {
                let (first, count, is_whole) = span(from(Role::PageOffsets)?, entries);
                (first * page_size, count * page_size, is_whole)
            }
        };
        let entry = |role| {
            from(role).map(|entries| entries.first().map(|&entry| usize::try_from(entry).ok()))
        };
        let padding = entry(Role::LeftPadding)?.unwrap_or(Some(0));
        let kv_len = match (entry(Role::KvLens)?, entry(Role::LastPageLens)?, problem.cache) {
            (Some(length), ..) => length
                .zip(padding)
                .and_then(|(length, padding)| length.checked_sub(padding))
                .map(|length| length + problem.counting.appended_keys),
            (_, Some(last), Cache::Csr { page_size, .. }) if slots > 0 => {
                last.filter(|&last| last > 0).map(|last| slots - page_size + last)
            }
            (.., Cache::Dense { .. }) => Some(problem.max_len),
            _ => Some(slots),
        };
        let padding = padding.unwrap_or(0);
        let kv_len = kv_len.filter(|&keys| padding + keys <= slots && keys <= problem.limits.keys);
        Ok(Self {
            index,
            first_query,
            q_len,
            first_key: first_slot + padding,
            kv_len: kv_len.unwrap_or(0),
            is_valid: has_its_queries
                && has_its_slots
                && q_len <= problem.limits.queries
                && kv_len.is_some(),
        })
    }

    /// The batch-or-page and token index of the slot at a `place` like `first_key`, unless its page is outside
    /// the pool.
    pub(super) fn slot(
        &self,
        cache: Cache,
        (page_table, table_stride): (&[i32], usize),
        place: usize,
    ) -> Option<(usize, usize)> {
        match cache {
            Cache::Dense { .. } => Some((self.index, place)),
            Cache::Packed { .. } => Some((0, place)),
            Cache::Slots { page_size, .. } => Some((place / page_size, place % page_size)),
            Cache::Paged { pages, page_size, .. } | Cache::Csr { pages, page_size, .. } => {
                let entry = self.index * table_stride + place / page_size;
                let page = usize::try_from(page_table[entry]).ok()?;
                (page < pages).then_some((page, place % page_size))
            }
        }
    }
}

/// The start and length of what lies within `limit` between the first two of `offsets`, and whether that
/// is all that they say.
fn span(offsets: &[i32], limit: usize) -> (usize, usize, bool) {
    let [start, end] = [offsets[0], offsets[1]].map(|offset| (offset.max(0) as usize).min(limit));
    let is_whole = start <= end && [start, end].map(|token| token as i32) == offsets[..2];
    (start, end.saturating_sub(start), is_whole)
}
