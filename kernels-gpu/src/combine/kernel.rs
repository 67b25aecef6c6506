//! A kernel of its own that combines the splits of every row block.
//!
//! When a few row blocks with many rows are spread over the whole GPU, the last CTA to arrive would
//! have hundreds of kilobytes to read alone. A second launch spreads that over all SMs.

use fmha_abi::{AUXILIARY_THREADS, SPLIT_ENTRY_BYTES};

use super::partial::Layout;
use super::workspace::{self, Partials};
use crate::arch::element::Element;
use crate::arch::{cta, global, pdl, warp};
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};
use crate::scheduler::{Split, WorkTile};

/// Tells the combine kernel, if one follows, how the row block of `work` was split.
pub fn record<K: Kernel>(params: &Params, work: &WorkTile) {
    let split = work.split();
    if params.split_table != 0 && split.index() == 0 && warp::lane() == 0 {
        let entry = entry(params, work.rows().number(params, pack_gqa::is_by_token::<K>(params)));
        // SAFETY: the table has an entry for every row block.
        unsafe {
            global::store_u32(entry, split.count());
            global::store_u32(entry + 4, split.counter());
        }
    }
}

fn entry(params: &Params, block: u32) -> u64 {
    params.split_table + u64::from(block) * u64::from(SPLIT_ENTRY_BYTES)
}

/// The kernel. Each thread has so many `vectors` of one row: one where few rows have many splits, and
/// else four.
///
/// # Safety
/// It follows a stream-K kernel with the same parameters, whose O has `dim` columns.
pub unsafe fn run<E: Element>(params: &Params, dim: u32, vectors: u32) {
    match vectors {
        1 => combine::<E, 1, 16>(params, Layout { dim }),
        _ => combine::<E, 4, 4>(params, Layout { dim }),
    }
}

fn combine<E: Element, const N: usize, const BATCH: usize>(params: &Params, layout: Layout) {
    let (row, first) = layout.task::<N>(cta::index() * AUXILIARY_THREADS + cta::thread());
    let (block, row) = params.block_rows.div_rem(row);
    let rows = RowBlock::from_number(params, block).filter(|rows| row < rows.count());
    pdl::launch_dependents();
    pdl::wait();
    let Some(rows) = rows else { return };
    // SAFETY: the kernel before wrote an entry for every row block.
    let [count, counter] =
        [0, 4].map(|offset| unsafe { global::load_u32(entry(params, block) + offset) });
    if count > 1 {
        let split = Split::clamped(&params.stream_k, count, counter);
        let (partials, count) = (Partials::of_stream_k(&params.stream_k, split), split.count());
        // SAFETY: the row exists, and the split is clamped.
        let whole =
            unsafe { workspace::combine::<N, BATCH>(params, layout, partials, count, row, first) };
        whole.write_output::<E>(params, rows.get(params, row), first);
    }
}
