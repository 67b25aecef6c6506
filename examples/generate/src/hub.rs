//! Models from the Hugging Face hub, through its own client, which knows the user's cache and login.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

const FILES: [&str; 3] = ["config.json", "tokenizer.json", "model*.safetensors*"];

/// Downloads whatever the cache lacks of a model, and gives its folder there.
pub fn download(name: &str) -> Result<PathBuf> {
    let output = Command::new("hf")
        .args(["download", "--quiet"])
        .args(FILES.iter().flat_map(|pattern| ["--include", pattern]))
        .args(["--", name])
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run `hf`: get it with `pip install huggingface_hub`, or give --folder")?;
    ensure!(output.status.success(), "`hf` could not download {name}");
    let printed = String::from_utf8(output.stdout)?;
    Ok(printed.lines().last().context("`hf` named no folder")?.into())
}
