//! Which sequence each row of an output belongs to.

use super::reader::Reader;
use crate::Result;
use crate::fallible::try_filled;
use crate::problem::Checked;

/// A query, as the owner of a packed token.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Owner {
    sequence: usize,
    query: usize,
    /// Whether an earlier sequence claims the token too. Kernels may then write either's result.
    contested: bool,
}

/// The last query to claim each packed token, if any does. Empty if queries are not packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Owners(Vec<Option<Owner>>);

/// A row of an output that has exactly one right answer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnedRow {
    pub(crate) sequence: usize,
    pub(crate) query: usize,
    /// Its index on the token axis: `query`, unless queries are packed.
    pub(crate) token: usize,
    pub(crate) head: usize,
}

impl Owners {
    pub(super) fn of(problem: &Checked, reader: &Reader<'_>) -> Result<Self> {
        let Some(tokens) = problem.packed_queries else { return Ok(Self::default()) };
        let mut owners = try_filled(None, tokens)?;
        for sequence in (0..problem.batch).map(|index| reader.sequence(index)) {
            let claimed = &mut owners[sequence.first_query..][..sequence.q_len];
            for (query, owner) in claimed.iter_mut().enumerate() {
                *owner =
                    Some(Owner { sequence: sequence.index, query, contested: owner.is_some() });
            }
        }
        Ok(Self(owners))
    }

    /// Whether a later sequence takes this one's token, so that the result is the same every time.
    pub(super) fn is_taken_from(&self, sequence: usize, token: usize) -> bool {
        matches!(self.0.get(token), Some(Some(owner)) if owner.sequence != sequence)
    }

    pub(crate) fn rows(&self, problem: &Checked) -> impl Iterator<Item = OwnedRow> {
        (0..problem.sizes.lse).filter_map(|index| {
            let (token, head) = (index / problem.heads, index % problem.heads);
            if problem.packed_queries.is_none() {
                let (sequence, query) = (token / problem.q_len, token % problem.q_len);
                return Some(OwnedRow { sequence, query, token: query, head });
            }
            let Owner { sequence, query, contested } = self.0[token]?;
            (!contested).then_some(OwnedRow { sequence, query, token, head })
        })
    }
}
