//! Which input cannot be honoured, and so gives NaN.

use super::keys::{self, Key};
use super::reader::Reader;
use super::scales::Scaled;
use super::sequence::Sequence;
use crate::problem::{CacheFormat, Checked};

/// Whether every page that holds a key which the rules show to some query of a sequence is in its pool.
/// Keys that are read through a list are left to [`row_is_valid`].
pub(super) fn has_its_pages(problem: &Checked, reader: &Reader<'_>, sequence: &Sequence) -> bool {
    let Some(last) = sequence.q_len.checked_sub(1) else { return true };
    let mut keys = keys::candidates(problem, reader, sequence, [0, last]);
    keys.all(|key| key.is_listed(problem) || reader.has_page(sequence, key))
}

/// Whether a row's scales and the lengths of its lists are in range, and the keys that its query lists have their pages.
pub(super) fn row_is_valid(
    problem: &Checked,
    reader: &Reader<'_>,
    sequence: &Sequence,
    [query, head]: [usize; 2],
) -> bool {
    let (kv_head, kv_len) = (head / problem.shape.group_size(), sequence.kv_len);
    let is_good = |tensor, head, token| {
        let factor = reader.factor(tensor, sequence, head, token);
        factor > 0.0 && factor.is_finite()
    };
    let has_good_factors =
        |token| [Scaled::K, Scaled::V].iter().all(|&it| is_good(it, kv_head, token));
    let has_blocks = matches!(problem.format, CacheFormat::Sage { .. });
    let position = problem.rules.position(query, sequence.q_len, kv_len);
    let range_end = reader.range_end(sequence, position);
    let mut seen = keys::candidates(problem, reader, sequence, [query, query])
        .filter(|key| key.is_seen_from(problem, [position, range_end], kv_len));
    reader.scale().is_finite()
        && reader.lists(sequence, query).is_ok()
        && reader.score_offset(sequence, query, head).is_finite()
        && is_good(Scaled::Q, head, query)
        && match has_blocks {
            true => seen.all(|(Key::Token(token) | Key::Entry(_, token))| has_good_factors(token)),
            false => {
                has_good_factors(0)
                    && (!problem.has_lists() || seen.all(|key| reader.has_page(sequence, key)))
            }
        }
}
