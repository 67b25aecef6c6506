//! Attention as its formula reads, sharing no code with `fmha`.

use anyhow::Result;
use fmha::bf16;

use super::{Attention, NewTokens};
use crate::layers::dot;
use crate::{Config, Heads};

/// Sums in f32, and passes inputs, scores, weights and outputs through a rounding.
pub struct Plain {
    heads: Heads,
    round: fn(f32) -> f32,
    layers: Vec<History>,
}

/// Each is `[tokens, kv_heads, dim]`.
#[derive(Clone, Default)]
struct History {
    k: Vec<f32>,
    v: Vec<f32>,
}

impl Plain {
    pub fn in_f32(config: &Config) -> Self {
        let layers = vec![History::default(); config.num_hidden_layers];
        Self { heads: config.heads(), round: |x| x, layers }
    }

    pub fn in_bf16(config: &Config) -> Self {
        Self { round: |x| bf16::from_f32(x).to_f32(), ..Self::in_f32(config) }
    }

    /// The output of one query in one head.
    fn row(&self, history: &History, position: usize, head: usize, query: &[f32]) -> Vec<f32> {
        let Self { heads, round, .. } = *self;
        let kv_head = head / (heads.q / heads.kv);
        let keys = history.k.chunks(heads.dim).skip(kv_head).step_by(heads.kv);
        let values = history.v.chunks(heads.dim).skip(kv_head).step_by(heads.kv);

        let scale = (heads.dim as f32).sqrt().recip();
        let scores: Vec<f32> =
            keys.take(position + 1).map(|key| round(scale * dot(query, key))).collect();
        let largest = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let total: f32 = scores.iter().map(|score| (score - largest).exp()).sum();

        let mut out = vec![0.0; heads.dim];
        for (score, value) in scores.iter().zip(values) {
            let weight = round((score - largest).exp() / total);
            out.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
        }
        out.into_iter().map(round).collect()
    }
}

impl Attention for Plain {
    fn attend(&mut self, layer: usize, new: NewTokens) -> Result<Vec<f32>> {
        let Self { heads, round, .. } = *self;
        self.layers[layer].k.extend(new.k.into_iter().map(round));
        self.layers[layer].v.extend(new.v.into_iter().map(round));
        let q: Vec<f32> = new.q.into_iter().map(round).collect();

        let mut out = Vec::with_capacity(q.len());
        for (position, token) in new.positions.zip(q.chunks(heads.q_width())) {
            for (head, query) in token.chunks(heads.dim).enumerate() {
                out.extend(self.row(&self.layers[layer], position, head, query));
            }
        }
        Ok(out)
    }
}
