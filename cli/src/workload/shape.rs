//! The description of a generated step.

use std::ops::Range;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fmha::{BiasType, Cache, Compressed, HeadValues, Problem, ScoreStrides, Splits};
use serde::Deserialize;

use super::mask::{self, Mask};
use crate::limits;
use crate::options::{DType, Layout, Window};

/// The page size that servers use most.
pub const DEFAULT_PAGE: usize = 16;

/// What bounds a step, and so how it is timed: memory for decode, arithmetic for prefill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Phase {
    #[default]
    Decode,
    Prefill,
}

/// How many query tokens the sequences have.
#[derive(Clone, Debug)]
pub enum Queries {
    Each(usize),
    /// A count for each sequence, with all the tokens in one packed tensor.
    Packed(Vec<usize>),
}

impl Default for Queries {
    fn default() -> Self {
        Self::Each(1)
    }
}

/// A pool of compressed entries, stored as the cache is, with room for the longest sequence's.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    pub ratio: usize,
    /// The length of each query's list of entries. With none, it reads all that are complete.
    pub indices: Option<usize>,
}

/// A step's sizes and options. A sequence's last query stands at its last key.
#[derive(Clone, Debug, Default)]
pub struct Shape {
    pub name: String,
    pub phase: Phase,
    pub batch: usize,
    /// Key counts, repeated until the batch is full.
    pub lens: Vec<usize>,
    pub queries: Queries,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    pub values_in_keys: bool,
    /// Tokens in a page, or zero for a dense cache.
    pub page: usize,
    pub layout: Layout,
    pub dtype: DType,
    /// The type of K and V, if it is not Q's.
    pub cache_dtype: Option<DType>,
    pub sage: bool,
    pub skip_softmax: Option<f32>,
    /// The share of the keys that get next to no weight, so that there are tiles to skip.
    pub faint: Option<f64>,
    pub causal: bool,
    pub window: Window,
    pub softcap: Option<f32>,
    /// Whether heads have the standard ALiBi slopes.
    pub alibi: bool,
    /// Normal values for each head, query and key, which the sequences share.
    pub bias: Option<BiasType>,
    pub mask: Option<Mask>,
    pub sinks: bool,
    /// The length of each query's list of keys.
    pub indices: Option<usize>,
    pub compressed: Option<Pool>,
    pub batch_invariant: bool,
}

impl Shape {
    pub fn kv_len(&self, sequence: usize) -> usize {
        self.lens[sequence % self.lens.len()]
    }

    pub fn q_len(&self, sequence: usize) -> usize {
        match &self.queries {
            Queries::Each(q_len) => *q_len,
            Queries::Packed(q_lens) => q_lens[sequence],
        }
    }

