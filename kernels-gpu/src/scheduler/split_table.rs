//! How the persistent scheduler tells the combine kernel what each partial result is.
//!
//! The table's first entry holds the number of partial results, and one entry for each of them follows.

use fmha_abi::QUEUE_ENTRY_BYTES;

use super::lengths::SeqLens;
use super::work_tile::Split;
use crate::arch::{cta, global, warp};
use crate::attention::pack_gqa::RowBlock;
use crate::kernel::Params;

fn entry(params: &Params, number: u32) -> u64 {
    params.split_table + u64::from(number) * u64::from(QUEUE_ENTRY_BYTES)
}

/// Records how many partial results there are.
///
/// # Safety
/// The launch may split, and so has a table.
pub(super) unsafe fn write_count(params: &Params, partials: u32) {
    let is_chosen = (cta::index() == 0) & warp::elect();
    // SAFETY: the caller's promise.
    unsafe { global::store_u32x4_if(is_chosen, entry(params, 0), [partials, 0, 0, 0]) };
}

/// Records a `split` of the row block with this sequence, KV head and index, if it is one.
///
/// # Safety
/// Its partial results are among the launch's.
pub(super) unsafe fn write(params: &Params, [sequence, kv_head, block]: [u32; 3], split: Split) {
    let words = [sequence, kv_head, block, split.count << 16 | split.index];
    let address = entry(params, 1 + split.counter + split.index);
    // SAFETY: the table has an entry for each.
    unsafe { global::store_u32x4_if((split.count > 1) & warp::elect(), address, words) };
}

/// The row block and split of partial result `number`, if there is one. Nothing that is read is trusted.
///
/// # Safety
/// The launch has a table, and room for that partial result.
pub unsafe fn read(params: &Params, number: u32) -> Option<(RowBlock, Split)> {
    // SAFETY: the caller's promise.
    let [[partials, ..], [sequence, kv_head, block, place]] = [0, 1 + number]
        .map(|at| unsafe { global::load_f32x4(entry(params, at)) }.map(f32::to_bits));
    let (count, index) = (place >> 16, place & 0xffff);
    let first = number.checked_sub(index)?;
    if (index >= count) | (first + count > partials.min(params.queue.partials)) {
        return None;
    }
    let queries = SeqLens::load(params, sequence).queries;
    // SAFETY: the queries are clamped.
    let rows = unsafe { RowBlock::checked(params, sequence, queries, [kv_head, block]) }?;
    Some((rows, Split { index, count, counter: first }))
}
