//! Runs the `fmha` binary as a user would.

mod bad_input;
mod commands;
mod harness;
mod output_file;
mod run_values;
