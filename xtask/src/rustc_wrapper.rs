//! Stands between cargo and rustc, so that the PTX does not depend on where the checkout lies.
//!
//! Cargo hashes the absolute path of a crate outside the workspace (`fmha-abi`, `core`) into
//! `-C metadata`. That decides symbol names, which decide the order in which LLVM meets functions,
//! which can change the code.

use std::env;
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};

const MARKER: &str = "FMHA_XTASK_WRAPS_RUSTC";

/// Makes `cargo` call this program in place of rustc.
pub fn install(cargo: &mut Command) -> Result<()> {
    cargo.env("RUSTC_WRAPPER", env::current_exe()?).env(MARKER, "1");
    Ok(())
}

/// Whether this process was started by a cargo that [`install`] prepared.
pub fn is_requested() -> bool {
    env::var_os(MARKER).is_some()
}

/// Runs rustc, naming each GPU crate by its package and version alone.
pub fn run() -> Result<ExitCode> {
    let mut arguments: Vec<_> = env::args_os().skip(1).collect();
    let for_gpu = arguments.iter().any(|argument| argument == crate::kernel_crate::TARGET);
    let metadata =
        arguments.iter_mut().find(|argument| argument.to_string_lossy().starts_with("metadata="));
    if for_gpu && let Some(metadata) = metadata {
        let (name, version) = (env::var("CARGO_PKG_NAME")?, env::var("CARGO_PKG_VERSION")?);
        *metadata = format!("metadata={name}-{version}").into();
    }
    let (rustc, arguments) = arguments.split_first().context("cargo named no compiler")?;
    let status = Command::new(rustc).args(arguments).status().context("cannot start rustc")?;
    Ok(if status.success() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
