//! The pool of compressed entries, and which of them a query sees.

use fmha::{Cache, Compressed, Layout, Strides};

use super::{Case, Lists, Part, Placement, Visible};
use crate::SetIfSome;

#[derive(Clone, Copy, Debug)]
pub struct Pool {
    pub ratio: usize,
    /// `None` is a dense pool.
    pub page_size: Option<usize>,
    /// The entries that a sequence has room for. `None` is one more than the cache can complete.
    pub capacity: Option<usize>,
    pub lists: Option<Lists>,
    pub placement: Option<Placement>,
}

impl Pool {
    /// One of each way to fetch entries: whole tiles, small boxes and single rows.
    pub const PAGE_SIZES: [Option<usize>; 3] = [None, Some(16), Some(3)];

    /// Dense, with no lists.
    pub const fn new(ratio: usize) -> Self {
        Self { ratio, page_size: None, capacity: None, lists: None, placement: None }
    }

    pub fn cache(self, case: &Case) -> Cache {
        let capacity = self.capacity.unwrap_or(case.capacity() / self.ratio + 1);
        self.page_size.map_or(Cache::dense(capacity), |size| {
            let width = capacity.div_ceil(size);
            Cache::paged(case.lengths.len() * width, size, width)
        })
    }

    pub fn strides(self, case: &Case) -> Strides {
        let extents = match self.cache(case) {
            Cache::Paged { pages, page_size, .. } => [pages, page_size, case.kv_heads],
            dense => [case.lengths.len(), dense.max_len(), case.kv_heads],
        };
        let order = if case.layout == Layout::Bhsd { [0, 2, 1] } else { [0, 1, 2] };
        let placement = self.placement.unwrap_or(Placement { order, ..Placement::CONTIGUOUS });
        let [outer, token, head] =
            placement.strides(extents, case.head_dim, case.alignment(Part::K));
        Strides::new(outer, token, head)
    }

    /// With no placement the strides are left to the library, which tests its default.
    pub(super) fn declare(self, case: &Case) -> Compressed {
        Compressed::new(self.cache(case), self.ratio)
            .set(self.lists.map(|lists| lists.count), Compressed::with_indices)
            .set(self.placement.map(|_| self.strides(case)), Compressed::with_strides)
    }

    /// The entries that one query lists. Empty if the pool has no lists.
    pub fn list(self, case: &Case, sequence: usize, query: usize) -> Vec<i32> {
        let Some(lists) = self.lists else { return Vec::new() };
        let complete = Visible::first(self.complete(case, sequence, query));
        let begun = case.lengths[sequence].div_ceil(self.ratio);
        lists.draw(complete, begun, case.list_rng(sequence, query).fork())
    }

    /// The entries that any query of a sequence sees. All other slots hold NaN.
    pub fn visible(self, case: &Case, sequence: usize) -> Visible {
        let queries = 0..case.queries(sequence);
        let complete = |query| self.complete(case, sequence, query);
        let seen_by = |query| {
            let end = complete(query) as i32;
            self.list(case, sequence, query).into_iter().filter(move |&entry| entry < end)
        };
        let all = Visible::first(queries.clone().next_back().map_or(0, complete));
        if self.lists.is_some() { all.among(queries.flat_map(seen_by)) } else { all }
    }

    /// How many entries are complete for a query, and have a slot.
    fn complete(self, case: &Case, sequence: usize, query: usize) -> usize {
        let tokens = case.first_position(sequence) + query as i128 + 1;
        let tokens = tokens.clamp(0, case.lengths[sequence] as i128) as usize;
        (tokens / self.ratio).min(self.cache(case).max_len())
    }
}
