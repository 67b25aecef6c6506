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
}

/// The last query to claim each packed token, if any does. Empty if queries are not packed.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Owners(Vec<Option<Owner>>);

/// A row of an output that belongs to a sequence.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnedRow {
    pub(crate) sequence: usize,
    pub(crate) query: usize,
    /// Its index on the token axis: `query`, unless queries are packed.
    pub(crate) token: usize,
    pub(crate) head: usize,
}

impl Owners {
    /// Also marks the sequences that share a token as not valid.
    pub(super) fn claim(problem: &Checked, reader: &mut Reader<'_>) -> Result<Self> {
        let Some(tokens) = problem.shape.packed_queries else { return Ok(Self::default()) };
        let mut owners = try_filled(None, tokens)?;
        for index in 0..reader.sequences.len() {
            let sequence = reader.sequences[index];
            let claimed = &mut owners[sequence.first_query..][..sequence.q_len];
            for (query, owner) in claimed.iter_mut().enumerate() {
                if let Some(earlier) = owner.replace(Owner { sequence: index, query }) {
                    reader.sequences[earlier.sequence].is_valid = false;
                    reader.sequences[index].is_valid = false;
                }
            }
        }
        Ok(Self(owners))
    }

    pub(crate) fn rows(&self, problem: &Checked) -> impl Iterator<Item = OwnedRow> {
        (0..problem.sizes.lse).filter_map(|index| {
            let (token, head) = (index / problem.shape.heads, index % problem.shape.heads);
            if problem.shape.packed_queries.is_none() {
                let (sequence, query) = (token / problem.q_len, token % problem.q_len);
                return Some(OwnedRow { sequence, query, token: query, head });
            }
            let Owner { sequence, query } = self.0[token]?;
            Some(OwnedRow { sequence, query, token, head })
        })
    }
}
