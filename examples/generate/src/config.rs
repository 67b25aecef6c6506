//! A model's `config.json`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};

/// The sizes and constants of a Llama model, under the names that its file gives them.
#[derive(Debug, Deserialize)]
pub struct Config {
    pub(crate) vocab_size: usize,
    pub(crate) hidden_size: usize,
    pub(crate) intermediate_size: usize,
    pub(crate) num_hidden_layers: usize,
    pub(crate) rms_norm_eps: f32,
    #[serde(default)]
    pub(crate) tie_word_embeddings: bool,
    max_position_embeddings: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rope_theta: Option<f64>,
    /// Where newer files keep `rope_theta`.
    #[serde(default)]
    rope_parameters: Value,
    /// One id, or a list.
    #[serde(default)]
    eos_token_id: Value,
}

/// The shape of one token's queries, keys and values.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    /// The number of query heads.
    pub q: usize,
    /// The number of key and value heads.
    pub kv: usize,
    /// The elements in one head.
    pub dim: usize,
}

impl Heads {
    pub(crate) fn q_width(self) -> usize {
        self.q * self.dim
    }

    pub(crate) fn kv_width(self) -> usize {
        self.kv * self.dim
    }
}

impl Config {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let parse = || -> Result<Self> {
            let text = fs::read_to_string(path)?;
            refuse_other_architectures(&serde_json::from_str(&text)?)?;
            let config: Self = serde_json::from_str(&text)?;
            config.check_sizes()?;
            Ok(config)
        };
        parse().with_context(|| path.display().to_string())
    }

    /// The shape of attention in every layer.
    pub fn heads(&self) -> Heads {
        let q = self.num_attention_heads;
        let dim = self.head_dim.unwrap_or(self.hidden_size / q);
        Heads { q, kv: self.num_key_value_heads.unwrap_or(q), dim }
    }

    /// Refuses a prompt, and a number of tokens to follow it, that the model cannot take.
    pub fn check_request(&self, prompt: &[u32], new_tokens: usize) -> Result<()> {
        let Self { vocab_size, max_position_embeddings: limit, .. } = *self;
        let largest = *prompt.iter().max().context("the prompt has no tokens")? as usize;
        ensure!(
            largest < vocab_size,
            "the prompt has token {largest}, but vocab_size is {vocab_size}"
        );
        ensure!(
            prompt.len().saturating_add(new_tokens) <= limit,
            "{} prompt tokens and {new_tokens} new ones exceed max_position_embeddings ({limit})",
            prompt.len()
        );
        Ok(())
    }

    pub(crate) fn rope_theta(&self) -> f64 {
        self.rope_parameters["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0)
    }

    pub(crate) fn ends_text(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Value::Array(ids) => ids.iter().any(|id| *id == token),
            id => *id == token,
        }
    }

    fn check_sizes(&self) -> Result<()> {
        for (name, size) in [
            ("vocab_size", self.vocab_size),
            ("hidden_size", self.hidden_size),
            ("intermediate_size", self.intermediate_size),
            ("num_hidden_layers", self.num_hidden_layers),
            ("num_attention_heads", self.num_attention_heads),
        ] {
            ensure!(size > 0, "{name} is 0, but must be at least 1");
        }
        let Heads { q, kv, dim } = self.heads();
        ensure!(
            q.is_multiple_of(kv),
            "num_key_value_heads is {kv}, but must divide num_attention_heads ({q})"
        );
        ensure!(dim > 0 && dim % 2 == 0, "head_dim is {dim}, but must be even and above 0");
        Ok(())
    }
}

/// These settings change what a model computes, so ignoring one would give wrong text silently.
fn refuse_other_architectures(file: &Value) -> Result<()> {
    let model_type = &file["model_type"];
    ensure!(model_type == "llama", "model_type is {model_type}, but only \"llama\" is implemented");
    for (name, implemented) in [
        ("hidden_act", json!("silu")),
        ("attention_bias", json!(false)),
        ("mlp_bias", json!(false)),
        ("sliding_window", Value::Null),
        ("quantization_config", Value::Null),
        ("rope_scaling", Value::Null),
        ("rope_interleaved", json!(false)),
        ("partial_rotary_factor", json!(1.0)),
        ("rope_parameters.type", json!("default")),
        ("rope_parameters.rope_type", json!("default")),
        ("rope_parameters.partial_rotary_factor", json!(1.0)),
    ] {
        let value = name.split('.').fold(file, |object, key| &object[key]);
        ensure!(
            value.is_null() || *value == implemented,
            "{name} is {value}, but only {implemented} is implemented"
        );
    }
    Ok(())
}
