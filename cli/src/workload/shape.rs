//! The description of a generated step.

use std::ops::Range;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fmha::{BiasType, Cache, HeadValues, Problem, ScoreStrides, Splits};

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
    /// Tokens in a page, or zero for a dense cache.
    pub page: usize,
    pub layout: Layout,
    pub dtype: DType,
    pub causal: bool,
    pub window: Window,
    pub softcap: Option<f32>,
    /// Whether heads have the standard ALiBi slopes.
    pub alibi: bool,
    /// Normal values for each head, query and key, which the sequences share.
    pub bias: Option<BiasType>,
    pub mask: Option<Mask>,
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
        let mut problem = (self.bare_problem(self.heads, self.cache()))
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
        problem.sizes()?;
        Ok(problem)
    }

    /// One query in `heads` heads, with the type, dims and softcap, but no rule about positions.
    pub fn bare_problem(&self, heads: usize, cache: Cache) -> Problem {
        let problem =
            Problem::new(self.dtype.into(), heads, self.dim, cache).with_value_dim(self.value_dim);
        match self.softcap {
            Some(softcap) => problem.with_softcap(softcap),
            None => problem,
        }
    }

    fn cache(&self) -> Cache {
        match self.page {
            0 => Cache::dense(self.max_kv_len()),
            page => {
                let table_width = self.max_kv_len().div_ceil(page);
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

    /// The bytes of K and V that some query reaches: the least that decode can read.
    pub fn visible_bytes(&self) -> usize {
        let keys = |sequence| self.kv_len(sequence) - self.reach(sequence, 0).start;
        let keys: usize = (0..self.batch).map(keys).sum();
        keys * self.kv_heads * (self.dim + self.value_dim) * fmha::DType::from(self.dtype).bytes()
    }

    /// The arithmetic of the two matrix products, over the visible pairs of a query and a key.
    pub fn flops(&self) -> f64 {
        let visible_keys = |sequence, query| {
            let reach = self.reach(sequence, query);
            match self.mask {
                Some(mask) => mask.expected_visible(query, reach, self.max_kv_len()),
                None => reach.len() as f64,
            }
        };
        let pairs = |sequence| -> f64 {
            (0..self.q_len(sequence)).map(|query| visible_keys(sequence, query)).sum()
        };
        let pairs: f64 = (0..self.batch).map(pairs).sum();
        2.0 * pairs * (self.heads * (self.dim + self.value_dim)) as f64
    }
}

#[cfg(test)]
mod tests {
    use crate::bench::entries::{decode_shape, prefill_shape};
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

    #[test]
    fn only_visible_keys_count_as_read() {
        let keys_read = |keys: &str| {
            let shape = decode_shape(&format!(r#"{HEADS}, "lens": [100, 7], "batch": 3 {keys}"#));
            shape.visible_bytes() / (2 * 64 * 4)
        };
        assert_eq!(keys_read(""), 100 + 7 + 100);
        assert_eq!(keys_read(r#", "q_len": 4, "window": [15, 0]"#), 19 + 7 + 19);
    }

    #[test]
    fn only_visible_pairs_count_as_arithmetic() {
        // The doctest in bench/shapes.py has the same counts.
        for (keys, pairs) in [
            (r#""batch": 2, "len": 8"#, 128),
            (r#""batch": 1, "len": 8, "causal": true"#, 36),
            (r#""batch": 1, "len": 8, "window": [1, 2]"#, 28),
            (r#""batch": 1, "len": 8, "mask": "random""#, 32),
            (r#""batch": 1, "len": 8, "mask": "documents", "causal": true"#, 12),
            (r#""q_lens": [3, 1], "lens": [5, 9], "repeats": [1, 2]"#, 30),
        ] {
            let shape = prefill_shape(&format!(r#"{HEADS}, "value_dim": 32, {keys}"#));
            assert_eq!(shape.flops(), f64::from(2 * pairs * 4 * (64 + 32)), "{keys}");
        }
    }
}
