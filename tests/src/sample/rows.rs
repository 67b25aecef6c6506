//! The rows of Q, K and V by their positions, as the values that they stand for.

use fmha::Cache;

use super::{HostTensor, Sample, widen};
use crate::case::{Case, Part};

/// A sequence, a token in it, and a head of the tensor.
pub type Position = [usize; 3];

/// The rows that a run may read.
pub fn positions(case: &Case, part: Part) -> impl Iterator<Item = Position> {
    let heads = if part == Part::Q { case.heads() } else { case.kv_heads };
    (0..case.lengths.len()).flat_map(move |sequence| {
        let tokens = case.tokens(part, sequence).keys();
        tokens.flat_map(move |token| (0..heads).map(move |head| [sequence, token, head]))
    })
}

impl Sample {
    /// Gives each element that a run may read the value nearest to `value(position, column)`.
    pub fn rewrite(&mut self, case: &Case, part: Part, value: impl Fn(Position, usize) -> f32) {
        self.change(case, part, |at, column, _| value(at, column));
    }

    /// The same, from the value that it had.
    pub fn change(&mut self, case: &Case, part: Part, new: impl Fn(Position, usize, f32) -> f32) {
        for at in positions(case, part) {
            let old = self.read(case, part, at).enumerate();
            let row: Vec<_> = old.map(|(column, old)| new(at, column, old)).collect();
            self.write(case, part, at, row.into_iter());
        }
    }

    /// A row, times its scale.
    pub fn read(&self, case: &Case, part: Part, at: Position) -> impl Iterator<Item = f32> {
        let tensor = match (part, &self.v) {
            (Part::Q, _) => &self.q,
            (Part::V, Some(v)) => v,
            _ => &self.k,
        };
        let ((start, step), scale) = (self.locate(part, at), self.scale_of(case, part, at));
        let element = move |column| tensor.elements()[start + column * step];
        (0..case.dim(part)).map(move |column| widen(case.dtype_of(part), element(column)) * scale)
    }

    /// Does nothing to a V that lies in K.
    pub(super) fn write(
        &mut self,
        case: &Case,
        part: Part,
        at: Position,
        row: impl Iterator<Item = f32>,
    ) {
        let ((start, step), scale) = (self.locate(part, at), self.scale_of(case, part, at));
        if let Some(tensor) = self.tensor_mut(part) {
            tensor.write_row(start, step, case.dtype_of(part), row.map(|value| value / scale));
        }
    }

    /// The sequence that holds a query, or zero if they are packed, and its token there.
    pub fn query_slot(&self, sequence: usize, query: usize) -> (usize, usize) {
        match &self.cu_seqlens_q {
            Some(starts) => (0, starts[sequence] as usize + query),
            None => (sequence, query),
        }
    }

    fn tensor_mut(&mut self, part: Part) -> Option<&mut HostTensor> {
        match part {
            Part::Q => Some(&mut self.q),
            Part::K => Some(&mut self.k),
            Part::V => self.v.as_mut(),
        }
    }

    /// Where a row starts, and the step between its elements.
    fn locate(&self, part: Part, [sequence, token, head]: Position) -> (usize, usize) {
        let problem = &self.problem;
        let (outer, token) = match part {
            Part::Q => self.query_slot(sequence, token),
            _ => self.key_slot(sequence, token),
        };
        let strides = match (part, problem.v_transposed_strides()) {
            (Part::Q, _) => problem.q_strides(),
            (Part::K, _) => problem.k_strides(),
            (Part::V, Some(v)) => return (outer * v.batch + head * v.head + token, v.dim),
            (Part::V, None) => problem.v_strides().unwrap_or(problem.k_strides()),
        };
        (strides.offset(outer, token, head), 1)
    }

    /// The sequence or page that holds a key, and its place there.
    pub fn key_slot(&self, sequence: usize, key: usize) -> (usize, usize) {
        if let Some(starts) = &self.cu_seqlens_k {
            return (0, starts[sequence] as usize + key);
        }
        match (self.problem.cache(), &self.page_table, self.problem.page_table_stride()) {
            (Cache::Paged { page_size, .. }, Some(table), Some(stride)) => {
                (table[sequence * stride + key / page_size] as usize, key % page_size)
            }
            _ => (sequence, key),
        }
    }
}