    /// The key count of each sequence.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        (0..self.batch).map(|sequence| self.kv_len(sequence))
    }

    /// The sequence and the query of each token of Q, in order.
    pub fn all_queries(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.batch).flat_map(|at| (0..self.q_len(at)).map(move |query| (at, query)))
    }

    pub fn compressed_indices(&self) -> Option<usize> {
        self.compressed?.indices
    }

    pub fn max_kv_len(&self) -> usize {
        self.lens.iter().take(self.batch).copied().fold(0, usize::max)
    }

    pub fn max_q_len(&self) -> usize {
        match &self.queries {
            Queries::Each(q_len) => *q_len,
            Queries::Packed(q_lens) => q_lens.iter().copied().fold(0, usize::max),
        }
    }

    /// Only prefill over a full dense cache runs without them.
    pub fn has_lengths_on_device(&self) -> bool {
        self.phase == Phase::Decode || self.page > 0 || matches!(self.queries, Queries::Packed(_))
    }

    /// See [`Window::idle_right_edge`]. A single query stands at the last key, so it is causal too.
    pub fn idle_right_edge(&self) -> Option<String> {
        self.window.idle_right_edge(self.causal || self.max_q_len() == 1)
    }

    pub fn bias_strides(&self) -> ScoreStrides {
        let keys = self.max_kv_len();
        ScoreStrides::new(0, limits::product(&[self.max_q_len(), keys]), keys)
    }

    /// The checked problem. Every sequence has room for the longest, as it does for the peers.
    pub fn problem(&self) -> Result<Problem> {
        ensure!(!self.lens.is_empty(), "lens is empty, but must hold at least one length");
        ensure!(self.batch > 0, "batch is 0, but must be at least 1");
        ensure!(self.max_q_len() > 0, "q_len is 0, but must be at least 1");
        let splits = if self.batch_invariant { Splits::BatchInvariant } else { Splits::Balanced };
        let mut problem = (self.bare_problem(self.heads, self.cache(self.max_kv_len())))
            .with_batch(self.batch)
            .with_q_len(self.max_q_len())
            .with_kv_heads(self.kv_heads)
            .with_layout(self.layout.into())
            .with_causal(self.causal)
            .with_window(self.window.left, self.window.right)
            .with_splits(splits);
        if let Queries::Packed(q_lens) = &self.queries {
            let tokens = q_lens.iter().copied().fold(0, usize::saturating_add);
            problem = problem.with_packed_queries(tokens);
        }
        if self.phase == Phase::Prefill {
            // Rows of the bias and the mask end at the last key, not at the end of its page.
            problem = problem.with_max_kv_len(self.max_kv_len());
        }
        if self.alibi {
            problem = problem.with_alibi_slopes(HeadValues::PerHead);
        }
        if let Some(bias) = self.bias {
            problem = problem.with_bias(bias, self.bias_strides());
        }
        if self.mask.is_some() {
            problem = problem.with_mask(mask::strides(self.max_kv_len()));
        }
        if self.values_in_keys {
            problem = problem.with_values_in_keys();
        }
        if let Some(count) = self.indices {
            problem = problem.with_indices(count);
        }
        if let Some(Pool { ratio, indices }) = self.compressed {
            // The library refuses a ratio of zero.
            let pool = Compressed::new(self.cache(self.max_kv_len() / ratio.max(1)), ratio);
            problem =
                problem.with_compressed(indices.map_or(pool, |count| pool.with_indices(count)));
        }
        let problem = self.approximate(problem)?;
        problem.sizes()?;
        Ok(problem)
    }

    /// One query in `heads` heads, with the types, dims, softcap and sinks, but no positions.
    pub fn bare_problem(&self, heads: usize, cache: Cache) -> Problem {
        let mut problem = Problem::new(self.dtype.into(), heads, self.dim, cache)
            .with_cache_dtype(self.kv_dtype())
            .with_value_dim(self.value_dim);
        if self.sinks {
            problem = problem.with_sinks(HeadValues::PerHead);
        }
        match self.softcap {
            Some(softcap) => problem.with_softcap(softcap),
            None => problem,
        }
    }

    fn cache(&self, len: usize) -> Cache {
        match self.page {
            0 => Cache::dense(len),
            page => {
                let table_width = len.div_ceil(page);
                Cache::paged(limits::product(&[self.batch, table_width]), page, table_width)
            }
        }
    }

    /// The key that a query stands at. It is negative when queries outnumber keys.
    pub fn position(&self, sequence: usize, query: usize) -> i64 {
        (query + self.kv_len(sequence)) as i64 - self.q_len(sequence) as i64
    }

    /// The keys that the causal rule and the window leave to a query.
    pub fn reach(&self, sequence: usize, query: usize) -> Range<usize> {
        let (position, keys) = (self.position(sequence, query), self.kv_len(sequence) as i64);
        let edge = |reach: Option<usize>| reach.map_or(i64::MAX, |reach| reach as i64);
        let right = if self.causal { 0 } else { edge(self.window.right) };
        let start = position.saturating_sub(edge(self.window.left)).clamp(0, keys);
        let end = (position + 1).saturating_add(right).clamp(start, keys);
        start as usize..end as usize
    }

    /// The compressed entries that are complete for a query.
    pub fn complete_entries(&self, sequence: usize, query: usize) -> Range<usize> {
        let tokens = (self.position(sequence, query) + 1).max(0) as usize;
        0..self.compressed.map_or(0, |pool| tokens / pool.ratio)
    }
}

#[cfg(test)]
mod tests {
    use crate::bench::entries::decode_shape;
    use fmha::Cache;

    const HEADS: &str = r#""heads": 4, "kv_heads": 2, "dim": 64"#;

    #[test]
    fn decode_defaults_to_pages_of_16_with_room_for_the_longest() {
        let cache = |keys: &str| {
            let shape = decode_shape(&format!(r#"{HEADS}, "lens": [100, 7], "batch": 3 {keys}"#));
            shape.problem().unwrap().cache()
        };
        assert_eq!(cache(""), Cache::paged(21, 16, 7));
        assert_eq!(cache(r#", "page": 0"#), Cache::dense(100));
    }
}
