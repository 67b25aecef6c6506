//! The definition of attention, for a few rows that share their keys.

use std::ops::Range;

use super::keys::{self, Key};
use super::precision::{Number, Precision, dot};
use super::reader::Reader;
use super::sequence::Sequence;
use super::softmax::Softmax;
use crate::Result;
use crate::fallible::try_filled;
use crate::problem::Checked;

/// More rows convert each key less often, and hold more scores at once.
const BLOCK_ROWS: usize = 16;

/// Some of the rows that read one KV head of one sequence. With lists, they are of one query.
pub(super) struct RowBlock {
    sequence: Sequence,
    kv_head: usize,
    /// Each is `query * group + head within the group`.
    rows: Range<usize>,
}

/// One row's result.
pub(super) struct RowOutput {
    pub(super) sequence: usize,
    /// Its index on the token axis of the output.
    pub(super) token: usize,
    pub(super) head: usize,
    pub(super) out: Vec<f64>,
    pub(super) softmax: Softmax,
    /// The root of the sum of the squares of an element's terms.
    pub(super) uncancelled_size: f64,
}

/// One query in one head, on its way to a result.
struct Row<S> {
    query: usize,
    head: usize,
    position: i64,
    range_end: i64,
    slope: f64,
    sink: f64,
    /// What is added to `q.k`.
    offset: f64,
    q: Vec<S>,
    /// One for each of the block's keys. Minus infinity for a hidden one.
    scores: Vec<f64>,
    sum: Vec<S>,
    sum_of_squares: f64,
}

impl RowBlock {
    /// The blocks of a problem, in some order, and then `None`. Those past the end of a short
    /// sequence are empty.
    pub(super) fn nth(problem: &Checked, reader: &Reader<'_>, index: usize) -> Option<Self> {
        let group = problem.shape.group_size();
        // A run is the rows that have the same lists, and no block spans two.
        let (runs, run_rows) = if problem.has_lists() {
            (reader.most_queries, group)
        } else {
            (1, reader.most_queries * group)
        };
        let run_blocks = run_rows.div_ceil(BLOCK_ROWS);
        let blocks = runs * run_blocks;
        let pair = index
            .checked_div(blocks)
            .filter(|pair| pair / problem.shape.kv_heads < problem.shape.batch)?;
        let sequence = reader.sequences[pair / problem.shape.kv_heads];
        let run_start = index % blocks / run_blocks * run_rows;
        let first = run_start + index % run_blocks * BLOCK_ROWS;
        let rows =
            first..(sequence.q_len * group).min(run_start + run_rows).min(first + BLOCK_ROWS);
        Some(Self { sequence, kv_head: pair % problem.shape.kv_heads, rows })
    }

    pub(super) fn attend<P: Precision>(
        &self,
        problem: &Checked,
        reader: &Reader<'_>,
    ) -> Result<Vec<RowOutput>> {
        if self.rows.is_empty() || !self.sequence.is_valid {
            return Ok(Vec::new());
        }
        let group = problem.shape.group_size();
        let queries = [self.rows.start, self.rows.end - 1].map(|row| row / group);
        let keys = keys::candidates(problem, reader, &self.sequence, queries);
        let key_count = keys.clone().count();
        let mut rows = (self.rows.clone())
            .map(|row| self.start_row(problem, reader, row, key_count))
            .collect::<Result<Vec<Row<P::Sum>>>>()?;
        self.score::<P>(problem, reader, keys.clone(), &mut rows);
        let softmaxes: Vec<_> = rows.iter().map(|row| Softmax::of(&row.scores, row.sink)).collect();
        self.sum_values::<P>(problem, reader, keys, &mut rows, &softmaxes);

        let finish = |(row, softmax): (Row<P::Sum>, Softmax)| RowOutput {
            sequence: self.sequence.index,
            token: self.sequence.first_query + row.query,
            head: row.head,
            out: row.sum.iter().map(|&sum| P::round(problem.dtype, sum.into()).into()).collect(),
            softmax,
            uncancelled_size: row.sum_of_squares.sqrt(),
        };
        Ok(rows.into_iter().zip(softmaxes).map(finish).collect())
    }

