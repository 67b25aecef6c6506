//! The description of a generated decode step.

use anyhow::{Result, ensure};
use fmha::{Cache, Problem, Splits};
use serde::Deserialize;

use crate::limits;
use crate::options::{DType, Layout, Window};

/// The page size that servers use most.
pub const DEFAULT_PAGE: usize = 16;

/// One entry of the shapes file.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shape {
    pub name: String,
    /// Key counts, repeated until the batch is full.
    pub lens: Vec<usize>,
    pub batch: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    #[serde(default = "one")]
    pub q_len: usize,
    /// Tokens in a page, or zero for a dense cache.
    #[serde(default = "default_page")]
    pub page: usize,
    #[serde(default)]
    pub layout: Layout,
    #[serde(default)]
    pub dtype: DType,
    #[serde(default)]
    pub window: Window,
    pub softcap: Option<f32>,
    #[serde(default)]
    pub batch_invariant: bool,
}

fn one() -> usize {
    1
}

fn default_page() -> usize {
    DEFAULT_PAGE
}

impl Shape {
    /// The key count of each sequence.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.lens.iter().copied().cycle().take(self.batch)
    }

    /// The checked problem. Every sequence has room for the longest, as it does for the peers.
    pub fn problem(&self) -> Result<Problem> {
        ensure!(!self.lens.is_empty(), "lens is empty, but must hold at least one length");
        ensure!(self.batch > 0, "batch is 0, but must be at least 1");
        ensure!(self.q_len > 0, "q_len is 0, but must be at least 1");
        let longest = self.lens.iter().take(self.batch).copied().fold(0, usize::max);
        let cache = match self.page {
            0 => Cache::dense(longest),
            page => {
                let table_width = longest.div_ceil(page);
                Cache::paged(limits::product(&[self.batch, table_width]), page, table_width)
            }
        };
        let problem = self.problem_over(self.heads, cache);
        let problem = problem
            .with_batch(self.batch)
            .with_kv_heads(self.kv_heads)
            .with_layout(self.layout.into())
            .with_splits(if self.batch_invariant {
                Splits::BatchInvariant
            } else {
                Splits::Balanced
            });
        problem.sizes()?;
        Ok(problem)
    }

    /// The same mathematics for one sequence, with `heads` query heads on one KV head.
    pub fn problem_over(&self, heads: usize, cache: Cache) -> Problem {
        let problem = Problem::new(self.dtype.into(), heads, self.dim, cache)
            .with_kv_heads(1)
            .with_q_len(self.q_len)
            // Draft tokens do not see the drafts after them.
            .with_causal(self.q_len > 1)
            .with_window(self.window.left, self.window.right);
        match self.softcap {
            Some(softcap) => problem.with_softcap(softcap),
            None => problem,
        }
    }

    /// The bytes of K and V that some query sees: the least that a call can read.
    pub fn visible_bytes(&self) -> usize {
        let reach = self.window.left.map_or(usize::MAX, |left| left.saturating_add(self.q_len));
        let keys: usize = self.lengths().map(|len| len.min(reach)).sum();
        2 * keys * self.kv_heads * self.dim * fmha::DType::from(self.dtype).bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shape(extra_keys: &str) -> Shape {
        let keys = r#""name": "", "lens": [100, 7], "batch": 3, "heads": 4, "kv_heads": 2"#;
        serde_json::from_str(&format!(r#"{{{keys}, "dim": 64 {extra_keys}}}"#)).unwrap()
    }

    #[test]
    fn the_default_is_pages_of_16_with_room_for_the_longest() {
        assert_eq!(shape("").problem().unwrap().cache(), Cache::paged(21, 16, 7));
        assert_eq!(shape(r#", "page": 0"#).problem().unwrap().cache(), Cache::dense(100));
    }

    #[test]
    fn only_visible_keys_count_as_read() {
        let bytes_per_key = 2 * 64 * 4;
        assert_eq!(shape("").visible_bytes(), (100 + 7 + 100) * bytes_per_key);
        let windowed = shape(r#", "q_len": 4, "window": [15, 0]"#);
        assert_eq!(windowed.visible_bytes(), (19 + 7 + 19) * bytes_per_key);
    }
}
