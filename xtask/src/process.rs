//! Running other programs, with errors that name them.

use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};

/// Runs a command that prints straight to the terminal.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().with_context(|| cannot_start(command))?;
    ensure!(status.success(), "`{}` failed ({status})", command_line(command));
    Ok(())
}

/// Runs a command and keeps what it prints. On failure the error holds its standard error.
pub fn capture(command: &mut Command) -> Result<Output> {
    let output = command.output().with_context(|| cannot_start(command))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{}` failed: {}", command_line(command), complaint.trim());
    Ok(output)
}

/// Runs a command and returns its standard output.
pub fn stdout(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(capture(command)?.stdout)?)
}

fn cannot_start(command: &Command) -> String {
    format!("cannot start `{}`", command.get_program().display())
}

fn command_line(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