    fn start_row<S: Number>(
        &self,
        problem: &Checked,
        reader: &Reader<'_>,
        row: usize,
        key_count: usize,
    ) -> Result<Row<S>> {
        let (sequence, group) = (&self.sequence, problem.shape.group_size());
        let (query, head) = (row / group, self.kv_head * group + row % group);
        let position = problem.rules.position(query, sequence.q_len, sequence.kv_len);
        let mut q = vec![S::default(); problem.shape.head_dim];
        reader.read_query(sequence, query, head, &mut q);
        Ok(Row {
            query,
            head,
            position,
            range_end: reader.range_end(sequence, position),
            slope: reader.slope(sequence.index, head),
            sink: reader.sink(sequence.index, head),
            offset: reader.score_offset(sequence, query, head),
            q,
            scores: try_filled(f64::NEG_INFINITY, key_count)?,
            sum: vec![S::default(); problem.shape.value_dim],
            sum_of_squares: 0.0,
        })
    }

    fn score<'a, P: Precision>(
        &self,
        problem: &Checked,
        reader: &Reader<'_>,
        keys: impl Iterator<Item = Key<'a>>,
        rows: &mut [Row<P::Sum>],
    ) {
        let mut k = vec![P::Sum::default(); problem.shape.head_dim];
        for (column, key) in keys.enumerate() {
            let sees = |row: &Row<_>| {
                key.is_seen_from(problem, [row.position, row.range_end], self.sequence.kv_len)
            };
            if !rows.iter().any(sees) {
                continue;
            }
            reader.read_key(&self.sequence, key, self.kv_head, &mut k);
            for row in rows.iter_mut().filter(|row| sees(row)) {
                let (bias, distance) = match key {
                    Key::Token(token) => (
                        reader.bias(&self.sequence, row.head, row.query, token),
                        row.position.abs_diff(token as i64) as f64,
                    ),
                    Key::Entry(..) => (0.0, 0.0),
                };
                if bias == f64::NEG_INFINITY {
                    continue;
                }
                let scaled = reader.scale() * (dot::<P>(&row.q, &k) + row.offset);
                let score = cap(problem, scaled) + bias - row.slope * distance;
                row.scores[column] = P::round(problem.dtype, score).into();
            }
        }
    }

    fn sum_values<'a, P: Precision>(
        &self,
        problem: &Checked,
        reader: &Reader<'_>,
        keys: impl Iterator<Item = Key<'a>>,
        rows: &mut [Row<P::Sum>],
        softmaxes: &[Softmax],
    ) {
        let mut v = vec![P::Sum::default(); problem.shape.value_dim];
        for (column, key) in keys.enumerate() {
            if rows.iter().all(|row| row.scores[column] == f64::NEG_INFINITY) {
                continue;
            }
            reader.read_value(&self.sequence, key, self.kv_head, &mut v);
            let mean_square = dot::<P>(&v, &v) / problem.shape.value_dim as f64;
            for (row, softmax) in rows.iter_mut().zip(softmaxes) {
                if row.scores[column] == f64::NEG_INFINITY {
                    continue;
                }
                let weight = P::round(problem.dtype, softmax.weight(row.scores[column]));
                for (sum, &value) in row.sum.iter_mut().zip(&v) {
                    *sum = *sum + weight * value;
                }
                row.sum_of_squares += (weight * weight).into() * mean_square;
            }
        }
    }
}

fn cap(problem: &Checked, score: f64) -> f64 {
    problem
        .scores
        .softcap
        .map(f64::from)
        .map_or(score, |softcap| softcap * (score / softcap).tanh())
}
