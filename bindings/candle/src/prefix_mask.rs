//! `mm_prefix_ranges`: spans of a sequence, such as images, whose tokens all see each other.
//!
//! No rule of fmha moves a window's left edge, so such a window and the spans become one mask. It is built
//! on the host, since candle has no CUDA kernels for the i32 that the ranges come in.

use std::ops::Range;

use candle_core::{Error, Result, Tensor};
use fmha::{Problem, ScoreStrides};

use crate::options::{FlashAttn, Varlen};

const WORD_BITS: usize = u32::BITS as usize;

pub(crate) struct PrefixMask {
    pub(crate) words: Tensor,
    pub(crate) strides: ScoreStrides,
    /// The most queries and keys of a sequence, whatever the caller's bounds say.
    pub(crate) queries: usize,
    pub(crate) keys: usize,
}

/// The positions of one sequence's queries, which end with its keys, and its spans.
struct Sequence {
    queries: Range<i64>,
    spans: Vec<Range<i64>>,
}

impl PrefixMask {
    /// Reads the lengths and ranges back. There is no mask if the window already says everything.
    pub(crate) fn new(problem: &Problem, op: &Varlen, ranges: &Tensor) -> Result<Option<Self>> {
        let sequences = read_sequences(problem, op, ranges)?;
        if !sequences.iter().any(|sequence| sequence.sees_past_window(&op.options)) {
            return Ok(None);
        }

        let most = |of: fn(&Range<i64>) -> i64| {
            sequences.iter().map(|it| of(&it.queries)).fold(0, i64::max) as usize
        };
        let (queries, keys) = (most(|range| range.end - range.start), most(|range| range.end));
        let row_words = keys.div_ceil(WORD_BITS);
        let strides = ScoreStrides::new(queries * row_words, 0, row_words);
        let len = problem.batch() * strides.batch;
        let mut words = Vec::new();
        words
            .try_reserve_exact(len)
            .map_err(|error| Error::wrap(error).context("mm_prefix_ranges"))?;
        words.resize(len, 0);
        for (index, sequence) in sequences.iter().enumerate() {
            for (query, position) in sequence.queries.clone().enumerate() {
                let row = &mut words[strides.offset(index, 0, query)..][..row_words];
                set_bits(row, sequence.existing(window(&op.options, position)));
                sequence.spans_around(position).for_each(|keys| set_bits(row, keys));
            }
        }
        Ok(Some(Self {
            words: Tensor::from_vec(words, len, ranges.device())?,
            strides,
            queries,
            keys,
        }))
    }
}

impl Sequence {
    /// Those of these positions that hold a key.
    fn existing(&self, keys: Range<i64>) -> Range<usize> {
        let clamp = |position: i64| position.clamp(0, self.queries.end) as usize;
        clamp(keys.start)..clamp(keys.end)
    }

    fn spans_around(&self, position: i64) -> impl Iterator<Item = Range<usize>> {
        let spans = self.spans.iter().filter(move |span| span.contains(&position));
        spans.map(|span| self.existing(span.clone()))
    }

    fn sees_past_window(&self, options: &FlashAttn) -> bool {
        self.queries.clone().any(|position| {
            let window = self.existing(window(options, position));
            self.spans_around(position)
                .any(|keys| keys.start < window.start || keys.end > window.end)
        })
    }
}

fn read_sequences(problem: &Problem, op: &Varlen, ranges: &Tensor) -> Result<Vec<Sequence>> {
    let q_lens = read_lengths(&op.seqlens_q, problem.packed_queries().unwrap_or(0))?;
    let kv_lens = read_lengths(&op.seqlens_k, problem.cache().max_len())?;
    let sequences = q_lens.into_iter().zip(kv_lens).zip(ranges.to_vec3::<i32>()?);
    let sequences = sequences.map(|((q_len, kv_len), spans)| Sequence {
        queries: kv_len - q_len..kv_len,
        spans: spans.iter().map(|span| span[0].into()..span[1].into()).collect(),
    });
    Ok(sequences.collect())
}

fn read_lengths(offsets: &Tensor, bound: usize) -> Result<Vec<i64>> {
    let length = |pair: &[u32]| i64::from(pair[1].saturating_sub(pair[0])).min(bound as i64);
    Ok(offsets.to_vec1()?.windows(2).map(length).collect())
}

fn window(options: &FlashAttn, position: i64) -> Range<i64> {
    let reach = |side: Option<usize>| {
        i64::from(side.and_then(|keys| u32::try_from(keys).ok()).unwrap_or(u32::MAX))
    };
    position - reach(options.window_size_left)..position + reach(options.window_size_right) + 1
}

fn set_bits(row: &mut [u32], Range { mut start, end }: Range<usize>) {
    while start < end {
        let first = start % WORD_BITS;
        let count = (end - start).min(WORD_BITS - first);
        row[start / WORD_BITS] |= u32::MAX >> (WORD_BITS - count) << first;
        start += count;
    }
}
