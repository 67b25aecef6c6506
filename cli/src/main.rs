//! The `fmha` command line. `docs/cli.md` is its manual.

mod bench;
mod check;
mod decode;
mod device;
mod exit;
mod info;
mod limits;
mod options;
mod progress;
mod run;
mod skipped;
mod support;
mod tensors;
mod workload;

use std::process::ExitCode;

use clap::Parser;

/// Fused attention for LLM inference, with every GPU kernel written in Rust.
#[derive(Parser)]
#[command(name = "fmha", version, arg_required_else_help = false)]
enum Command {
    /// Compute attention over the tensors of a safetensors file
    #[command(after_help = run::TENSORS_HELP)]
    Run(run::Args),
    /// Run a decode step on generated data, check it, and time it on a GPU
    Decode(decode::Args),
    /// Run the conformance suite on this machine's device
    Check(check::Args),
    /// Time the benchmark shapes on a GPU
    Bench(bench::Args),
    /// List the devices, the kernels and what they support
    Info,
}

fn main() -> ExitCode {
    let command = match Command::try_parse() {
        Ok(command) => command,
        Err(error) => return exit::after_parsing(&error),
    };
    exit::after_running(match command {
        Command::Run(args) => run::main(&args),
        Command::Decode(args) => decode::main(&args),
        Command::Check(args) => check::main(&args),
        Command::Bench(args) => bench::main(&args),
        Command::Info => info::main(),
    })
}
