//! The reference's tensors, and how it finds rows in them.

use super::precision::widen;
use crate::element::Kind;
use crate::problem::{Checked, Operand, ValueStrides};
use crate::{Cache, Element, HeadValues, Result};

/// The host slices that [`attention`](super::attention) reads. Each is laid out as its counterpart
/// in [`Tensors`](crate::Tensors).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Inputs<'a> {
    q: Source<'a>,
    k: Source<'a>,
    v: Source<'a>,
    kv_lens: Option<&'a [i32]>,
    page_table: Option<&'a [i32]>,
    sinks: Option<&'a [f32]>,
    alibi_slopes: Option<&'a [f32]>,
}

impl<'a> Inputs<'a> {
    /// The three tensors that every problem has, all of its type.
    pub fn new(q: &'a [impl Element], k: &'a [impl Element], v: &'a [impl Element]) -> Self {
        Self {
            q: Source::new(q),
            k: Source::new(k),
            v: Source::new(v),
            kv_lens: None,
            page_table: None,
            sinks: None,
            alibi_slopes: None,
        }
    }

    /// Gives the number of keys in each sequence.
    pub fn kv_lens(self, kv_lens: &'a [i32]) -> Self {
        Self { kv_lens: Some(kv_lens), ..self }
    }

    /// Gives the page ids of a paged cache.
    pub fn page_table(self, page_table: &'a [i32]) -> Self {
        Self { page_table: Some(page_table), ..self }
    }

    /// Gives the sinks that the problem declares.
    pub fn sinks(self, sinks: &'a [f32]) -> Self {
        Self { sinks: Some(sinks), ..self }
    }

    /// Gives the ALiBi slopes that the problem declares.
    pub fn alibi_slopes(self, alibi_slopes: &'a [f32]) -> Self {
        Self { alibi_slopes: Some(alibi_slopes), ..self }
    }
}

/// A host slice of any element type, not yet compared with the problem's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source<'a> {
    kind: Kind,
    len: usize,
    bits: &'a [u16],
}

impl<'a> Source<'a> {
    pub(crate) fn new<T: Element>(elements: &'a [T]) -> Self {
        Self { kind: T::KIND, len: elements.len(), bits: bytemuck::cast_slice(elements) }
    }

    /// The bits of each element, if type and size are what `operand` asks.
    pub(crate) fn checked(self, operand: &Operand) -> Result<&'a [u16]> {
        operand.check_given(self.kind, self.len)?;
        Ok(self.bits)
    }
}

/// Inputs that fit their problem, so that no index is out of range. An absent tensor is empty.
pub(super) struct Operands<'a> {
    problem: &'a Checked,
    q: &'a [u16],
    k: &'a [u16],
    v: &'a [u16],
    kv_lens: &'a [i32],
    page_table: &'a [i32],
    sinks: &'a [f32],
    alibi_slopes: &'a [f32],
}

impl<'a> Operands<'a> {
    pub(super) fn new(problem: &'a Checked, inputs: &Inputs<'a>) -> Result<Self> {
        fn optional<'a, T: Element>(operand: &Operand, given: Option<&'a [T]>) -> Result<&'a [T]> {
            match given {
                Some(values) => operand.check_given(T::KIND, values.len()).map(|()| values),
                None => operand.check_presence(false).map(|()| &[][..]),
            }
        }
        let wanted = problem.operands();
        Ok(Self {
            problem,
            q: inputs.q.checked(&wanted.q)?,
            k: inputs.k.checked(&wanted.k)?,
            v: inputs.v.checked(&wanted.v)?,
            kv_lens: optional(&wanted.kv_lens, inputs.kv_lens)?,
            page_table: optional(&wanted.page_table, inputs.page_table)?,
            sinks: optional(&wanted.sinks, inputs.sinks)?,
            alibi_slopes: optional(&wanted.alibi_slopes, inputs.alibi_slopes)?,
        })
    }

    pub(super) fn kv_len(&self, sequence: usize) -> usize {
        let max_len = self.problem.max_len;
        self.kv_lens.get(sequence).map_or(max_len, |&len| (len.max(0) as usize).min(max_len))
    }

    pub(super) fn sink(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(self.problem.sinks, self.sinks, sequence, head).unwrap_or(f64::NEG_INFINITY)
    }

    pub(super) fn slope(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(self.problem.alibi_slopes, self.alibi_slopes, sequence, head).unwrap_or(0.0)
    }

    pub(super) fn read_query<S: From<f32>>(
        &self,
        sequence: usize,
        query: usize,
        head: usize,
        row: &mut [S],
    ) {
        self.read(self.q, Some(self.problem.q_strides.offset(sequence, query, head)), 1, row);
    }

    pub(super) fn read_key<S: From<f32>>(
        &self,
        sequence: usize,
        key: usize,
        kv_head: usize,
        row: &mut [S],
    ) {
        let strides = self.problem.k_strides;
        let start =
            self.slot(sequence, key).map(|(outer, token)| strides.offset(outer, token, kv_head));
        self.read(self.k, start, 1, row);
    }

    pub(super) fn read_value<S: From<f32>>(
        &self,
        sequence: usize,
        key: usize,
        kv_head: usize,
        row: &mut [S],
    ) {
        match self.problem.v_strides {
            ValueStrides::Rows(strides) => {
                let slot = self.slot(sequence, key);
                let start = slot.map(|(outer, token)| strides.offset(outer, token, kv_head));
                self.read(self.v, start, 1, row);
            }
            ValueStrides::Transposed(strides) => {
                let start = sequence * strides.batch + kv_head * strides.head + key;
                self.read(self.v, Some(start), strides.dim, row);
            }
        }
    }

    /// The batch-or-page and token index of a key, unless its page is outside the pool.
    fn slot(&self, sequence: usize, key: usize) -> Option<(usize, usize)> {
        match self.problem.cache {
            Cache::Dense { .. } => Some((sequence, key)),
            Cache::Paged { pages, page_size, .. } => {
                let entry = sequence * self.problem.page_table_stride + key / page_size;
                let page = usize::try_from(self.page_table[entry]).ok()?;
                (page < pages).then_some((page, key % page_size))
            }
        }
    }

    /// Fills `row` from `start` on, or with zeros if there is no start.
    fn read<S: From<f32>>(&self, tensor: &[u16], start: Option<usize>, step: usize, row: &mut [S]) {
        let Some(start) = start else { return row.fill_with(|| S::from(0.0)) };
        for (index, element) in row.iter_mut().enumerate() {
            *element = widen(self.problem.dtype, tensor[start + index * step]).into();
        }
    }

    fn head_value(
        &self,
        shape: Option<HeadValues>,
        values: &[f32],
        sequence: usize,
        head: usize,
    ) -> Option<f64> {
        let index = match shape? {
            HeadValues::PerHead => head,
            HeadValues::PerSequenceAndHead => sequence * self.problem.heads + head,
        };
        Some(values[index].into())
    }
}
