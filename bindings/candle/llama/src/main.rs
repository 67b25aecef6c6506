//! Runs candle-transformers' own Llama with and without its feature `flash-attn`, which is patched to be fmha.
//!
//! ```sh
//! cargo run --release -- FOLDER [PROMPT]
//! ```
//!
//! The folder holds a model's `config.json`, `tokenizer.json` and `model.safetensors`.

use std::error::Error;
use std::path::Path;
use std::{env, fs};

use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::llama::{Cache, Llama, LlamaConfig};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const PROMPT: &str = "The river Seine rises in Burgundy, and flows through Paris to";
const NEW_TOKENS: usize = 64;

struct Model {
    llama: Llama,
    cache: Cache,
    device: Device,
}

impl Model {
    fn load(folder: &Path, dtype: DType, uses_fmha: bool, device: &Device) -> Result<Self> {
        let config: LlamaConfig = serde_json::from_slice(&fs::read(folder.join("config.json"))?)?;
        let (config, weights) =
            (config.into_config(uses_fmha), fs::read(folder.join("model.safetensors"))?);
        Ok(Self {
            llama: Llama::load(
                VarBuilder::from_buffered_safetensors(weights, dtype, device)?,
                &config,
            )?,
            cache: Cache::new(true, dtype, &config, device)?,
            device: device.clone(),
        })
    }

    /// The logits after `tokens`, of which the first `cached` have been seen.
    fn logits(&mut self, tokens: &[u32], cached: usize) -> Result<Vec<f32>> {
        let new = Tensor::new(&tokens[cached..], &self.device)?.unsqueeze(0)?;
        Ok(self.llama.forward(&new, cached, &mut self.cache)?.squeeze(0)?.to_vec1()?)
    }
}

fn main() -> Result<()> {
    let folder = env::args().nth(1).ok_or("usage: llama FOLDER [PROMPT]")?;
    let (folder, prompt) = (Path::new(&folder), env::args().nth(2).unwrap_or(PROMPT.to_owned()));
    let (tokenizer, device) =
        (Tokenizer::from_file(folder.join("tokenizer.json"))?, Device::new_cuda(0)?);
    let mut exact = Model::load(folder, DType::F32, false, &device)?;
    let mut plain = Model::load(folder, DType::BF16, false, &device)?;
    let mut fused = Model::load(folder, DType::BF16, true, &device)?;

    // All three are fed the tokens that f32 chooses.
    let (mut tokens, mut cached) = (tokenizer.encode(prompt, true)?.get_ids().to_vec(), 0);
    let (mut plain_error, mut fused_error, mut widest_tie, mut same_choices) = (0.0, 0.0, 0.0, 0);
    for _ in 0..NEW_TOKENS {
        let [exact, plain, fused] =
            [&mut exact, &mut plain, &mut fused].map(|it| it.logits(&tokens, cached));
        let (exact, plain, fused) = (exact?, plain?, fused?);
        plain_error = distance(&plain, &exact).max(plain_error);
        fused_error = distance(&fused, &exact).max(fused_error);
        widest_tie = (exact[best(&exact)] - exact[best(&fused)]).max(widest_tie);
        same_choices += usize::from(best(&fused) == best(&plain));
        cached = tokens.len();
        tokens.push(best(&exact) as u32);
    }
    println!("{}", tokenizer.decode(&tokens, true)?);
    println!(
        "largest logit error: {fused_error:.3} with fmha, {plain_error:.3} with plain attention in bf16"
    );
    println!("they chose the same token {same_choices} times of {NEW_TOKENS}");
    if fused_error.max(widest_tie) > 2.0 * plain_error {
        return Err("fmha is further from f32 than twice the error of bf16 itself".into());
    }
    Ok(())
}

fn best(logits: &[f32]) -> usize {
    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0)
}

/// Infinite for a NaN, which a maximum would drop.
fn distance(found: &[f32], exact: &[f32]) -> f32 {
    let gaps = found.iter().zip(exact).map(|(found, exact)| (found - exact).abs());
    gaps.map(|gap| if gap.is_nan() { f32::INFINITY } else { gap }).fold(0.0, f32::max)
}
