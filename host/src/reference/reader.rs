//! How the reference finds sequences, rows and single values in its tensors.

use super::keys::{Key, lists_of};
use super::precision::Number;
use super::scales::Scaled;
use super::sequence::Sequence;
use super::{Elements, Inputs, formats, validity};
use crate::fallible::try_filled;
use crate::problem::{CacheFormat, Checked, LATENT_DIM, Role, Values};
use crate::{BiasType, HeadValues, Result, Strides};

/// Inputs that fit their problem, so that no index is out of range. An absent tensor is empty.
pub(super) struct Reader<'a> {
    problem: &'a Checked,
    /// All of them, unless there is no row.
    pub(super) sequences: Vec<Sequence>,
    pub(super) most_queries: usize,
    q: Elements<'a>,
    k: Elements<'a>,
    v: Elements<'a>,
    q_pe: Elements<'a>,
    k_pe: Elements<'a>,
    page_table: &'a [i32],
    /// Of keys, and of compressed entries.
    lists: [&'a [i32]; 2],
    list_lens: [&'a [i32]; 2],
    compressed_k: Elements<'a>,
    compressed_page_table: &'a [i32],
    bias: Floats<'a>,
    mask: &'a [u32],
    tail_mask: &'a [u32],
    ranges: &'a [i32],
    scale: &'a [f32],
    sinks: Floats<'a>,
    alibi_slopes: &'a [f32],
    /// On Q, K and V.
    factors: [&'a [f32]; 3],
    score_offsets: &'a [f32],
}

/// A tensor of either [`BiasType`].
#[derive(Clone, Copy)]
enum Floats<'a> {
    F32(&'a [f32]),
    Output(Elements<'a>),
}

impl<'a> Floats<'a> {
    fn new(problem: &Checked, inputs: &Inputs<'a>, role: Role, kind: BiasType) -> Result<Self> {
        match kind {
            BiasType::F32 => inputs.checked(problem, role).map(Self::F32),
            BiasType::Output => inputs.elements(problem, role, problem.out_dtype).map(Self::Output),
        }
    }

    fn get(self, index: usize) -> f64 {
        match self {
            Self::F32(values) => values[index].into(),
            Self::Output(values) => values.get(index).into(),
        }
    }
}

impl<'a> Reader<'a> {
    pub(super) fn new(problem: &'a Checked, inputs: &Inputs<'a>) -> Result<Self> {
        let bias_type = problem.scores.bias.map_or(BiasType::F32, |(kind, _)| kind);
        let integers = |role| inputs.checked::<i32>(problem, role);
        let mut reader = Self {
            problem,
            sequences: Vec::new(),
            most_queries: 0,
            q: inputs.elements(problem, Role::Q, problem.dtype)?,
            k: inputs.elements(problem, Role::K, problem.format.k_dtype())?,
            v: inputs.elements(problem, Role::V, problem.format.v_dtype())?,
            page_table: inputs.checked(problem, Role::PageTable)?,
            q_pe: inputs.elements(problem, Role::QPe, problem.dtype)?,
            k_pe: inputs.elements(problem, Role::KPe, problem.format.k_dtype())?,
            lists: [integers(Role::Indices)?, integers(Role::CompressedIndices)?],
            list_lens: [integers(Role::IndexLens)?, integers(Role::CompressedIndexLens)?],
            compressed_k: inputs.elements(problem, Role::CompressedK, problem.format.k_dtype())?,
            compressed_page_table: inputs.checked(problem, Role::CompressedPageTable)?,
            bias: Floats::new(problem, inputs, Role::Bias, bias_type)?,
            mask: inputs.checked(problem, Role::Mask)?,
            tail_mask: inputs.checked(problem, Role::TailMask)?,
            ranges: inputs.checked(problem, Role::Ranges)?,
            scale: inputs.checked(problem, Role::Scale)?,
            sinks: Floats::new(problem, inputs, Role::Sinks, problem.sink_type)?,
            alibi_slopes: inputs.checked(problem, Role::AlibiSlopes)?,
            factors: [
                inputs.checked(problem, Role::QScale)?,
                inputs.checked(problem, Role::KScale)?,
                inputs.checked(problem, Role::VScale)?,
            ],
            score_offsets: inputs.checked(problem, Role::ScoreOffsets)?,
        };
        inputs.check_lengths(problem)?;
        let batch = if problem.sizes.lse == 0 { 0 } else { problem.shape.batch };
        reader.sequences = try_filled(Sequence::default(), batch)?;
        for index in 0..batch {
            let sequence = Sequence::read(problem, inputs, index)?;
            let is_valid =
                sequence.is_valid && validity::has_its_pages(problem, &reader, &sequence);
            reader.sequences[index] = Sequence { is_valid, ..sequence };
            reader.most_queries = reader.most_queries.max(sequence.q_len);
        }
        Ok(reader)
    }

    /// A query's list of keys and its list of compressed entries, where the problem has them.
    pub(super) fn lists(
        &self,
        sequence: &Sequence,
        query: usize,
    ) -> Result<[Option<&'a [i32]>; 2]> {
        lists_of(
            self.problem,
            self.lists,
            self.list_lens,
            sequence.index,
            sequence.first_query + query,
        )
    }

    pub(super) fn scale(&self) -> f64 {
        self.scale.first().map_or(self.problem.scale, |&scale| scale).into()
    }

    /// The furthest end of a sequence's ranges that hold `position`, or zero.
    pub(super) fn range_end(&self, sequence: &Sequence, position: i64) -> i64 {
        let count = self.problem.rules.ranges;
        let ranges = self.ranges.as_chunks().0[sequence.index * count..][..count].iter();
        let ranges = ranges.map(|&[start, end]| i64::from(start)..i64::from(end));
        ranges.filter(|range| range.contains(&position)).fold(0, |end, range| end.max(range.end))
    }

    /// What the bias and the masks add to a score: minus infinity where any hides the key.
    pub(super) fn bias(&self, sequence: &Sequence, head: usize, query: usize, key: usize) -> f64 {
        let (scores, token) = (&self.problem.scores, sequence.first_query + query);
        let tail = self.problem.list(self.tail_mask, scores.tail_words(), sequence.index, token);
        if let Some(bit) = (key + scores.tail_mask).checked_sub(sequence.kv_len)
            && tail[bit / 32] >> (bit % 32) & 1 == 0
        {
            return f64::NEG_INFINITY;
        }
        let sequence = sequence.index;
        if let Some(strides) = self.problem.scores.mask
            && self.mask[strides.offset(sequence, head, query) + key / 32] >> (key % 32) & 1 == 0
        {
            return f64::NEG_INFINITY;
        }
        let Some((_, strides)) = self.problem.scores.bias else { return 0.0 };
        self.bias.get(strides.offset(sequence, head, query) + key)
    }

    pub(super) fn score_offset(&self, sequence: &Sequence, query: usize, head: usize) -> f64 {
        let row =
            self.problem.strides.lse.offset(sequence.index, sequence.first_query + query, head);
        self.score_offsets.get(row).map_or(0.0, |&offset| offset.into())
    }

    pub(super) fn sink(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(self.problem.sinks, self.sinks, sequence, head).unwrap_or(f64::NEG_INFINITY)
    }

    pub(super) fn slope(&self, sequence: usize, head: usize) -> f64 {
        self.head_value(
            self.problem.scores.alibi_slopes,
            Floats::F32(self.alibi_slopes),
            sequence,
            head,
        )
        .unwrap_or(0.0)
    }

    pub(super) fn read_query<S: Number>(
        &self,
        sequence: &Sequence,
        query: usize,
        head: usize,
        row: &mut [S],
    ) {
        let (strides, token) = (&self.problem.strides, sequence.first_query + query);
        let (first, last) = row.split_at_mut(self.problem.widths[0]);
        let factor = self.factor(Scaled::Q, sequence, head, query);
        read(self.q, Some(strides.q.offset(sequence.index, token, head)), 1, factor, first);
        read(
            self.q_pe,
            strides.q_pe.map(|it| it.offset(sequence.index, token, head)),
            1,
            1.0,
            last,
        );
    }

    /// Fills `row` with the first columns of a key.
    pub(super) fn read_key<S: Number>(
        &self,
        sequence: &Sequence,
        key: Key<'_>,
        kv_head: usize,
        row: &mut [S],
    ) {
        let (tensor, strides, cache) = match key {
            Key::Token(_) => (self.k, self.problem.strides.k, self.problem.cache),
            Key::Entry(pool, _) => (self.compressed_k, pool.strides, pool.cache),
        };
        let Some((outer, slot)) = self.slot(sequence, key) else { return row.fill(S::default()) };
        let start = strides.offset(outer, slot, kv_head);
        match (self.problem.format, self.problem.strides.k_pe) {
            (CacheFormat::DeepSeek(format), _) => {
                let (first, strides) = format.scales(strides, cache.extents(1).1);
                let starts = [start, first + strides.offset(outer, slot, kv_head)];
                fill(row, |column| formats::deepseek(format, tensor, starts, column));
            }
            (_, Some(strides)) => {
                let (first, last) = row.split_at_mut(LATENT_DIM);
                read(tensor, Some(start), 1, 1.0, first);
                read(self.k_pe, Some(strides.offset(outer, slot, kv_head)), 1, 1.0, last);
            }
            (_, None) => {
                self.read_scaled(Scaled::K, (tensor, strides), sequence, key, kv_head, row)
            }
        }
    }

    /// Fills `row` from one that has a single factor, in a `tensor` with these `strides`.
    fn read_scaled<S: Number>(
        &self,
        side: Scaled,
        (tensor, strides): (Elements<'_>, Strides),
        sequence: &Sequence,
        key: Key<'_>,
        kv_head: usize,
        row: &mut [S],
    ) {
        let Some((outer, slot)) = self.slot(sequence, key) else { return row.fill(S::default()) };
        let start = strides.offset(outer, slot, kv_head);
        if self.problem.format == CacheFormat::PerToken {
            let scale = self.factors[side as usize]
                [self.problem.strides.token_scales.offset(outer, slot, kv_head)];
            return fill(row, |column| {
                formats::dequantised(self.problem.dtype, tensor.get(start + column), scale)
            });
        }
        // Entries have no block scales, so their index does not matter.
        let (Key::Token(token) | Key::Entry(_, token)) = key;
        read(tensor, Some(start), 1, self.factor(side, sequence, kv_head, token), row);
    }

    pub(super) fn read_value<S: Number>(
        &self,
        sequence: &Sequence,
        key: Key<'_>,
        kv_head: usize,
        row: &mut [S],
    ) {
        match (self.problem.strides.v, key) {
            (Values::InKeys, _) | (_, Key::Entry(..)) => self.read_key(sequence, key, kv_head, row),
            (Values::Rows(strides), Key::Token(_)) => {
                self.read_scaled(Scaled::V, (self.v, strides), sequence, key, kv_head, row);
            }
            (Values::Transposed(strides), Key::Token(token)) => {
                let start = sequence.index * strides.batch + kv_head * strides.head + token;
                read(self.v, Some(start), strides.dim, 1.0, row);
            }
        }
    }

    /// Whether a key's page is in its pool.
    pub(super) fn has_page(&self, sequence: &Sequence, key: Key<'_>) -> bool {
        self.slot(sequence, key).is_some()
    }

    fn slot(&self, sequence: &Sequence, key: Key<'_>) -> Option<(usize, usize)> {
        match key {
            Key::Token(token) => sequence.slot(
                self.problem.cache,
                (self.page_table, self.problem.strides.page_table),
                sequence.first_key + token,
            ),
            Key::Entry(pool, entry) => sequence.slot(
                pool.cache,
                (self.compressed_page_table, pool.page_table_stride()),
                entry,
            ),
        }
    }

    pub(super) fn factor(
        &self,
        tensor: Scaled,
        sequence: &Sequence,
        head: usize,
        token: usize,
    ) -> f32 {
        let index = tensor.index(self.problem, sequence.index, head, token);
        index.map_or(1.0, |index| self.factors[tensor as usize][index])
    }

    fn head_value(
        &self,
        shape: Option<HeadValues>,
        values: Floats<'_>,
        sequence: usize,
        head: usize,
    ) -> Option<f64> {
        let index = match shape? {
            HeadValues::PerHead => head,
            HeadValues::PerSequenceAndHead => sequence * self.problem.shape.heads + head,
        };
        Some(values.get(index))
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

fn fill<S: Number>(row: &mut [S], value: impl Fn(usize) -> f32) {
    row.iter_mut().enumerate().for_each(|(column, element)| *element = S::from(value(column)));
}
