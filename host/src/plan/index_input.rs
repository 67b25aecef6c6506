//! The synchronous check of lengths, offsets and page ids.

use std::ops::Range;

use crate::problem::{Checked, Role};
use crate::reference::{is_visible, listed};
use crate::{Cache, Error, Result};

/// The tensors that say where sequences are, on the host. An absent one is empty.
#[derive(Clone, Copy, Debug, Default)]
pub struct Indices<'a> {
    /// The number of keys in each sequence.
    pub kv_lens: &'a [i32],
    /// The page ids of a paged cache.
    pub page_table: &'a [i32],
    /// The offsets of packed queries.
    pub cu_seqlens_q: &'a [i32],
    /// The offsets of packed keys.
    pub cu_seqlens_k: &'a [i32],
    /// The queries' lists of keys.
    pub indices: &'a [i32],
    /// The page ids of a paged compressed pool.
    pub compressed_page_table: &'a [i32],
    /// The queries' lists of compressed entries.
    pub compressed_indices: &'a [i32],
}

impl Indices<'_> {
    /// Names the first offset or length out of bounds, or page id that is read and is not in its pool.
    pub(crate) fn check(&self, problem: &Checked) -> Result<()> {
        for (role, values) in [
            (Role::KvLens, self.kv_lens),
            (Role::PageTable, self.page_table),
            (Role::CuSeqlensQ, self.cu_seqlens_q),
            (Role::CuSeqlensK, self.cu_seqlens_k),
            (Role::Indices, self.indices),
            (Role::CompressedPageTable, self.compressed_page_table),
            (Role::CompressedIndices, self.compressed_indices),
        ] {
            let operand = problem.operand(role);
            match values {
                [] => operand.check_presence(false)?,
                _ => operand.check_given(operand.kind, values.len())?,
            }
        }
        if let Some(tokens) = problem.shape.packed_queries {
            let offsets = &self.cu_seqlens_q[..=problem.shape.batch];
            check_offsets("cu_seqlens_q", offsets, tokens, ("q_len", problem.q_len))?;
        }
        if let Cache::Packed { tokens } = problem.cache {
            let offsets = &self.cu_seqlens_k[..=problem.shape.batch];
            check_offsets("cu_seqlens_k", offsets, tokens, ("max_kv_len", problem.max_len))?;
        }
        for index in 0..problem.shape.batch {
            let sequence = self.sequence(problem, index)?;
            self.check_pages(problem, &sequence)?;
            self.check_compressed_pages(problem, &sequence)?;
        }
        Ok(())
    }

    /// Refuses a bad length. The offsets have been checked.
    pub(super) fn sequence(&self, problem: &Checked, index: usize) -> Result<Sequence> {
        let span = |offsets: &[i32]| offsets[index] as usize..offsets[index + 1] as usize;
        let max = problem.max_len;
        let kv_len = match (problem.cache, self.kv_lens.get(index)) {
            (Cache::Packed { .. }, _) => span(self.cu_seqlens_k).len(),
            (_, None) => max,
            (_, Some(&value)) => usize::try_from(value)
                .ok()
                .filter(|&kv_len| kv_len <= max)
                .ok_or(Error::BadLength { sequence: index, value, max })?,
        };
        let tokens =
            problem.shape.packed_queries.map_or(0..problem.q_len, |_| span(self.cu_seqlens_q));
        Ok(Sequence { index, tokens, kv_len })
    }

    fn check_pages(&self, problem: &Checked, sequence: &Sequence) -> Result<()> {
        let table = ("page_table", self.page_table, problem.strides.page_table);
        let Some(pages) = Pages::of(problem.cache, table, sequence.index) else { return Ok(()) };
        let Some(count) = problem.indices else {
            let ranges = keys_read(problem, sequence.tokens.len(), sequence.kv_len);
            return ranges.into_iter().try_for_each(|keys| pages.check(keys));
        };
        sequence.queries(problem).try_for_each(|(token, position)| {
            let list = problem.list(self.indices, count, sequence.index, token);
            listed(Some(list), sequence.kv_len)
                .filter(|&key| is_visible(problem, position, key))
                .try_for_each(|key| pages.check(key..key + 1))
        })
    }

    fn check_compressed_pages(&self, problem: &Checked, sequence: &Sequence) -> Result<()> {
        let Some(pool) = problem.compressed else { return Ok(()) };
        let table = ("compressed_page_table", self.compressed_page_table, pool.page_table_stride());
        let Some(pages) = Pages::of(pool.cache, table, sequence.index) else { return Ok(()) };
        let complete = |position| pool.complete(position, sequence.kv_len);
        let mut queries = sequence.queries(problem);
        let Some(count) = pool.indices else {
            let last = queries.next_back();
            return pages.check(0..last.map_or(0, |(_, position)| complete(position)));
        };
        queries.try_for_each(|(token, position)| {
            let list = problem.list(self.compressed_indices, count, sequence.index, token);
            listed(Some(list), complete(position))
                .try_for_each(|entry| pages.check(entry..entry + 1))
        })
    }
}

