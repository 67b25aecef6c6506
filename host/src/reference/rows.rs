//! The definition of attention, for a few rows that share their keys.

use std::ops::Range;

use super::inputs::Operands;
use super::precision::{Precision, dot};
use crate::Result;
use crate::error::try_filled;
use crate::problem::Checked;

/// More rows widen each key less often, and hold more scores at once.
const BLOCK_ROWS: usize = 8;

/// Some of the rows that read one KV head of one sequence.
pub(super) struct RowBlock {
    sequence: usize,
    kv_head: usize,
    /// Each is `query * group + head within the group`.
    rows: Range<usize>,
}

/// One row's result.
pub(super) struct RowOutput {
    /// Its place in the LSE.
    pub(super) index: usize,
    pub(super) out: Vec<f64>,
    pub(super) lse: f64,
    /// The root of the sum of the squares of an element's terms.
    pub(super) uncancelled_size: f64,
}

/// One query in one head, on its way to a result.
struct Row<S> {
    index: usize,
    position: i64,
    slope: f64,
    sink: f64,
    query: Vec<S>,
    /// Minus infinity for a hidden key.
    scores: Vec<f64>,
    sum: Vec<S>,
    sum_of_squares: f64,
}

impl RowBlock {
    /// The blocks of a problem, in some order, and then `None`.
    pub(super) fn nth(problem: &Checked, index: usize) -> Option<Self> {
        let rows = problem.q_len * (problem.heads / problem.kv_heads);
        let blocks = rows.div_ceil(BLOCK_ROWS);
        let pair = index.checked_div(blocks)?;
        let first = index % blocks * BLOCK_ROWS;
        let (sequence, kv_head) = (pair / problem.kv_heads, pair % problem.kv_heads);
        let rows = first..rows.min(first + BLOCK_ROWS);
        (sequence < problem.batch).then_some(Self { sequence, kv_head, rows })
    }

    pub(super) fn attend<P: Precision>(
        &self,
        problem: &Checked,
        operands: &Operands<'_>,
    ) -> Result<Vec<RowOutput>> {
        let kv_len = operands.kv_len(self.sequence);
        let mut rows = (self.rows.clone())
            .map(|row| self.start_row(problem, operands, row, kv_len))
            .collect::<Result<Vec<Row<P::Sum>>>>()?;
        let seen = |rows: &[Row<P::Sum>], key| {
            rows.iter().any(|row| is_visible(problem, row.position, key))
        };

        let mut k = vec![P::Sum::default(); problem.head_dim];
        for key in 0..kv_len {
            if !seen(&rows, key) {
                continue;
            }
            operands.read_key(self.sequence, key, self.kv_head, &mut k);
            for row in rows.iter_mut().filter(|row| is_visible(problem, row.position, key)) {
                let scaled = f64::from(problem.scale) * dot::<P>(&row.query, &k);
                let distance = row.position.abs_diff(key as i64) as f64;
                let score = cap(problem, scaled) - row.slope * distance;
                row.scores[key] = P::round(problem.dtype, score).into();
            }
        }

        let softmaxes: Vec<_> = rows.iter().map(|row| Softmax::of(&row.scores, row.sink)).collect();
        let mut v = vec![P::Sum::default(); problem.value_dim];
        for key in 0..kv_len {
            if !seen(&rows, key) {
                continue;
            }
            operands.read_value(self.sequence, key, self.kv_head, &mut v);
            let mean_square = dot::<P>(&v, &v) / problem.value_dim as f64;
            for (row, softmax) in rows.iter_mut().zip(&softmaxes) {
                if row.scores[key] == f64::NEG_INFINITY {
                    continue;
                }
                let weight = P::round(problem.dtype, softmax.weight(row.scores[key]));
                for (sum, &value) in row.sum.iter_mut().zip(&v) {
                    *sum = *sum + weight * value;
                }
                row.sum_of_squares += (weight * weight).into() * mean_square;
            }
        }

        let finish = |(row, softmax): (Row<P::Sum>, Softmax)| RowOutput {
            index: row.index,
            out: row.sum.iter().map(|&sum| P::round(problem.dtype, sum.into()).into()).collect(),
            lse: softmax.lse(),
            uncancelled_size: row.sum_of_squares.sqrt(),
        };
        Ok(rows.into_iter().zip(softmaxes).map(finish).collect())
    }

    fn start_row<S: Copy + Default + From<f32>>(
        &self,
        problem: &Checked,
        operands: &Operands<'_>,
        row: usize,
        kv_len: usize,
    ) -> Result<Row<S>> {
        let group = problem.heads / problem.kv_heads;
        let (token, head) = (row / group, self.kv_head * group + row % group);
        let mut query = vec![S::default(); problem.head_dim];
        operands.read_query(self.sequence, token, head, &mut query);
        Ok(Row {
            index: problem.lse_strides.offset(self.sequence, token, head),
            position: problem.position(token, kv_len),
            slope: operands.slope(self.sequence, head),
            sink: operands.sink(self.sequence, head),
            query,
            scores: try_filled(f64::NEG_INFINITY, kv_len)?,
            sum: vec![S::default(); problem.value_dim],
            sum_of_squares: 0.0,
        })
    }
}

/// Whether the query at `position` sees a key that is within its sequence's length.
pub(crate) fn is_visible(problem: &Checked, position: i64, key: usize) -> bool {
    let in_prefix = key < problem.prefix;
    let key = key as i64;
    let causal = !problem.causal || key <= position;
    let right = problem.window_right.is_none_or(|right| key <= position + right as i64);
    let left = problem.window_left.is_none_or(|left| key >= position - left as i64);
    let chunk = (problem.chunk)
        .is_none_or(|chunk| key.div_euclid(chunk as i64) == position.div_euclid(chunk as i64));
    causal && right && (in_prefix || (left && chunk))
}

fn cap(problem: &Checked, score: f64) -> f64 {
    problem.softcap.map(f64::from).map_or(score, |softcap| softcap * (score / softcap).tanh())
}

/// The two parts of a log-sum-exp. Added together, a huge maximum would swallow the total.
struct Softmax {
    max: f64,
    total: f64,
}

impl Softmax {
    fn of(scores: &[f64], sink: f64) -> Self {
        let terms = || scores.iter().chain([&sink]).filter(|&&score| score != f64::NEG_INFINITY);
        let max = terms().fold(f64::NEG_INFINITY, |max, &score| max.max(score));
        Self { max, total: terms().map(|score| (score - max).exp()).sum() }
    }

    fn weight(&self, score: f64) -> f64 {
        (score - self.max).exp() / self.total
    }

    fn lse(&self) -> f64 {
        self.max + self.total.ln()
    }
}
