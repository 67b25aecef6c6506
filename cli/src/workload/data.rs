//! A step's generated inputs, as the host knows them. Nothing is read back from the device.

use anyhow::Result;
use fmha::{BiasType, Cache, Problem, Strides};
use fmha_conformance::{narrow, widen};

use super::approximation::FAINT_GAIN;
use super::lists::Lists;
use super::random::{self, Noise};
use super::values::{Row, Values};
use super::{Shape, mask};

/// Where Q starts in the noise. It is odd, so that no query equals a key.
const Q_START: usize = 1;

/// A tensor that the shape does not have is empty.
pub struct Data {
    pub q: Values,
    /// Both parts of every copy of the cache in turn.
    pub caches: Values,
    /// Rounded to its type.
    pub bias: Option<Noise<f32>>,
    pub kv_lens: Vec<i32>,
    pub cu_seqlens_q: Vec<i32>,
    pub page_table: Vec<i32>,
    pub alibi_slopes: Vec<f32>,
    pub mask: Vec<u32>,
    pub sinks: Vec<f32>,
    pub indices: Option<Lists>,
    pub compressed_page_table: Vec<i32>,
    pub compressed_indices: Option<Lists>,
}

impl Data {
    /// The limits of `problem`, which is the shape's, keep every count within an `i32`.
    pub fn new(shape: &Shape, problem: &Problem) -> Result<Self> {
        let lengths = shape.lengths().map(|len| len as i32);
        let mut cu_seqlens_q = Vec::new();
        if let Some(q_lens) = &shape.q_lens {
            cu_seqlens_q.push(0);
            cu_seqlens_q.extend(q_lens.iter().scan(0, |end, &q_len| {
                *end += q_len as i32;
                Some(*end)
            }));
        }
        let mask = shape.mask.map(|mask| mask.words(shape.max_kv_len())).transpose()?;
        let (sizes, sinks) = (problem.sizes()?, if shape.sinks { shape.heads } else { 0 });
        let keys = |count| Lists::draw(shape, count, |at, query| shape.reach(at, query));
        let entries =
            |count| Lists::draw(shape, count, |at, query| shape.complete_entries(at, query));
        Ok(Self {
            q: Values::new(problem.dtype(), Q_START),
            caches: Values::new(problem.cache_dtype(), 0),
            bias: problem.bias().map(|(element, _)| {
                let dtype = problem.out_dtype();
                Noise::new(|x| {
                    if element == BiasType::F32 { x } else { widen(dtype, narrow(dtype, x)) }
                })
            }),
            kv_lens: if shape.has_lengths_on_device() { lengths.collect() } else { Vec::new() },
            cu_seqlens_q,
            page_table: random::shuffled_pages(sizes.page_table),
            alibi_slopes: if shape.alibi { fmha::alibi_slopes(shape.heads) } else { Vec::new() },
            mask: mask.unwrap_or_default(),
            // From next to no weight, up to that of a few hundred keys.
            sinks: (0..sinks).map(|head| (head % 8) as f32).collect(),
            indices: shape.indices.map(keys).transpose()?,
            compressed_page_table: random::shuffled_pages(sizes.compressed_page_table),
            compressed_indices: shape.compressed_indices().map(entries).transpose()?,
        })
    }

    /// Where a row starts in Q, the output or the LSE, whichever has these `strides`.
    pub fn query_row(&self, strides: Strides, sequence: usize, query: usize, head: usize) -> usize {
        match self.cu_seqlens_q.get(sequence) {
            Some(&first) => strides.offset(0, first as usize + query, head),
            None => strides.offset(sequence, query, head),
        }
    }

    /// A row of Q, given its sequence, query and head.
    pub fn q_row(&self, shape: &Shape, problem: &Problem, [at, query, head]: [usize; 3]) -> Row {
        let start = self.query_row(problem.q_strides(), at, query, head);
        Row { start, first: shape.faint.map(|_| FAINT_GAIN) }
    }

    /// A row of the K that starts at `k_start`, given its sequence, key and KV head.
    pub fn k_row(
        &self,
        shape: &Shape,
        problem: &Problem,
        k_start: usize,
        [at, key, kv_head]: [usize; 3],
    ) -> Row {
        let (outer, slot) = slot(shape.padded_cache(), &self.page_table, at, key);
        let start = k_start + problem.k_strides().offset(outer, slot, kv_head);
        Row { start, first: shape.first_of_key(key) }
    }

    /// The number of a query among all the tokens of Q.
    pub fn token(&self, shape: &Shape, sequence: usize, query: usize) -> usize {
        let packed = self.cu_seqlens_q.get(sequence).map(|&first| first as usize);
        packed.unwrap_or(sequence * shape.q_len(sequence)) + query
    }

    /// What the bias, ALiBi and all that hides keys add to each score of one row.
    pub fn score_offsets(
        &self,
        shape: &Shape,
        [sequence, query, head]: [usize; 3],
    ) -> impl Fn(usize) -> f32 {
        let (reach, position) = (shape.reach(sequence, query), shape.position(sequence, query));
        let slope = self.alibi_slopes.get(head).copied().unwrap_or(0.0);
        let (len, strides) = (shape.max_kv_len(), shape.bias_strides());
        let bias_row = head * strides.head + query * strides.query;
        move |key| {
            let is_masked = || shape.mask.is_some() && !mask::is_set(&self.mask, len, query, key);
            if !reach.contains(&key) || is_masked() {
                return f32::NEG_INFINITY;
            }
            let bias = self.bias.as_ref().map_or(0.0, |noise| noise.at(bias_row + key));
            bias - slope * position.abs_diff(key as i64) as f32
        }
    }
}

/// The sequence or page that holds a key or an entry, and its slot there.
pub fn slot(cache: Cache, table: &[i32], sequence: usize, key: usize) -> (usize, usize) {
    match cache {
        Cache::Paged { page_size, table_width, .. } => {
            (table[sequence * table_width + key / page_size] as usize, key % page_size)
        }
        _ => (sequence, key),
    }
}
