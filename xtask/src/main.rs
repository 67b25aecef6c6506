//! What a maintainer does, run as `cargo xtask`.

mod archives;
mod assemble;
mod build_ptx;
mod kernel_crate;
mod lint;
mod packages;
mod process;
mod ptx;
mod record;
mod rustc_wrapper;
mod sass;
mod shipped;
mod sources;
mod tools;

use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

/// Maintainer tasks for fmha.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Compiles the kernels to PTX, checks each with ptxas and ships it in the host crate.
    BuildPtx(build_ptx::Options),
    /// Checks by their digests that all shipped kernels are current and unedited.
    CheckPtx,
    /// Prints the PTX that ships for a kernel.
    ShowPtx {
        /// Its name, as `fmha info` gives it.
        kernel: String,
    },
    /// Lints the kernels, and checks their layers and what their types forbid.
    LintKernels,
    /// Packages the published crates, and runs programs built from those packages.
    CheckPackages,
}

fn main() -> ExitCode {
    let result = if rustc_wrapper::is_requested() {
        rustc_wrapper::run()
    } else {
        match Task::parse() {
            Task::BuildPtx(options) => build_ptx::run(&options),
            Task::CheckPtx => build_ptx::check_record(),
            Task::ShowPtx { kernel } => build_ptx::show(&kernel),
            Task::LintKernels => lint::run(),
            Task::CheckPackages => packages::check(),
        }
        .map(|()| ExitCode::SUCCESS)
    };
    result.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

/// The root of the checkout.
fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}
