//! Which sequence each row of an output belongs to.

use super::reader::Reader;
use super::validity;
use crate::Result;
use crate::fallible::try_filled;
use crate::problem::Checked;

/// A row of an [`Output`](super::Output) that belongs to a sequence.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// The sequence's index in the batch.
    pub sequence: usize,
    /// The query's index in the sequence.
    pub query: usize,
    /// Its index on the token axis: `query`, unless queries are packed.
    pub token: usize,
    /// The query head.
    pub head: usize,
    /// Whether the row is NaN because its input cannot be honoured.
    pub is_refused: bool,
}

/// The rows that have an owner: of a packed token, the last query to claim it. Sequences that share a
/// token are marked as not valid.
pub(super) fn claim(problem: &Checked, reader: &mut Reader<'_>) -> Result<Vec<Row>> {
    let (heads, is_packed) = (problem.shape.heads, problem.shape.packed_queries.is_some());
    let mut owners = try_filled(None, problem.sizes.lse / heads)?;
    for index in 0..reader.sequences.len() {
        let sequence = reader.sequences[index];
        let first = if is_packed { sequence.first_query } else { index * problem.q_len };
        for (query, owner) in owners[first..][..sequence.q_len].iter_mut().enumerate() {
            if let Some((earlier, _)) = owner.replace((index, query)) {
                reader.sequences[earlier].is_valid = false;
                reader.sequences[index].is_valid = false;
            }
        }
    }
    let mut rows = try_filled(Row::default(), problem.sizes.lse)?;
    rows.clear();
    for (sequence, query) in owners.into_iter().flatten() {
        let own = &reader.sequences[sequence];
        rows.extend((0..heads).map(|head| {
            let is_valid =
                own.is_valid && validity::row_is_valid(problem, reader, own, [query, head]);
            Row { sequence, query, token: own.first_query + query, head, is_refused: !is_valid }
        }));
    }
    Ok(rows)
}
