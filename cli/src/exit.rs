//! How a command ends: its exit status, and one line that says why.

use std::fmt;
use std::io::{self, ErrorKind};
use std::process::ExitCode;

use crate::progress;

/// The input was fine, and the kernels or the device went wrong.
const FAULT: u8 = 1;
/// What was asked cannot be done.
const BAD_INPUT: u8 = 2;
/// What a shell reports for a program that SIGPIPE ended.
const CLOSED_PIPE: u8 = 141;

/// The error for a result that was checked and found wrong.
#[derive(Debug)]
pub struct WrongResult(pub String);

impl fmt::Display for WrongResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for WrongResult {}

/// Ends a run whose arguments were wrong, or asked for the help or the version.
pub fn after_parsing(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        return after_running(error.print().map_err(Into::into));
    }
    // clap writes paragraphs: the cause, perhaps a tip, then the usage and a pointer to the help.
    let text = error.to_string();
    let paragraphs: Vec<String> = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .take_while(|part| !part.starts_with("Usage:") && !part.starts_with("For more"))
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    fail(BAD_INPUT, &paragraphs.join("; "))
}

/// Ends a run with the outcome of its command.
pub fn after_running(outcome: anyhow::Result<()>) -> ExitCode {
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) {
        return CLOSED_PIPE.into();
    }
    let is_fault = error.is::<WrongResult>()
        || matches!(
            error.downcast_ref(),
            Some(fmha::Error::Driver { .. } | fmha::Error::KernelFault { .. })
        );
    fail(if is_fault { FAULT } else { BAD_INPUT }, &format!("{error:#}"))
}

fn fail(status: u8, cause: &str) -> ExitCode {
    // Names from files and arguments may hold line breaks and terminal escapes.
    progress::note(format_args!("error: {}", cause.replace(char::is_control, " ")));
    status.into()
}
