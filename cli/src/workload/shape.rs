//! The description of a generated step.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use fmha::{BiasType, Cache, Compressed, HeadValues, Problem, ScoreStrides};
use fmha_conformance::SetIfSome;
use serde::{Deserialize, Deserializer};

use super::mask::{self, Mask};
use crate::limits;
use crate::options::{DType, Options};

/// The page size that servers use most.
const DEFAULT_PAGE: usize = 16;

/// What bounds a step, and so how it is timed: memory for decode, arithmetic for prefill.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Phase {
    #[default]
    Decode,
    Prefill,
}

/// A pool of compressed entries, stored as the cache is, with room for the longest sequence's.
#[derive(Clone, Copy, Debug, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pool {
    /// Also read a pool with a compressed entry for every R tokens
    #[arg(
        long = "compress-ratio",
        value_name = "R",
        required = false,
        requires = "values_in_keys"
    )]
    pub ratio: usize,
    /// Give each query a list of N random entries to read [default: all that are complete]
    #[arg(id = "compressed-indices", long, value_name = "N", requires = "ratio")]
    pub indices: Option<usize>,
}

/// Normal values for each head, query and key, which the sequences share.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bias {
    Bf16,
    F16,
    F32,
}

/// A step's sizes and options: the arguments of `fmha decode`, and the keys of an entry in a shapes file.
/// A sequence's last query stands at its last key.
#[derive(Clone, Debug, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    #[arg(skip = "the step")]
    pub name: String,
    #[arg(skip)]
    #[serde(skip)]
    pub phase: Phase,
    /// Keys in each sequence, repeated until the batch is full [default: 4096, emulated 300,77]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    #[serde(default, deserialize_with = "list_or_null")]
    pub lens: Vec<usize>,
    /// Sequences, at least as many as --lens gives [default: that many, or else 16, emulated 2]
    #[arg(long, value_name = "N")]
    pub batch: Option<usize>,
    /// Query heads
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub heads: usize,
    /// KV heads, a divisor of the query heads
    #[arg(long, value_name = "N", default_value_t = 8)]
    pub kv_heads: usize,
    /// The length of a head
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub dim: usize,
    /// The length of a row of V [default: --dim]
    #[arg(long, value_name = "DV")]
    pub value_dim: Option<usize>,
    /// Take the first DV columns of K as V
    #[arg(long)]
    #[serde(default)]
    pub values_in_keys: bool,
    /// Query tokens in each sequence, masked causally [default: 1]
    #[arg(long, value_name = "N")]
    pub q_len: Option<usize>,
    /// Tokens in a page, or 0 for a dense cache [default: 16]
    #[arg(long, value_name = "N")]
    pub page: Option<usize>,
    /// Give the pages as a CSR table, and not a padded one
    #[arg(long)]
    #[serde(default)]
    pub csr: bool,
    /// The type of Q
    #[arg(long, value_enum, default_value_t)]
    #[serde(default)]
    pub dtype: DType,
    /// The type of K and V: e4m3, or that of Q [default: --dtype]
    #[arg(long, value_enum)]
    pub cache_dtype: Option<DType>,
    #[command(flatten)]
    #[serde(flatten)]
    pub options: Options,
    /// Give this share of the keys next to no weight, in runs of 128
    #[arg(long, value_name = "SHARE")]
    pub faint: Option<f64>,
    /// Give each head a sink
    #[arg(long)]
    #[serde(default)]
    pub sinks: bool,
    /// Give each query a list of N random keys to read
    #[arg(long, value_name = "N")]
    pub indices: Option<usize>,
    #[command(flatten)]
    pub compressed: Option<Pool>,

    // The rest are for prefill.
    /// The queries and the keys of each sequence, in self-attention.
    #[arg(skip)]
    pub len: Option<usize>,
    /// In a mixed step, the queries of each sequence. They lie in one packed tensor.
    #[arg(skip)]
    pub q_lens: Option<Vec<usize>>,
    /// How many sequences each pair of `q_lens` and `lens` stood for in the file.
    #[arg(skip)]
    pub repeats: Option<Vec<usize>>,
    #[arg(skip)]
    pub causal: Option<bool>,
    /// Whether heads have the standard ALiBi slopes.
    #[arg(skip)]
    #[serde(default)]
    pub alibi: bool,
    #[arg(skip)]
    pub bias: Option<Bias>,
    #[arg(skip)]
    pub mask: Option<Mask>,
}

