//! How the reference finds sequences, rows and single values in its tensors.

use super::keys::Key;
use super::precision::Number;
use super::scales::Scaled;
use super::{Elements, Inputs};
use crate::problem::{Checked, Role, ValueStrides};
use crate::{BiasType, Cache, HeadValues, Result};

/// Inputs that fit their problem, so that no index is out of range. An absent tensor is empty.
pub(super) struct Reader<'a> {
    problem: &'a Checked,
    q: Elements<'a>,
    k: Elements<'a>,
    v: Elements<'a>,
    kv_lens: &'a [i32],
    page_table: &'a [i32],
    cu_seqlens_q: &'a [i32],
    cu_seqlens_k: &'a [i32],
    indices: &'a [i32],
    compressed_k: Elements<'a>,
    compressed_page_table: &'a [i32],
    compressed_indices: &'a [i32],
    bias: Bias<'a>,
    mask: &'a [u32],
    scale: &'a [f32],
    sinks: &'a [f32],
    alibi_slopes: &'a [f32],
    /// On Q, K and V.
    factors: [&'a [f32]; 3],
    score_offsets: &'a [f32],
}

enum Bias<'a> {
    F32(&'a [f32]),
    Input(Elements<'a>),
}

/// Where one sequence is, with its lengths clamped. Only packed tokens start anywhere but at 0.
#[derive(Clone, Copy)]
pub(super) struct Sequence {
    pub(super) index: usize,
    pub(super) first_query: usize,
    pub(super) q_len: usize,
    first_key: usize,
    pub(super) kv_len: usize,
}

impl Sequence {
    /// The batch-or-page and token index of one of its keys, unless the page is outside the pool.
    fn slot(
        &self,
        cache: Cache,
        (page_table, table_stride): (&[i32], usize),
        key: usize,
    ) -> Option<(usize, usize)> {
        match cache {
            Cache::Dense { .. } => Some((self.index, key)),
            Cache::Packed { .. } => Some((0, self.first_key + key)),
            Cache::Paged { pages, page_size, .. } => {
                let entry = self.index * table_stride + key / page_size;
                let page = usize::try_from(page_table[entry]).ok()?;
                (page < pages).then_some((page, key % page_size))
            }
        }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(problem: &'a Checked, inputs: &Inputs<'a>) -> Result<Self> {
        Ok(Self {
            problem,
            q: inputs.elements(problem, Role::Q, problem.dtype)?,
            k: inputs.elements(problem, Role::K, problem.k_dtype)?,
            v: inputs.elements(problem, Role::V, problem.v_dtype)?,
            kv_lens: inputs.checked(problem, Role::KvLens)?,
            page_table: inputs.checked(problem, Role::PageTable)?,
            cu_seqlens_q: inputs.checked(problem, Role::CuSeqlensQ)?,
            cu_seqlens_k: inputs.checked(problem, Role::CuSeqlensK)?,
            indices: inputs.checked(problem, Role::Indices)?,
            compressed_k: inputs.elements(problem, Role::CompressedK, problem.k_dtype)?,
            compressed_page_table: inputs.checked(problem, Role::CompressedPageTable)?,
            compressed_indices: inputs.checked(problem, Role::CompressedIndices)?,
            bias: match problem.bias {
                Some((BiasType::Output, _)) => {
                    Bias::Input(inputs.elements(problem, Role::Bias, problem.out_dtype)?)
                }
                Some((BiasType::F32, _)) | None => Bias::F32(inputs.checked(problem, Role::Bias)?),
            },
            mask: inputs.checked(problem, Role::Mask)?,
            scale: inputs.checked(problem, Role::Scale)?,
            sinks: inputs.checked(problem, Role::Sinks)?,
            alibi_slopes: inputs.checked(problem, Role::AlibiSlopes)?,
            factors: [
                inputs.checked(problem, Role::QScale)?,
                inputs.checked(problem, Role::KScale)?,
                inputs.checked(problem, Role::VScale)?,
            ],
            score_offsets: inputs.checked(problem, Role::ScoreOffsets)?,
        })
    }

    pub(super) fn sequence(&self, index: usize) -> Sequence {
        let &Checked { q_len, max_len, .. } = self.problem;
        let (first_query, q_len) = match self.problem.packed_queries {
            Some(tokens) => packed_span(&self.cu_seqlens_q[index..], tokens, q_len),
            None => (0, q_len),
        };
        let (first_key, kv_len) = match self.problem.cache {
            Cache::Packed { tokens } => packed_span(&self.cu_seqlens_k[index..], tokens, max_len),
            Cache::Dense { .. } | Cache::Paged { .. } => {
                (0, self.kv_lens.get(index).map_or(max_len, |&len| clamp(len, 0, max_len)))
            }
        };
        Sequence { index, first_query, q_len, first_key, kv_len }
    }

    /// A query's list of keys and its list of compressed entries, where the problem has them.
    pub(super) fn lists(&self, sequence: &Sequence, query: usize) -> [Option<&'a [i32]>; 2] {
        let (problem, token) = (self.problem, sequence.first_query + query);
        let entries = problem.compressed.and_then(|pool| pool.indices);
        [(self.indices, problem.indices), (self.compressed_indices, entries)]
            .map(|(lists, count)| Some(problem.list(lists, count?, sequence.index, token)))
    }

    pub(super) fn scale(&self) -> f64 {
        self.scale.first().map_or(self.problem.scale, |&scale| scale).into()
    }

    /// What the bias and the mask add to a score: minus infinity where either hides the key.
    pub(super) fn bias(&self, sequence: usize, head: usize, query: usize, key: usize) -> f64 {
        if let Some(strides) = self.problem.mask
            && self.mask[strides.offset(sequence, head, query) + key / 32] >> (key % 32) & 1 == 0
        {
            return f64::NEG_INFINITY;
        }
        let Some((_, strides)) = self.problem.bias else { return 0.0 };
        let index = strides.offset(sequence, head, query) + key;
        match self.bias {
            Bias::F32(values) => values[index].into(),
            Bias::Input(values) => values.get(index).into(),
        }
    }

    pub(super) fn score_offset(&self, sequence: &Sequence, query: usize, head: usize) -> f64 {
        let row =
            self.problem.lse_strides.offset(sequence.index, sequence.first_query + query, head);
        self.score_offsets.get(row).map_or(0.0, |&offset| offset.into())
    }

    pub(super) fn sink(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(self.problem.sinks, self.sinks, sequence, head).unwrap_or(f64::NEG_INFINITY)
    }

    pub(super) fn slope(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(self.problem.alibi_slopes, self.alibi_slopes, sequence, head).unwrap_or(0.0)
    }

    pub(super) fn read_query<S: Number>(
        &self,
        sequence: &Sequence,
        query: usize,
        head: usize,
        row: &mut [S],
    ) {
        let start =
            self.problem.q_strides.offset(sequence.index, sequence.first_query + query, head);
        read(self.q, Some(start), 1, self.factor(Scaled::Q, sequence, head, query), row);
    }

    /// Fills `row` with the first columns of a key.
    pub(super) fn read_key<S: Number>(
        &self,
        sequence: &Sequence,
        key: Key<'_>,
        kv_head: usize,
        row: &mut [S],
    ) {
        let (tensor, strides, slot) = match key {
            Key::Token(token) => (self.k, self.problem.k_strides, self.token_slot(sequence, token)),
            Key::Entry(pool, entry) => {
                let table = (self.compressed_page_table, pool.page_table_stride());
                (self.compressed_k, pool.strides, sequence.slot(pool.cache, table, entry))
            }
        };
        let start = slot.map(|(outer, token)| strides.offset(outer, token, kv_head));
        // Entries have no block scales, so their index does not matter.
        let (Key::Token(token) | Key::Entry(_, token)) = key;
        read(tensor, start, 1, self.factor(Scaled::K, sequence, kv_head, token), row);
    }

    pub(super) fn read_value<S: Number>(
        &self,
        sequence: &Sequence,
        key: Key<'_>,
        kv_head: usize,
        row: &mut [S],
    ) {
        let token = match key {
            Key::Token(token) if !self.problem.values_in_keys => token,
            Key::Token(_) | Key::Entry(..) => return self.read_key(sequence, key, kv_head, row),
        };
        let factor = self.factor(Scaled::V, sequence, kv_head, token);
        match self.problem.v_strides {
            ValueStrides::Rows(strides) => {
                let slot = self.token_slot(sequence, token);
                let start = slot.map(|(outer, token)| strides.offset(outer, token, kv_head));
                read(self.v, start, 1, factor, row);
            }
            ValueStrides::Transposed(strides) => {
                let start = sequence.index * strides.batch + kv_head * strides.head + token;
                read(self.v, Some(start), strides.dim, factor, row);
            }
        }
    }

    fn token_slot(&self, sequence: &Sequence, token: usize) -> Option<(usize, usize)> {
        sequence.slot(self.problem.cache, (self.page_table, self.problem.page_table_stride), token)
    }

    fn factor(&self, tensor: Scaled, sequence: &Sequence, head: usize, token: usize) -> f32 {
        let index = tensor.index(self.problem, sequence.index, head, token);
        index.map_or(1.0, |index| self.factors[tensor as usize][index])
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

/// Fills `row` from `start` on, or with zeros if there is no start.
fn read<S: Number>(
    tensor: Elements<'_>,
    start: Option<usize>,
    step: usize,
    factor: f32,
    row: &mut [S],
) {
    let Some(start) = start else { return row.fill(S::default()) };
    for (index, element) in row.iter_mut().enumerate() {
        *element = S::from(tensor.get(start + index * step)) * S::from(factor);
    }
}

/// The start and length of the sequence between the first two of `offsets`.
fn packed_span(offsets: &[i32], tokens: usize, bound: usize) -> (usize, usize) {
    let start = clamp(offsets[0], 0, tokens);
    let end = clamp(offsets[1], start, tokens);
    (start, bound.min(end - start))
}

fn clamp(value: i32, min: usize, max: usize) -> usize {
    usize::try_from(value).unwrap_or(0).clamp(min, max)
}
