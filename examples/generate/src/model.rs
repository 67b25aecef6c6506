//! The Llama architecture, with attention left to the caller.

use std::path::Path;

use anyhow::Result;

use crate::Config;
use crate::attention::{Attention, NewTokens};
use crate::layers::{Linear, RmsNorm, Rotation, add, swiglu};
use crate::weights::Weights;

/// A model's configuration and weights. The keys and values of a text live in an [`Attention`].
pub struct Model {
    config: Config,
    embedding: Linear,
    blocks: Vec<Block>,
    norm: RmsNorm,
    /// Absent when the embedding serves for both.
    head: Option<Linear>,
}

struct Block {
    attention_norm: RmsNorm,
    q: Linear,
    k: Linear,
    v: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    gate: Linear,
    up: Linear,
    down: Linear,
}

impl Model {
    /// Reads `config.json` and the safetensors files of a folder.
    pub fn load(folder: &Path) -> Result<Self> {
        let config = Config::read(&folder.join("config.json"))?;
        let Config { vocab_size, hidden_size, rms_norm_eps, .. } = config;
        let weights = &mut Weights::read(folder)?;
        Ok(Self {
            embedding: Linear::take(weights, "model.embed_tokens", vocab_size, hidden_size)?,
            blocks: (0..config.num_hidden_layers)
                .map(|layer| Block::take(weights, layer, &config))
                .collect::<Result<_>>()?,
            norm: RmsNorm::take(weights, "model.norm", hidden_size, rms_norm_eps)?,
            head: (!config.tie_word_embeddings)
                .then(|| Linear::take(weights, "lm_head", vocab_size, hidden_size))
                .transpose()?,
            config,
        })
    }

    /// Its sizes and constants.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The final state of each of `tokens`, of which the first stands at position `start`.
    pub(crate) fn forward(
        &self,
        attention: &mut dyn Attention,
        start: usize,
        tokens: &[u32],
    ) -> Result<Vec<f32>> {
        let heads = self.config.heads();
        let positions = start..start + tokens.len();
        let rotation = Rotation::new(positions.clone(), heads.dim, self.config.rope_theta());
        let mut state: Vec<f32> =
            tokens.iter().flat_map(|&token| self.embedding.row(token as usize)).copied().collect();

        for (layer, block) in self.blocks.iter().enumerate() {
            let x = block.attention_norm.apply(&state);
            let new = NewTokens {
                positions: positions.clone(),
                q: rotation.apply(block.q.apply(&x), heads.q),
                k: rotation.apply(block.k.apply(&x), heads.kv),
                v: block.v.apply(&x),
            };
            add(&mut state, &block.out.apply(&attention.attend(layer, new)?));

            let x = block.mlp_norm.apply(&state);
            add(&mut state, &block.down.apply(&swiglu(&block.gate.apply(&x), &block.up.apply(&x))));
        }
        Ok(state)
    }

    /// `[tokens, vocab_size]`, from any rows of what [`Model::forward`] gave.
    pub(crate) fn logits(&self, states: &[f32]) -> Vec<f32> {
        self.head.as_ref().unwrap_or(&self.embedding).apply(&self.norm.apply(states))
    }
}

impl Block {
    fn take(weights: &mut Weights, layer: usize, config: &Config) -> Result<Self> {
        let Config { hidden_size: hidden, intermediate_size: inner, rms_norm_eps, .. } = *config;
        let (q_width, kv_width) = (config.heads().q_width(), config.heads().kv_width());
        let name = |module| format!("model.layers.{layer}.{module}");
        let mut norm = |module| RmsNorm::take(weights, &name(module), hidden, rms_norm_eps);
        let attention_norm = norm("input_layernorm")?;
        let mlp_norm = norm("post_attention_layernorm")?;
        let mut linear =
            |module, outputs, inputs| Linear::take(weights, &name(module), outputs, inputs);
        Ok(Self {
            attention_norm,
            q: linear("self_attn.q_proj", q_width, hidden)?,
            k: linear("self_attn.k_proj", kv_width, hidden)?,
            v: linear("self_attn.v_proj", kv_width, hidden)?,
            out: linear("self_attn.o_proj", hidden, q_width)?,
            mlp_norm,
            gate: linear("mlp.gate_proj", inner, hidden)?,
            up: linear("mlp.up_proj", inner, hidden)?,
            down: linear("mlp.down_proj", hidden, inner)?,
        })
    }
}