fn list_or_null<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<usize>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

impl Shape {
    pub fn batch(&self) -> usize {
        self.batch.unwrap_or(self.lens.len())
    }

    pub fn value_dim(&self) -> usize {
        self.value_dim.unwrap_or(self.dim)
    }

    /// Tokens in a page, or zero for a dense cache.
    pub fn page(&self) -> usize {
        self.page.unwrap_or(if self.len.is_some() { 0 } else { DEFAULT_PAGE })
    }

    /// A mixed step is by default, and so are draft tokens, which do not see the drafts after them.
    fn is_causal(&self) -> bool {
        self.causal.unwrap_or(self.q_lens.is_some() || self.len.is_none() && self.max_q_len() > 1)
    }

    pub fn kv_len(&self, sequence: usize) -> usize {
        self.lens[sequence % self.lens.len()]
    }

    pub fn q_len(&self, sequence: usize) -> usize {
        self.q_lens.as_ref().map_or(self.q_len.unwrap_or(1), |q_lens| q_lens[sequence])
    }

    /// The key count of each sequence.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        (0..self.batch()).map(|sequence| self.kv_len(sequence))
    }

    /// The sequence and the query of each token of Q, in order.
    pub fn all_queries(&self) -> impl Iterator<Item = (usize, usize)> {
        (0..self.batch()).flat_map(|at| (0..self.q_len(at)).map(move |query| (at, query)))
    }

    pub fn compressed_indices(&self) -> Option<usize> {
        self.compressed?.indices
    }

    pub fn max_kv_len(&self) -> usize {
        self.lens.iter().take(self.batch()).copied().fold(0, usize::max)
    }

    pub fn max_q_len(&self) -> usize {
        self.q_lens.iter().flatten().copied().fold(self.q_len(0), usize::max)
    }

    /// Only prefill over a full dense cache runs without them.
    pub fn has_lengths_on_device(&self) -> bool {
        self.phase == Phase::Decode || self.page() > 0 || self.q_lens.is_some()
    }

    /// What to say of a right edge that changes nothing. A single query stands at the last key, so it is causal too.
    pub fn idle_right_edge(&self) -> Option<String> {
        self.options.window.idle_right_edge(self.is_causal() || self.max_q_len() == 1)
    }

    pub fn bias_strides(&self) -> ScoreStrides {
        let keys = self.max_kv_len();
        ScoreStrides::new(0, limits::product(&[self.max_q_len(), keys]), keys)
    }

    /// The checked problem. Every sequence has room for the longest.
    pub fn problem(&self) -> Result<Problem> {
        ensure!(!self.lens.is_empty(), "lens is empty, but must hold at least one length");
        ensure!(self.batch() > 0, "batch is 0, but must be at least 1");
        ensure!(self.max_q_len() > 0, "q_len is 0, but must be at least 1");
        let add = |sum: usize, &q_len| sum.saturating_add(q_len);
        let pool = self.compressed.map(|Pool { ratio, indices }| {
            // The library refuses a ratio of zero.
            Compressed::new(self.cache(self.max_kv_len() / ratio.max(1)), ratio)
                .set(indices, Compressed::with_indices)
        });
        // In prefill, rows of the bias and the mask end at the last key, not at the end of its page. A CSR table
        // has no width to tell it by.
        let max_kv_len = (self.phase == Phase::Prefill || self.csr).then(|| self.max_kv_len());
        let cache = match self.padded_cache() {
            Cache::Paged { pages, page_size, .. } if self.csr => {
                Cache::csr(pages, page_size, pages)
            }
            _ if self.csr => bail!("csr is set, but needs pages"),
            cache => cache,
        };
        let problem = (self.bare_problem(self.heads, cache))
            .with_batch(self.batch())
            .with_q_len(self.max_q_len())
            .with_kv_heads(self.kv_heads)
            .with_causal(self.is_causal())
            .set(
                self.q_lens.as_ref().map(|all| all.iter().fold(0, add)),
                Problem::with_packed_queries,
            )
            .set(max_kv_len, Problem::with_max_kv_len)
            .set(self.alibi.then_some(HeadValues::PerHead), Problem::with_alibi_slopes)
            .set(self.bias_type()?, |problem, bias| problem.with_bias(bias, self.bias_strides()))
            .set(self.mask.map(|_| mask::strides(self.max_kv_len())), Problem::with_mask)
            .set(self.values_in_keys.then_some(()), |problem, ()| problem.with_values_in_keys())
            .set(self.indices, Problem::with_indices)
            .set(pool, Problem::with_compressed);
        let problem = self.approximate(self.options.apply_to(problem))?;
        problem.sizes()?;
        Ok(problem)
    }

    /// One query in `heads` heads, with the types, dims, softcap and sinks, but no positions.
    pub fn bare_problem(&self, heads: usize, cache: Cache) -> Problem {
        Problem::new(self.dtype.into(), heads, self.dim, cache)
            .with_cache_dtype(self.kv_dtype())
            .with_value_dim(self.value_dim())
            .set(self.sinks.then_some(HeadValues::PerHead), Problem::with_sinks)
            .set(self.options.softcap, Problem::with_softcap)
    }

    fn bias_type(&self) -> Result<Option<BiasType>> {
        Ok(match (self.bias, self.dtype) {
            (None, _) => None,
            (Some(Bias::F32), _) => Some(BiasType::F32),
            (Some(Bias::Bf16), DType::Bf16 | DType::E4m3) | (Some(Bias::F16), DType::F16) => {
                Some(BiasType::Output)
            }
            _ => bail!("bias must be f32 or the same as dtype, or bf16 for e4m3"),
        })
    }

    /// The cache, also where a CSR table names the same pages.
    pub fn padded_cache(&self) -> Cache {
        self.cache(self.max_kv_len())
    }

    /// Where each sequence's pages start in a CSR table, if there is one, and where the last's end.
    pub fn page_offsets(&self) -> Option<Vec<i32>> {
        let offset = |sequence| (sequence * self.max_kv_len().div_ceil(self.page())) as i32;
        self.csr.then(|| (0..=self.batch()).map(offset).collect())
    }

    fn cache(&self, len: usize) -> Cache {
        match self.page() {
            0 => Cache::dense(len),
            page => {
                let table_width = len.div_ceil(page);
                Cache::paged(limits::product(&[self.batch(), table_width]), page, table_width)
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
        let right = if self.is_causal() { 0 } else { edge(self.options.window.right) };
        let start = position.saturating_sub(edge(self.options.window.left)).clamp(0, keys);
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
    use crate::workload::{Phase, Shape};
    use fmha::Cache;

    const HEADS: &str = r#""heads": 4, "kv_heads": 2, "dim": 64"#;

    #[test]
    fn decode_defaults_to_pages_of_16_with_room_for_the_longest() {
        let cache = |keys: &str| {
            let shape = Shape::with_keys(
                Phase::Decode,
                &format!(r#"{HEADS}, "lens": [100, 7], "batch": 3 {keys}"#),
            );
            shape.problem().unwrap().cache()
        };
        assert_eq!(cache(""), Cache::paged(21, 16, 7));
        assert_eq!(cache(r#", "page": 0"#), Cache::dense(100));
        assert_eq!(cache(r#", "csr": true"#), Cache::csr(21, 16, 21));
    }
}
