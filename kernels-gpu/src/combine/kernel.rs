//! A kernel of its own that combines the splits of every row block.
//!
//! When a few row blocks with many rows are spread over the whole GPU, the last CTA to arrive would
//! have hundreds of kilobytes to read alone. A second launch spreads that over all SMs.

use fmha_abi::{AUXILIARY_THREADS, SPLIT_ENTRY_BYTES, is_kept_normalised};

use super::partial::Layout;
use super::workspace::{self, Partials};
use crate::arch::element::Element;
use crate::arch::{cta, global, math, pdl, warp};
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};
use crate::scheduler::{Split, WorkTile};
use crate::tile::QUAD;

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

/// The kernel. A task is so many `vectors` of one row, and `2^ways_log2` quads divide its splits among them.
///
/// # Safety
/// It follows a stream-K kernel with the same parameters, whose O has `dim` columns.
pub unsafe fn run<E: Element>(params: &Params, dim: u32, vectors: u32, ways_log2: u32) {
    let layout = |is_normalised| Layout { dim, is_normalised };
    match (vectors, is_kept_normalised(dim)) {
        (1, false) => combine::<E, 1, 8>(params, layout(false), ways_log2),
        (1, true) => combine::<E, 1, 8>(params, layout(true), ways_log2),
        (_, false) => combine::<E, 4, 2>(params, layout(false), ways_log2),
        (_, true) => combine::<E, 4, 2>(params, layout(true), ways_log2),
    }
}

fn combine<E: Element, const N: usize, const BATCH: usize>(
    params: &Params,
    layout: Layout,
    ways_log2: u32,
) {
    let (thread, ways) = (cta::index() * AUXILIARY_THREADS + cta::thread(), 1 << ways_log2);
    let (quad, way) = ((thread / QUAD) >> ways_log2, (thread / QUAD) & (ways - 1));
    let (row, first) = layout.task::<N>(quad * QUAD + thread % QUAD);
    let (block, row) = params.block_rows.div_rem(row);
    let rows = RowBlock::from_number(params, block).filter(|rows| row < rows.count());
    pdl::launch_dependents();
    pdl::wait();
    let [count, counter] = match rows {
        // SAFETY: the kernel before wrote an entry for every row block.
        Some(_) => unsafe { global::load_f32x2(entry(params, block)) }.map(f32::to_bits),
        None => [0; 2],
    };
    // A warp may span rows, and all its lanes take part in the shuffles.
    if !warp::any(count > 1) {
        return;
    }
    let split = Split::clamped(&params.stream_k, if count > 1 { count } else { 0 }, counter);
    let partials = Partials::of_stream_k(&params.stream_k, split);
    let own = (split.count() + ways - 1 - way) >> ways_log2;
    let partial = |nth| partials.get(nth * ways + way);
    // SAFETY: if there are splits the row exists, and they are clamped.
    let mut whole =
        unsafe { workspace::combine::<E, N, BATCH>(params, layout, partial, own, [row, first]) };
    warp::sync();
    let mut distance = QUAD;
    while distance < QUAD * ways {
        math::keep_rolled();
        whole = whole.with_partner(distance);
        distance *= 2;
    }
    if let Some(rows) = rows.filter(|_| (count > 1) & (way == 0)) {
        whole.write_output::<E>(params, rows.get(params, row), first);
    }
}
