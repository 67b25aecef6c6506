//! Split-KV under the persistent scheduler.
//!
//! Its partial results are nearly as large as a tile of K, so they are kept normalised, in the output's
//! type. They are still too large for the last CTA to read them all. So a second kernel combines them, and
//! each split stands for an equal slice of its row block's rows there.

use core::array;

use fmha_abi::{QUEUE_COMBINE_THREADS, queue_partial_bytes, queue_row_bytes};

use super::partial::Partial;
use crate::arch::element::Element;
use crate::arch::{cta, global, math, pdl};
use crate::attention::epilogue::{normaliser, write_rows};
use crate::attention::pack_gqa::{RowBlock, ThreadLayout};
use crate::attention::softmax::RowStats;
use crate::kernel::{Kernel, Params};
use crate::kv::scale::descale;
use crate::scheduler::{PartialNumber, Split, split_table};
use crate::tile::{self, Fragment, QUAD, STEP, VECTOR_BYTES};

/// One partial result: its rows of O, and then their stats. A vector of a row is what one lane holds of two
/// steps, in the order of the steps and then of the lanes.
#[derive(Clone, Copy)]
struct Stored {
    address: u64,
    rows: u32,
    dim: u32,
}

impl Stored {
    fn new(params: &Params, dim: u32, number: u32) -> Self {
        let rows = params.block_rows.get();
        Self {
            address: params.partials + u64::from(number * queue_partial_bytes(rows, dim)),
            rows,
            dim,
        }
    }

    fn vector(self, row: u32, vector: u32) -> u64 {
        self.address + u64::from(row * queue_row_bytes(self.dim) + vector * VECTOR_BYTES)
    }

    fn stats(self, row: u32) -> u64 {
        self.address + u64::from(self.rows * queue_row_bytes(self.dim) + row * 8)
    }
}

/// Writes a fragment of O for `rows`: as a `partial` result if it is a split's, and else to the output. Its
/// `corner` is as for [`write_rows`].
pub fn deliver<K: Kernel, const STEPS: usize>(
    params: &Params,
    rows: RowBlock,
    partial: PartialNumber,
    corner @ [first_row, first_column]: [u32; 2],
    o: &mut Fragment<STEPS>,
    stats: [RowStats; 2],
) {
    descale::<K, _>(params, rows, o);
    let Some(number) = partial.get().filter(|_| K::CONFIG.splits_in_queue) else {
        return write_rows::<K, _>(params, rows, corner, o, stats);
    };
    let stored = Stored::new(params, K::CONFIG.value_dim, number);
    let first = first_column / (2 * STEP) * QUAD + tile::quad_lane();
    for r in 0..2 {
        let (row, RowStats { max, sum }) = (first_row + ThreadLayout::<K>::row(r), stats[r]);
        let (factor, exists) = (normaliser::<K, _>(o, r, stats[r].inverse()), row < rows.count());
        let pack = |low: f32, high: f32| K::Element::pack(low * factor, high * factor);
        for step in (0..STEPS).step_by(2) {
            let ([a, b, c, d], [e, f, g, h]) =
                (o.get(r, step), o.get(r, (step + 1).min(STEPS - 1)));
            let address =
                stored.vector(row, first) + step as u64 / 2 * u64::from(QUAD * VECTOR_BYTES);
            let vector = [pack(a, b), pack(c, d), pack(e, f), pack(g, h)];
            // SAFETY: the scheduler keeps splits within the workspace.
            unsafe { global::store_u32x4_if(exists, address, vector) };
        }
        // SAFETY: likewise.
        unsafe {
            global::store_u32x2_if(first == 0, stored.stats(row), [max, sum].map(f32::to_bits))
        };
    }
}

/// The second kernel.
///
/// # Safety
/// It follows a prefill kernel with the same parameters, which may split and whose O has `dim` columns.
pub unsafe fn run<E: Element>(params: &Params, dim: u32) {
    pdl::launch_dependents();
    pdl::wait();
    let mut number = cta::index();
    while number < params.queue.partials {
        // SAFETY: just checked.
        let Some((rows, split)) = (unsafe { split_table::read(params, number) }) else { return };
        match split.count() {
            ..=4 => combine_slice::<E, 2, 4>(params, dim, rows, split),
            _ => combine_slice::<E, 1, 16>(params, dim, rows, split),
        }
        number += cta::count();
    }
}

/// Combines the rows that a `split` stands for. A thread takes `N` steps of `BATCH` splits at a time.
fn combine_slice<E: Element, const N: usize, const BATCH: usize>(
    params: &Params,
    dim: u32,
    rows: RowBlock,
    split: Split,
) {
    let (tasks_in_vector, mut task) = (2 / N as u32, cta::thread());
    loop {
        math::keep_rolled();
        let (nth, within) =
            math::div_rem(task, queue_row_bytes(dim) / VECTOR_BYTES * tasks_in_vector);
        let (vector, half) = (within / tasks_in_vector, within % tasks_in_vector);
        let row = nth * split.count() + split.index();
        if row >= rows.count() {
            return;
        }
        let read = |index| {
            let stored = Stored::new(params, dim, split.counter() + index);
            // SAFETY: the row exists, and the table's reader has checked the split.
            let load = |address| unsafe { global::load_f32x2(address) };
            let o = array::from_fn(|step| {
                let pairs = load(stored.vector(row, vector) + u64::from(half + step as u32) * 8);
                let [[a, b], [c, d]] = pairs.map(|pair| E::unpack(pair.to_bits()));
                [a, b, c, d]
            });
            let [max, sum] = load(stored.stats(row));
            Partial::<N> { o, stats: RowStats { max, sum } }
        };
        let first = (vector / QUAD * 2 + half) * QUAD + vector % QUAD;
        let whole = Partial::combine_normalised::<BATCH>(split.count(), read);
        whole.write_output::<E>(params, rows.get(params, row), first);
        task += QUEUE_COMBINE_THREADS;
    }
}
