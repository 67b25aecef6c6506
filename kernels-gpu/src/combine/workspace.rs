//! Where the splits of a row block meet. No one waits: each leaves its result and counts itself done.

use core::array;

use fmha_abi::{StreamK, workspace_row_bytes};

use super::partial::{Layout, Partial};
use crate::arch::element::Element;
use crate::arch::{cta, global, warp};
use crate::attention::softmax::RowStats;
use crate::kernel::Params;
use crate::scheduler::{GridPlace, Split};
use crate::tile::{QUAD, VECTOR_BYTES};

/// Which partial results in the workspace belong to the splits of one row block.
#[derive(Clone, Copy)]
pub(super) struct Partials {
    /// That of split 0.
    pub first: u32,
    /// Any other's is `later + index * stride`.
    pub later: u32,
    pub stride: u32,
}

impl Partials {
    /// Those of the row block that stream-K has made this `split` of.
    pub fn of_stream_k(stream_k: &StreamK, split: Split) -> Self {
        let (counter, stride) = (split.counter(), stream_k.cohort_size.get());
        match stream_k.max_splits {
            // A cluster continues at most one row block and leaves at most one unfinished: two partials.
            0 => Self { first: counter + stream_k.cohorts.get() * stride, later: counter, stride },
            splits => Self { first: counter * splits, later: counter * splits, stride: 1 },
        }
    }

    /// That of split `index`.
    pub fn get(self, index: u32) -> u32 {
        if index == 0 { self.first } else { self.later + index * self.stride }
    }
}

/// One row of one partial result. If it is normalised, each 16 bytes hold a lane's vectors of two steps.
#[derive(Clone, Copy)]
pub(super) struct WorkspaceRow {
    layout: Layout,
    address: u64,
}

impl WorkspaceRow {
    /// A row of partial result number `partial`.
    ///
    /// # Safety
    /// The workspace has that result and that row, and every vector that is asked for lies in the row. Any number
    /// of them but one is even, and starts at an even step.
    pub unsafe fn new(params: &Params, layout: Layout, partial: u32, row: u32) -> Self {
        let row = partial * params.block_rows.get() + row;
        let offset = u64::from(row) * u64::from(workspace_row_bytes(layout.dim));
        Self { layout, address: params.partials + offset }
    }

    /// Stores the vectors from `first` on. The stats go with vector 0.
    pub fn write<E: Element, const N: usize>(self, first: u32, partial: &Partial<N>) {
        // SAFETY: the host sized the workspace for every partial, and a split writes only its own.
        unsafe {
            if self.layout.is_normalised {
                let halves = partial.normalised::<E>();
                assert!(N.is_multiple_of(2));
                for (step, &[[a, b], [c, d]]) in (0..).step_by(2).zip(halves.as_chunks().0) {
                    global::store_u32x4_if(true, self.half_vector(first, step), [a, b, c, d]);
                }
            } else {
                for step in 0..N {
                    global::store_f32x4(self.vector(first, step), partial.o[step]);
                }
            }
            let stats = [partial.stats.max, partial.stats.sum].map(f32::to_bits);
            global::store_u32x2_if(first == 0, self.stats(), stats);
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

    fn read_normalised<E: Element, const N: usize>(self, first: u32) -> Partial<N> {
        let mut halves = [[0; 2]; N];
        // SAFETY: likewise.
        let [max, sum] = unsafe {
            if N == 1 {
                halves[0] = global::load_pair_once(self.half_vector(first, 0));
            }
            for (step, two) in (0..).step_by(2).zip(halves.as_chunks_mut().0) {
                let [a, b, c, d] = global::load_once(self.half_vector(first, step));
                *two = [[a, b], [c, d]];
            }
            global::load_pair_once(self.stats()).map(f32::from_bits)
        };
        let o = halves.map(|pairs| pairs.map(E::unpack)).map(|[[a, b], [c, d]]| [a, b, c, d]);
        Partial { o, stats: RowStats { max, sum } }
    }

    fn vector(self, first: u32, step: usize) -> u64 {
        let [start, more] = self.layout.vector(first, step).map(u64::from);
        self.address + start + more
    }

    /// Likewise where it is normalised, for an even `step`.
    fn half_vector(self, first: u32, step: usize) -> u64 {
        let (first_step, lane) = (first / QUAD, first % QUAD);
        self.vector(first_step / 2 * QUAD + lane, step / 2)
            + u64::from(first_step % 2 * VECTOR_BYTES / 2)
    }

    fn stats(self) -> u64 {
        self.address
            + u64::from(self.layout.stats() / if self.layout.is_normalised { 2 } else { 1 })
    }
}

/// Combines the vectors from `first` on of a `row` over `count` splits, `BATCH` at a time. `partial(nth)` is
/// the number of each one's partial result.
///
/// # Safety
/// As for [`WorkspaceRow::new`].
pub(super) unsafe fn combine<E: Element, const N: usize, const BATCH: usize>(
    params: &Params,
    layout: Layout,
    partial: impl Fn(u32) -> u32,
    count: u32,
    [row, first]: [u32; 2],
) -> Partial<N> {
    // SAFETY: the caller's promise.
    let row = |nth| unsafe { WorkspaceRow::new(params, layout, partial(nth), row) };
    match layout.is_normalised {
        true => Partial::combine_normalised::<BATCH>(count, |nth| {
            row(nth).read_normalised::<E, N>(first)
        }),
        false => Partial::combine::<BATCH>(count, |nth| row(nth).read(first)),
    }
}

/// Publishes what `groups` warpgroups wrote before their last barrier, and tells whether all other splits
/// have done so. Each rank counts for its own rows, and the last arrival leaves the counter zero.
pub(super) fn arrives_last(params: &Params, groups: u32, place: GridPlace, split: Split) -> bool {
    let counter = params.header + u64::from(split.counter() * place.ranks() + place.rank()) * 4;
    let (is_leader, last) = (cta::thread() == cta::WARPGROUP, split.count() - 1);
    // SAFETY: the host keeps the grid small enough for the header's counters.
    let is_last = is_leader && unsafe { global::count_up_to(counter, last) } == last;
    // The vote tells ptxas that all lanes agree.
    warp::any(cta::any_in_warpgroups(groups, is_last))
}
