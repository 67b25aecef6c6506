//! A model folder with SmolLM2's heads, random weights, and words such as `w7` for tokens.

use std::fs;
use std::path::Path;

use fmha::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value, json};
use tempfile::TempDir;

const VOCAB: usize = 200;
const HIDDEN: usize = 96;
const INNER: usize = 128;
const LAYERS: usize = 3;
const HEADS: usize = 9;
const KV_HEADS: usize = 3;
const HEAD_DIM: usize = 64;

pub fn prompt(len: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(2);
    (0..len).map(|_| random.u32(..VOCAB as u32)).collect()
}

pub fn folder() -> TempDir {
    folder_with(json!({}))
}

/// Its `config.json` has these changes, and its weights stay the same.
pub fn folder_with(changes: Value) -> TempDir {
    let mut config = json!({
        "model_type": "llama",
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": INNER,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());

    let vocab: Map<_, _> = (0..VOCAB).map(|id| (format!("w{id}"), json!(id))).collect();
    let tokenizer = json!({
        "pre_tokenizer": { "type": "Whitespace" },
        "model": { "type": "WordLevel", "vocab": vocab, "unk_token": "w0" },
    });

    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    write_weights(folder.path());
    folder
}

fn shapes() -> Vec<(String, Vec<usize>)> {
    let mut shapes = vec![
        ("model.embed_tokens.weight".to_owned(), vec![VOCAB, HIDDEN]),
        ("model.norm.weight".to_owned(), vec![HIDDEN]),
        ("lm_head.weight".to_owned(), vec![VOCAB, HIDDEN]),
    ];
    for layer in 0..LAYERS {
        let modules = [
            ("input_layernorm", vec![HIDDEN]),
            ("self_attn.q_proj", vec![HEADS * HEAD_DIM, HIDDEN]),
            ("self_attn.k_proj", vec![KV_HEADS * HEAD_DIM, HIDDEN]),
            ("self_attn.v_proj", vec![KV_HEADS * HEAD_DIM, HIDDEN]),
            ("self_attn.o_proj", vec![HIDDEN, HEADS * HEAD_DIM]),
            ("post_attention_layernorm", vec![HIDDEN]),
            ("mlp.gate_proj", vec![INNER, HIDDEN]),
            ("mlp.up_proj", vec![INNER, HIDDEN]),
            ("mlp.down_proj", vec![HIDDEN, INNER]),
        ];
        shapes.extend(
            modules.map(|(name, shape)| (format!("model.layers.{layer}.{name}.weight"), shape)),
        );
    }
    shapes
}

/// Each matrix keeps the variance of its input, so scores spread by about 1. With the small weights
/// that training starts from, attention would be nearly uniform and hide a wrong key.
fn random_bytes(random: &mut fastrand::Rng, shape: &[usize]) -> Vec<u8> {
    let (centre, reach) = match *shape {
        [_, inputs] => (0.0, (3.0 / inputs as f32).sqrt()),
        _ => (1.0, 0.5),
    };
    (0..shape.iter().product())
        .flat_map(|_| bf16::from_f32(centre + reach * (2.0 * random.f32() - 1.0)).to_le_bytes())
        .collect()
}

/// Writes two shards and their index. The real model covers the single file.
fn write_weights(folder: &Path) {
    let mut random = fastrand::Rng::with_seed(1);
    let mut weight_map = Map::new();
    let shapes = shapes();
    for (number, shard) in shapes.chunks(shapes.len().div_ceil(2)).enumerate() {
        let file = format!("model-{number}.safetensors");
        let data: Vec<_> =
            shard.iter().map(|(_, shape)| random_bytes(&mut random, shape)).collect();
        let views = shard.iter().zip(&data).map(|((name, shape), bytes)| {
            (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.join(&file)).unwrap();
        weight_map.extend(shard.iter().map(|(name, _)| (name.clone(), json!(file))));
    }
    let index = json!({ "weight_map": weight_map });
    fs::write(folder.join("model.safetensors.index.json"), index.to_string()).unwrap();
}
