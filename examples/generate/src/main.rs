//! The command line, and the way from text to tokens and back.

use std::fs;
use std::io::{Write, stdout};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use fmha::{Device, EmulatorOptions};
use fmha_generate::attention::{Paged, gpu_or_emulator};
use fmha_generate::{Model, compare, generate, hub};
use tokenizers::Tokenizer;

/// Generates text from a Llama model, with all attention through fmha.
#[derive(Parser)]
struct Args {
    /// The text to continue.
    prompt: String,
    /// A model on the Hugging Face hub, which `hf` downloads.
    #[arg(long, value_name = "NAME", default_value = "HuggingFaceTB/SmolLM2-135M-Instruct")]
    model: String,
    /// A folder with config.json, tokenizer.json and safetensors weights, in place of the hub.
    #[arg(long, value_name = "PATH", conflicts_with = "model")]
    folder: Option<PathBuf>,
    /// Put the prompt as a user's turn in ChatML, and generate the reply.
    #[arg(long)]
    chat: bool,
    /// The most tokens to generate.
    #[arg(long, value_name = "N", default_value = "32")]
    tokens: NonZeroUsize,
    /// Also run plain attention, and exit with 1 unless fmha agrees with it.
    #[arg(long)]
    compare: bool,
    /// Use the emulator even if there is a GPU.
    #[arg(long)]
    emulator: bool,
}

fn main() -> ExitCode {
    run(Args::parse()).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn run(args: Args) -> Result<ExitCode> {
    let folder = args.folder.map_or_else(|| hub::download(&args.model), Ok)?;
    let model = Model::load(&folder)?;
    let tokenizer = read_tokenizer(&folder.join("tokenizer.json"))?;
    let prompt = encode(&tokenizer, &args.prompt, args.chat)?;
    let new_tokens = args.tokens.get();
    model.config().check_request(&prompt, new_tokens)?;

    let device = if args.emulator {
        Device::emulator(EmulatorOptions::default())
    } else {
        gpu_or_emulator()
    }?;
    let mut attention = Paged::new(&device, model.config(), prompt.len(), new_tokens)?;
    eprintln!("{} prompt tokens, attention on {}", prompt.len(), device.info().name);

    let mut out = stdout().lock();
    if args.compare {
        let agreement = compare(&model, &mut attention, &prompt, new_tokens)?;
        let text = tokenizer.decode(&agreement.tokens, true).map_err(Error::from_boxed)?;
        writeln!(out, "{text}\n\n{agreement}")?;
        return Ok(if agreement.holds() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }

    let mut decoder = tokenizer.decode_stream(true);
    generate(&model, &mut attention, &prompt, new_tokens, |token| {
        // A token may end in the middle of a character, which then comes with the next.
        let text = decoder.step(token).map_err(Error::from_boxed)?.unwrap_or_default();
        write!(out, "{text}")?;
        Ok(out.flush()?)
    })?;
    writeln!(out)?;
    Ok(ExitCode::SUCCESS)
}

fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let read = || -> Result<Tokenizer> {
        let mut tokenizer: Tokenizer =
            fs::read_to_string(path)?.parse().map_err(Error::from_boxed)?;
        // A file saved during training may ask for both, and either would change the prompt.
        tokenizer.with_padding(None).with_truncation(None).map_err(Error::from_boxed)?;
        Ok(tokenizer)
    };
    read().with_context(|| path.display().to_string())
}

fn encode(tokenizer: &Tokenizer, prompt: &str, chat: bool) -> Result<Vec<u32>> {
    let text = if chat {
        ensure!(
            tokenizer.token_to_id("<|im_start|>").is_some(),
            "--chat writes ChatML, but the tokenizer has no <|im_start|>"
        );
        format!("<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n")
    } else {
        prompt.to_owned()
    };
    Ok(tokenizer.encode(text, true).map_err(Error::from_boxed)?.get_ids().to_vec())
}
