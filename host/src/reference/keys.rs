//! Which keys a query reads.

use std::ops::Range;

use super::reader::Reader;
use super::sequence::Sequence;
use crate::problem::{Checked, CheckedCompressed};
use crate::{Error, Result};

/// One term of a softmax.
#[derive(Clone, Copy)]
pub(super) enum Key<'a> {
    /// A key of the main cache, by its position.
    Token(usize),
    /// An entry of the compressed pool.
    Entry(&'a CheckedCompressed, usize),
}

impl Key<'_> {
    /// Whether its part of the keys is read through lists.
    pub(super) fn is_listed(self, problem: &Checked) -> bool {
        match self {
            Self::Token(_) => problem.indices.is_some(),
            Self::Entry(pool, _) => pool.indices.is_some(),
        }
    }

    /// Whether the query at `position`, with this end to its ranges, sees it, leaving aside the bias and the masks.
    pub(super) fn is_seen_from(
        self,
        problem: &Checked,
        [position, range_end]: [i64; 2],
        kv_len: usize,
    ) -> bool {
        match self {
            Self::Token(token) => is_visible(problem, position, range_end, token),
            Self::Entry(pool, entry) => entry < pool.complete(position, kv_len),
        }
    }
}

/// A bound on the number of a query's [`candidates`].
pub(super) fn most(problem: &Checked) -> usize {
    let entries = problem.compressed.map_or(0, |pool| pool.indices.unwrap_or(pool.cache.max_len()));
    problem.indices.unwrap_or(problem.max_len) + entries
}

/// Every key and entry that is seen from the first to the last of `queries`, each as often as it is
/// listed, and perhaps others. The lists are those of the first.
pub(super) fn candidates<'a>(
    problem: &'a Checked,
    reader: &Reader<'a>,
    sequence: &Sequence,
    queries: [usize; 2],
) -> impl Iterator<Item = Key<'a>> + Clone + use<'a> {
    // A query whose list has a bad length gets NaN, whatever it reads.
    let [token_list, entry_list] = reader.lists(sequence, queries[0]).unwrap_or([Some(&[]); 2]);
    let kv_len = sequence.kv_len;
    let [first, last] = queries.map(|query| problem.rules.position(query, sequence.q_len, kv_len));
    let [prefix, run] = match problem.indices {
        Some(_) => [0..0, 0..0],
        None => reach(problem, [first, last], reader.range_end(sequence, last), kv_len),
    };
    let named = listed(Some(token_list.unwrap_or_default()), kv_len);
    let entries = problem.compressed.iter().flat_map(move |pool| {
        listed(entry_list.filter(|_| pool.indices.is_some()), pool.complete(last, kv_len))
            .map(move |entry| Key::Entry(pool, entry))
    });
    prefix.chain(run).chain(named).map(Key::Token).chain(entries)
}

/// The keys that [`is_visible`] shows to some query at `first` to `last`: part of the prefix, then a run
/// after it. Each query's window and chunk hold its own position, so those of neighbours leave no gap.
/// No range of theirs reaches past the `range_end` of the last.
pub(crate) fn reach(
    problem: &Checked,
    [first, last]: [i64; 2],
    range_end: i64,
    kv_len: usize,
) -> [Range<usize>; 2] {
    let right_end = problem.rules.right_edge().map_or(i64::MAX, |right| last + right as i64 + 1);
    let right_end = right_end.max(range_end);
    let mut start = problem.rules.window_left.map_or(0, |left| first - left as i64);
    let mut end = right_end;
    if let Some(chunk) = problem.rules.chunk.map(|chunk| chunk as i64) {
        start = start.max(first.div_euclid(chunk) * chunk);
        end = end.min((last.div_euclid(chunk) + 1) * chunk);
    }
    let clamp = |key: i64| key.clamp(0, kv_len as i64) as usize;
    [
        0..clamp(right_end).min(problem.rules.prefix),
        clamp(start).max(problem.rules.prefix)..clamp(end),
    ]
}

