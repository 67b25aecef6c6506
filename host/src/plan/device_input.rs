//! The synchronous check of lengths and page ids.

use std::ops::Range;

use fmha_driver::Driver;

use super::Pointers;
use crate::error::try_filled;
use crate::problem::Checked;
use crate::{Cache, Error, Result};

/// Reads the lengths and the page table back, and checks them.
///
/// # Safety
/// `kv_lens` and `page_table`, unless zero, are as large as the problem needs.
pub(super) unsafe fn check(
    driver: &dyn Driver,
    problem: &Checked,
    pointers: &Pointers,
) -> Result<()> {
    let download = |address: u64, len: usize| -> Result<Vec<i32>> {
        if address == 0 || len == 0 {
            return Ok(Vec::new());
        }
        let mut values = try_filled(0, len)?;
        // SAFETY: the caller's promise.
        unsafe { driver.read(address, bytemuck::cast_slice_mut(&mut values)) }?;
        Ok(values)
    };
    let kv_lens = download(pointers.kv_lens, problem.sizes.kv_lens)?;
    let page_table = download(pointers.page_table, problem.sizes.page_table)?;
    check_values(problem, &kv_lens, &page_table)
}

/// Names the first length out of bounds, or page id that is read and lies outside the pool.
pub(crate) fn check_values(problem: &Checked, kv_lens: &[i32], page_table: &[i32]) -> Result<()> {
    for (sequence, &value) in kv_lens.iter().enumerate().take(problem.batch) {
        let kv_len = usize::try_from(value)
            .ok()
            .filter(|&kv_len| kv_len <= problem.max_len)
            .ok_or(Error::BadLength { sequence, value, max: problem.max_len })?;
        let Cache::Paged { pages, page_size, .. } = problem.cache else { continue };
        for keys in keys_read(problem, kv_len).into_iter().filter(|keys| !keys.is_empty()) {
            for entry in keys.start / page_size..keys.end.div_ceil(page_size) {
                let value = page_table[sequence * problem.page_table_stride + entry];
                if !usize::try_from(value).is_ok_and(|page| page < pages) {
                    return Err(Error::BadPage { sequence, entry, value, pages });
                }
            }
        }
    }
    Ok(())
}

/// The keys that at least one of a sequence's queries sees: in the prefix, and around the queries.
///
/// Each query's window and chunk contain its own position, so those of neighbours leave no gap.
fn keys_read(problem: &Checked, kv_len: usize) -> [Range<usize>; 2] {
    let Some(last_query) = problem.q_len.checked_sub(1) else { return [0..0, 0..0] };
    let (first, last) = (problem.position(0, kv_len), problem.position(last_query, kv_len));

    let right = if problem.causal { Some(0) } else { problem.window_right };
    let right_edge = right.map_or(i64::MAX, |right| last + right as i64 + 1);
    let mut start = problem.window_left.map_or(0, |left| first - left as i64);
    let mut end = right_edge;
    if let Some(chunk) = problem.chunk.map(|chunk| chunk as i64) {
        start = start.max(first.div_euclid(chunk) * chunk);
        end = end.min((last.div_euclid(chunk) + 1) * chunk);
    }
    let clamp = |key: i64| key.clamp(0, kv_len as i64) as usize;
    [0..clamp(right_edge).min(problem.prefix), clamp(start)..clamp(end)]
}
