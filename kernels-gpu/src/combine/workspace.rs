//! Where the splits of a row block meet. No one waits: each leaves its result and counts itself done.

use core::array;

use fmha_abi::{WORKSPACE_HEADER_BYTES, workspace_row_bytes};

use super::partial::{Layout, Partial};
use crate::arch::{cta, global, warp};
use crate::attention::softmax::RowStats;
use crate::kernel::Params;
use crate::scheduler::{GridPlace, Split};

/// One row of one partial result.
#[derive(Clone, Copy)]
pub(super) struct WorkspaceRow {
    layout: Layout,
    address: u64,
}

impl WorkspaceRow {
    /// A row of split `index`.
    ///
    /// # Safety
    /// The row block has that split and that row, and every vector that is asked for lies in the row.
    pub unsafe fn new(params: &Params, layout: Layout, split: Split, index: u32, row: u32) -> Self {
        let row = split.partial(&params.stream_k, index) * params.block_rows.get() + row;
        let offset = u64::from(row) * u64::from(workspace_row_bytes(layout.dim));
        Self { layout, address: params.workspace + WORKSPACE_HEADER_BYTES as u64 + offset }
    }

    /// Stores the vectors from `first` on. The stats go with vector 0.
    pub fn write<const N: usize>(self, first: u32, partial: &Partial<N>) {
        // SAFETY: the host sized the workspace for every partial, and a split writes only its own.
        unsafe {
            for step in 0..N {
                global::store_f32x4(self.vector(first, step), partial.o[step]);
            }
            if first == 0 {
                global::store_f32x2(self.stats(), [partial.stats.max, partial.stats.sum]);
            }
        }
    }

    fn read<const N: usize>(self, first: u32) -> Partial<N> {
        // SAFETY: the host sized the workspace for every partial.
        unsafe {
            let [max, sum] = global::load_f32x2(self.stats());
            let o = array::from_fn(|step| global::load_f32x4(self.vector(first, step)));
            Partial { o, stats: RowStats { max, sum } }
        }
    }

    fn vector(self, first: u32, step: usize) -> u64 {
        let [start, more] = self.layout.vector(first, step).map(u64::from);
        self.address + start + more
    }

    fn stats(self) -> u64 {
        self.address + u64::from(self.layout.stats())
    }
}

/// Combines the vectors from `first` on of a `row` over all splits, `BATCH` splits at a time.
///
/// # Safety
/// As for [`WorkspaceRow::new`].
pub(super) unsafe fn combine<const N: usize, const BATCH: usize>(
    params: &Params,
    layout: Layout,
    split: Split,
    row: u32,
    first: u32,
) -> Partial<N> {
    // SAFETY: the caller's promise.
    let read = |index| unsafe { WorkspaceRow::new(params, layout, split, index, row) }.read(first);
    Partial::combine::<BATCH>(split.count(), read)
}

/// Publishes what `groups` warpgroups wrote before their last barrier, and tells whether all other splits
/// have done so. Each rank counts for its own rows, and the last arrival leaves the counter zero.
pub(super) fn arrives_last(params: &Params, groups: u32, place: GridPlace, split: Split) -> bool {
    let counter = params.workspace + u64::from(split.counter() * place.ranks() + place.rank()) * 4;
    let (is_leader, last) = (cta::thread() == cta::WARPGROUP, split.count() - 1);
    // SAFETY: the host keeps the grid small enough for the header's counters.
    let is_last = is_leader && unsafe { global::count_up_to(counter, last) } == last;
    // The vote tells ptxas that all lanes agree.
    warp::any(cta::any_in_warpgroups(groups, is_last))
}
