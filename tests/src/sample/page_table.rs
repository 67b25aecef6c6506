//! The page table of a case.

use fastrand::Rng;
use fmha::{Cache, Problem};

use crate::case::{Case, Storage};

/// Shuffled page ids where a query sees the page, and garbage everywhere else.
pub(super) fn shuffled(case: &Case, problem: &Problem, len: usize) -> Option<Vec<i32>> {
    let (Storage::Paged(paging), Cache::Paged { pages, table_width, .. }) =
        (case.storage, problem.cache())
    else {
        return None;
    };
    let stride = problem.page_table_stride()?;
    let mut rng = Rng::with_seed(case.seed);
    let mut ids: Vec<_> = (0..pages as i32).collect();
    rng.shuffle(&mut ids);

    let garbage = [-1, i32::MIN, i32::MAX, pages as i32, 0, pages as i32 - 1];
    let mut table: Vec<_> = (0..len).map(|_| garbage[rng.usize(..garbage.len())]).collect();
    for (sequence, &length) in case.lengths.iter().enumerate() {
        let visible = case.visible(sequence);
        for entry in 0..length.div_ceil(paging.size) {
            if visible.any_of(entry * paging.size..(entry + 1) * paging.size) {
                let owner = if entry < paging.shared { 0 } else { sequence };
                table[sequence * stride + entry] = ids[owner * table_width + entry];
            }
        }
    }
    Some(table)
}
