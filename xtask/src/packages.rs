//! `cargo xtask check-packages`: what a user would download works without the checkout.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use flate2::read::GzDecoder;

use crate::{process, root};

/// The most that crates.io accepts.
const MAX_CRATE_BYTES: u64 = 10_000_000;
const LICENCES: [&str; 2] = ["LICENSE-APACHE", "LICENSE-MIT"];
/// These are tools, or are installed in their own ecosystem's way.
const UNPUBLISHED: [&str; 4] = ["fmha-c", "fmha-generate", "fmha-python", "xtask"];
/// Every published crate has the workspace's version.
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Packages the published crates, and runs programs built from nothing else.
pub fn check() -> Result<()> {
    let temporary = tempfile::tempdir()?;
    let outside = temporary.path();
    let mut patches = String::from("[patch.crates-io]\n");
    for archive in package(&outside.join("target"))? {
        patches += &unpack(&archive, outside)?;
    }
    // Cargo applies this to all that lies below, in place of the versions on the registry.
    fs::create_dir(outside.join(".cargo"))?;
    fs::write(outside.join(".cargo/config.toml"), patches)?;
    fs::copy(root().join("rust-toolchain.toml"), outside.join("rust-toolchain.toml"))?;

    process::run(cargo_run(&write_program(outside)?).env("CUDA_VISIBLE_DEVICES", ""))?;
    let cli = outside.join(format!("fmha-cli-{VERSION}"));
    // Its lock file names the packaged crates as if they came from the registry.
    fs::copy(root().join("Cargo.lock"), cli.join("Cargo.lock"))?;
    process::run(cargo_run(&cli).args(["--", "decode", "--device", "emu-sm90"]))
}

/// Makes a `.crate` archive of each published crate.
fn package(target_dir: &Path) -> Result<Vec<PathBuf>> {
    let mut cargo = Command::new("cargo");
    cargo.args(["package", "--workspace", "--no-verify", "--allow-dirty"]);
    cargo.args(UNPUBLISHED.iter().flat_map(|name| ["--exclude", name]));
    process::run(cargo.arg("--target-dir").arg(target_dir).current_dir(root()))?;
    let entries = fs::read_dir(target_dir.join("package"))?.map(|entry| Ok(entry?.path()));
    let mut archives = entries.collect::<Result<Vec<_>>>()?;
    archives.retain(|path| path.extension() == Some(OsStr::new("crate")));
    Ok(archives)
}

/// Checks an archive and unpacks it. Returns the line that patches it in.
fn unpack(archive: &Path, outside: &Path) -> Result<String> {
    let folder = archive.file_stem().unwrap_or_default().to_string_lossy();
    let bytes = fs::metadata(archive)?.len();
    println!("{folder}: {bytes} bytes");
    ensure!(bytes <= MAX_CRATE_BYTES, "{folder} is over the limit of {MAX_CRATE_BYTES} bytes");

    tar::Archive::new(GzDecoder::new(File::open(archive)?)).unpack(outside)?;
    for licence in LICENCES {
        let packaged = fs::read(outside.join(&*folder).join(licence)).ok();
        ensure!(packaged == Some(fs::read(root().join(licence))?), "{folder} lacks {licence}");
    }
    let name = folder.trim_end_matches(&format!("-{VERSION}"));
    Ok(format!("{name} = {{ path = \"{folder}\" }}\n"))
}

/// A user's project, whose source is the library's own example. That checks its result.
fn write_program(outside: &Path) -> Result<PathBuf> {
    let program = outside.join("program");
    fs::create_dir_all(program.join("src"))?;
    let manifest = format!(
        "[package]\nname = \"program\"\nedition = \"2024\"\n\n\
         [dependencies]\nfmha = {{ version = \"{VERSION}\", features = [\"emulator\"] }}\n"
    );
    fs::write(program.join("Cargo.toml"), manifest)?;
    // The same versions of other crates as the checkout's, so that only our packages are on trial.
    fs::copy(root().join("Cargo.lock"), program.join("Cargo.lock"))?;
    let example = outside.join(format!("fmha-{VERSION}/examples/decode.rs"));
    fs::copy(example, program.join("src/main.rs"))?;
    Ok(program)
}

fn cargo_run(project: &Path) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.args(["run", "--quiet", "--target-dir", "../target"]).current_dir(project);
    cargo
}
