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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::is_visible;
    use crate::{Align, DType, Problem};

    fn paged() -> Problem {
        Problem::new(DType::F16, 1, 8, Cache::paged(5, 4, 3))
    }

    fn every_rule_combination() -> Vec<Problem> {
        let reaches = [None, Some(0), Some(2)];
        let mut problems = vec![paged(), paged().with_chunk(1), paged().with_chunk(3)];
        let mut vary = |count: usize, change: &dyn Fn(Problem, usize) -> Problem| {
            let variants = |problem: &Problem| {
                (0..count).map(|choice| change(problem.clone(), choice)).collect::<Vec<_>>()
            };
            problems = problems.iter().flat_map(variants).collect();
        };
        vary(6, &|problem, q_len| problem.with_q_len(q_len));
        vary(2, &|problem, choice| problem.with_causal(choice == 1));
        vary(2, &|problem, choice| {
            problem.with_align([Align::BottomRight, Align::TopLeft][choice])
        });
        vary(9, &|problem, choice| problem.with_window(reaches[choice / 3], reaches[choice % 3]));
        vary(3, &|problem, choice| problem.with_prefix(3 * choice));
        problems
    }

    #[test]
    fn keys_read_are_exactly_those_that_some_query_sees() {
        for problem in every_rule_combination() {
            let problem = Checked::new(&problem).unwrap();
            for kv_len in 0..=problem.max_len {
                let ranges = keys_read(&problem, kv_len);
                for key in 0..kv_len {
                    let seen = (0..problem.q_len)
                        .any(|query| is_visible(&problem, problem.position(query, kv_len), key));
                    let read = ranges.iter().any(|keys| keys.contains(&key));
                    assert_eq!(read, seen, "key {key} of {kv_len} in {problem:?}");
                }
            }
        }
    }

    #[test]
    fn names_the_bad_entry() {
        let problem = Checked::new(&paged().with_batch(2).with_page_table_stride(4)).unwrap();
        let table = [0, 1, -1, -1, 2, 5, 3];
        let message =
            |lens: [i32; 2]| check_values(&problem, &lens, &table).unwrap_err().to_string();

        assert_eq!(check_values(&problem, &[8, 4], &table), Ok(()));
        assert_eq!(message([8, 5]), "page_table[1][1] is 5, but the pool has 5 pages");
        assert_eq!(message([9, 4]), "page_table[0][2] is -1, but the pool has 5 pages");
        assert_eq!(message([8, 13]), "kv_lens[1] is 13, but must be from 0 to 12");
        assert_eq!(message([-1, 4]), "kv_lens[0] is -1, but must be from 0 to 12");
    }

    #[test]
    fn a_page_behind_the_window_may_have_any_id() {
        let windowed = |left| Checked::new(&paged().with_window(Some(left), None)).unwrap();
        assert_eq!(check_values(&windowed(7), &[12], &[-7, 0, 1]), Ok(()));
        assert!(check_values(&windowed(8), &[12], &[-7, 0, 1]).is_err());
    }
}