/// The part that counts of a query's list of keys, and of its list of compressed entries, where the problem has
/// them. `lists` and `lens` are the tensors of both. A bad length is refused.
pub(crate) fn lists_of<'a>(
    problem: &Checked,
    lists: [&'a [i32]; 2],
    lens: [&[i32]; 2],
    sequence: usize,
    token: usize,
) -> Result<[Option<&'a [i32]>; 2]> {
    let of = |index: usize, argument, count: Option<usize>, shape| {
        let Some(count) = count else { return Ok(None) };
        let list = problem.list(lists[index], count, sequence, token);
        let Some(shape) = shape else { return Ok(Some(list)) };
        let entry = problem.list_len_entry(shape, sequence, token);
        let value = lens[index][entry];
        let counted = usize::try_from(value).ok().and_then(|len| list.get(..len));
        counted.map(Some).ok_or_else(|| Error::BadOffset {
            argument,
            entry,
            value,
            allowed: format!("from 0 to {count}"),
        })
    };
    let (count, shape) =
        problem.compressed.map_or((None, None), |pool| (pool.indices, pool.index_lens));
    Ok([
        of(0, "index_lens", problem.indices, problem.index_lens)?,
        of(1, "compressed_index_lens", count, shape)?,
    ])
}

/// What a list names of `0..len`, in its order and with its duplicates. With no list, all of it.
pub(crate) fn listed(list: Option<&[i32]>, len: usize) -> impl Iterator<Item = usize> + Clone {
    let unlisted = if list.is_none() { 0..len } else { 0..0 };
    let named = list.unwrap_or_default().iter().filter_map(|&index| usize::try_from(index).ok());
    unlisted.chain(named.filter(move |&index| index < len))
}

/// Whether the causal, window and chunk rules let the query at `position` see a key. `range_end` is the furthest
/// end of the ranges that it is in, or zero.
pub(crate) fn is_visible(problem: &Checked, position: i64, range_end: i64, key: usize) -> bool {
    let in_prefix = key < problem.rules.prefix;
    let key = key as i64;
    let causal = !problem.rules.causal || key <= position;
    let right = problem.rules.window_right.is_none_or(|right| key <= position + right as i64);
    let left = problem.rules.window_left.is_none_or(|left| key >= position - left as i64);
    let chunk = (problem.rules.chunk)
        .is_none_or(|chunk| key.div_euclid(chunk as i64) == position.div_euclid(chunk as i64));
    ((causal && right) || key < range_end) && (in_prefix || (left && chunk))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cache, DType, Problem};

    const KEYS: usize = 9;

    fn every_rule_combination() -> impl Iterator<Item = Problem> {
        let edges = [None, Some(0), Some(2)];
        (0..3 * 3 * 2 * 3 * 4).map(move |case| {
            let problem = Problem::new(DType::F16, 1, 8, Cache::dense(KEYS))
                .with_window(edges[case % 3], edges[case / 3 % 3])
                .with_causal(case / 9 % 2 == 1)
                .with_prefix([0, 2, KEYS][case / 18 % 3]);
            match case / 54 {
                0 => problem,
                chunk => problem.with_chunk(chunk),
            }
        })
    }

    /// No fewer keeps the reference right, and no more keeps a window's time linear.
    #[test]
    fn the_reach_is_exactly_the_keys_that_some_query_sees() {
        for problem in every_rule_combination() {
            let problem = &Checked::new(&problem).unwrap();
            for (first, last) in
                (-4..12).flat_map(|first| (first..12).map(move |last| (first, last)))
            {
                for kv_len in [0, 1, KEYS] {
                    let is_seen =
                        |&key: &usize| (first..=last).any(|at| is_visible(problem, at, 0, key));
                    let reached = reach(problem, [first, last], 0, kv_len).into_iter().flatten();
                    assert!(
                        reached.eq((0..kv_len).filter(is_seen)),
                        "{first} to {last}: {problem:?}"
                    );
                }
            }
        }
    }
}
