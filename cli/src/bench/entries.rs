//! The entries of a shapes file. `bench/shapes.py` reads the same keys.

use std::iter;

use anyhow::{Result, bail, ensure};
use fmha::BiasType;
use serde::Deserialize;

use crate::options::{DType, Layout, Window};
use crate::workload::{DEFAULT_PAGE, Mask, Phase, Pool, Queries, Shape};

/// Far more than a server runs at once, and few enough to list.
const MAX_MIXED_SEQUENCES: usize = 1 << 20;

/// An entry of either list.
pub trait Entry {
    fn name(&self) -> &str;
    fn shape(&self) -> Result<Shape>;
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Decode {
    name: String,
    lens: Vec<usize>,
    batch: usize,
    heads: usize,
    kv_heads: usize,
    dim: usize,
    value_dim: Option<usize>,
    #[serde(default)]
    values_in_keys: bool,
    q_len: Option<usize>,
    page: Option<usize>,
    #[serde(default)]
    layout: Layout,
    #[serde(default)]
    dtype: DType,
    cache_dtype: Option<DType>,
    #[serde(default)]
    sage: bool,
    skip_softmax: Option<f32>,
    faint: Option<f64>,
    #[serde(default)]
    window: Window,
    softcap: Option<f32>,
    #[serde(default)]
    sinks: bool,
    indices: Option<usize>,
    compressed: Option<Pool>,
    #[serde(default)]
    batch_invariant: bool,
}

impl Entry for Decode {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> Result<Shape> {
        let q_len = self.q_len.unwrap_or(1);
        Ok(Shape {
            name: self.name.clone(),
            batch: self.batch,
            lens: self.lens.clone(),
            queries: Queries::Each(q_len),
            heads: self.heads,
            kv_heads: self.kv_heads,
            dim: self.dim,
            value_dim: self.value_dim.unwrap_or(self.dim),
            values_in_keys: self.values_in_keys,
            page: self.page.unwrap_or(DEFAULT_PAGE),
            layout: self.layout,
            dtype: self.dtype,
            cache_dtype: self.cache_dtype,
            sage: self.sage,
            skip_softmax: self.skip_softmax,
            faint: self.faint,
            // Draft tokens do not see the drafts after them.
            causal: q_len > 1,
            window: self.window,
            softcap: self.softcap,
            sinks: self.sinks,
            indices: self.indices,
            compressed: self.compressed,
            batch_invariant: self.batch_invariant,
            ..Shape::default()
        })
    }
}

/// Self-attention if it has `batch` and `len`, or a mixed step if it has `q_lens` and `lens`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Prefill {
    name: String,
    batch: Option<usize>,
    len: Option<usize>,
    q_lens: Option<Vec<usize>>,
    lens: Option<Vec<usize>>,
    /// How many sequences each pair of `q_lens` and `lens` stands for.
    repeats: Option<Vec<usize>>,
    heads: usize,
    kv_heads: usize,
    dim: usize,
    value_dim: Option<usize>,
    #[serde(default)]
    values_in_keys: bool,
    page: Option<usize>,
    #[serde(default)]
    dtype: DType,
    cache_dtype: Option<DType>,
    #[serde(default)]
    sage: bool,
    skip_softmax: Option<f32>,
    faint: Option<f64>,
    causal: Option<bool>,
    #[serde(default)]
    window: Window,
    softcap: Option<f32>,
    #[serde(default)]
    alibi: bool,
    bias: Option<Bias>,
    mask: Option<Mask>,
    #[serde(default)]
    sinks: bool,
    indices: Option<usize>,
    compressed: Option<Pool>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Bias {
    Bf16,
    F16,
    F32,
}

impl Entry for Prefill {
    fn name(&self) -> &str {
        &self.name
    }

    fn shape(&self) -> Result<Shape> {
        let sequences = match (self.batch, self.len, &self.q_lens, &self.lens, &self.repeats) {
            (Some(batch), Some(len), None, None, None) => {
                ensure!(len > 0, "len is 0, but must be at least 1");
                Shape { batch, lens: vec![len], queries: Queries::Each(len), ..Shape::default() }
            }
            (None, None, Some(q_lens), Some(lens), _) => self.mixed_step(q_lens, lens)?,
            _ => bail!("give either batch and len, or q_lens, lens and perhaps repeats"),
        };
        Ok(Shape {
            name: self.name.clone(),
            phase: Phase::Prefill,
            heads: self.heads,
            kv_heads: self.kv_heads,
            dim: self.dim,
            value_dim: self.value_dim.unwrap_or(self.dim),
            values_in_keys: self.values_in_keys,
            page: self.page.unwrap_or(sequences.page),
            dtype: self.dtype,
            cache_dtype: self.cache_dtype,
            sage: self.sage,
            skip_softmax: self.skip_softmax,
            faint: self.faint,
            causal: self.causal.unwrap_or(sequences.causal),
            window: self.window,
            softcap: self.softcap,
            alibi: self.alibi,
            bias: self.bias_type()?,
            mask: self.mask,
            sinks: self.sinks,
            indices: self.indices,
            compressed: self.compressed,
            ..sequences
        })
    }
}

impl Prefill {
    /// The sequences of a mixed step, which is causal and paged unless the entry says otherwise.
    fn mixed_step(&self, q_lens: &[usize], lens: &[usize]) -> Result<Shape> {
        let repeats = self.repeats.clone().unwrap_or_else(|| vec![1; lens.len()]);
        ensure!(
            q_lens.len() == lens.len() && repeats.len() == lens.len(),
            "q_lens, lens and repeats must be equally long"
        );
        ensure!(!q_lens.contains(&0), "q_lens holds 0, but each must be at least 1");
        ensure!(self.bias.is_none() && self.mask.is_none(), "a mixed step takes no bias or mask");
        let batch = repeats.iter().copied().fold(0, usize::saturating_add);
        ensure!(
            (1..=MAX_MIXED_SEQUENCES).contains(&batch),
            "the step has {batch} sequences, but must have 1 to {MAX_MIXED_SEQUENCES}"
        );
        let repeated = |counts: &[usize]| -> Vec<usize> {
            let runs = iter::zip(counts, &repeats);
            runs.flat_map(|(&count, &times)| iter::repeat_n(count, times)).collect()
        };
        Ok(Shape {
            batch,
            lens: repeated(lens),
            queries: Queries::Packed(repeated(q_lens)),
            page: DEFAULT_PAGE,
            causal: true,
            ..Shape::default()
        })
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
}

#[cfg(test)]
pub fn decode_shape(keys: &str) -> Shape {
    shape_with::<Decode>(keys)
}

#[cfg(test)]
pub fn prefill_shape(keys: &str) -> Shape {
    shape_with::<Prefill>(keys)
}

/// The shape of an entry with these JSON `keys` besides its name.
#[cfg(test)]
fn shape_with<E: Entry + serde::de::DeserializeOwned>(keys: &str) -> Shape {
    serde_json::from_str::<E>(&format!(r#"{{"name": "s", {keys}}}"#)).unwrap().shape().unwrap()
}