/// A sequence whose offsets and length are in bounds.
pub(super) struct Sequence {
    pub(super) index: usize,
    /// Where its queries are on the token axis of Q.
    pub(super) tokens: Range<usize>,
    pub(super) kv_len: usize,
}

impl Sequence {
    /// The token and the position of each query.
    fn queries(&self, problem: &Checked) -> impl DoubleEndedIterator<Item = (usize, i64)> {
        let position = |query| problem.rules.position(query, self.tokens.len(), self.kv_len);
        self.tokens.clone().enumerate().map(move |(query, token)| (token, position(query)))
    }
}

/// One sequence's row of a page table.
struct Pages<'a> {
    argument: &'static str,
    sequence: usize,
    ids: &'a [i32],
    pages: usize,
    page_size: usize,
}

impl<'a> Pages<'a> {
    /// `None` unless the cache is paged and can hold a key.
    fn of(
        cache: Cache,
        (argument, table, stride): (&'static str, &'a [i32], usize),
        sequence: usize,
    ) -> Option<Self> {
        let Cache::Paged { pages, page_size, table_width: 1.. } = cache else { return None };
        Some(Self { argument, sequence, ids: &table[sequence * stride..], pages, page_size })
    }

    /// Names the first page of `keys` that is not in the pool.
    fn check(&self, keys: Range<usize>) -> Result<()> {
        let &Self { argument, sequence, ids, pages, page_size } = self;
        if keys.is_empty() {
            return Ok(());
        }
        (keys.start / page_size..keys.end.div_ceil(page_size)).try_for_each(|entry| {
            match usize::try_from(ids[entry]) {
                Ok(page) if page < pages => Ok(()),
                _ => Err(Error::BadPage { argument, sequence, entry, value: ids[entry], pages }),
            }
        })
    }
}

/// Offsets lie within `tokens`, never decrease, and are at most `bound` apart.
fn check_offsets(
    argument: &'static str,
    offsets: &[i32],
    tokens: usize,
    (bound_name, bound): (&str, usize),
) -> Result<()> {
    for (entry, &value) in offsets.iter().enumerate() {
        let previous = offsets[entry.saturating_sub(1)];
        let allowed = if value < 0 || value as usize > tokens {
            format!("from 0 to {tokens}, the number of packed tokens")
        } else if value < previous {
            format!("at least {previous}, the entry before it")
        } else if (value - previous) as usize > bound {
            format!("at most {}, since {bound_name} is {bound}", previous as usize + bound)
        } else {
            continue;
        };
        return Err(Error::BadOffset { argument, entry, value, allowed });
    }
    Ok(())
}

/// The keys that at least one of a sequence's queries sees: in the prefix, and around the queries.
///
/// Each query's window and chunk contain its own position, so those of neighbours leave no gap.
pub(super) fn keys_read(problem: &Checked, q_len: usize, kv_len: usize) -> [Range<usize>; 2] {
    let Some(last_query) = q_len.checked_sub(1) else { return [0..0, 0..0] };
    let [first, last] = [0, last_query].map(|query| problem.rules.position(query, q_len, kv_len));

    let right = problem.rules.right_edge();
    let right_edge = right.map_or(i64::MAX, |right| last + right as i64 + 1);
    let mut start = problem.rules.window_left.map_or(0, |left| first - left as i64);
    let mut end = right_edge;
    if let Some(chunk) = problem.rules.chunk.map(|chunk| chunk as i64) {
        start = start.max(first.div_euclid(chunk) * chunk);
        end = end.min((last.div_euclid(chunk) + 1) * chunk);
    }
    let clamp = |key: i64| key.clamp(0, kv_len as i64) as usize;
    [0..clamp(right_edge).min(problem.rules.prefix), clamp(start)..clamp(end)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Align, DType, Problem};

    fn paged() -> Problem {
        Problem::new(DType::F16, 1, 8, Cache::paged(5, 4, 3))
    }

    fn check_values(problem: &Checked, kv_lens: &[i32], page_table: &[i32]) -> Result<()> {
        Indices { kv_lens, page_table, ..Indices::default() }.check(problem)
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
                let ranges = keys_read(&problem, problem.q_len, kv_len);
                for key in 0..kv_len {
                    let seen = (0..problem.q_len).any(|query| {
                        is_visible(
                            &problem,
                            problem.rules.position(query, problem.q_len, kv_len),
                            key,
                        )
                    });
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
