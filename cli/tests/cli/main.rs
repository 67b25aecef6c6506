//! Runs the `fmha` binary as a user would.

mod bad_input;
mod bench_prefill;
mod commands;
mod harness;
mod idle_options;
mod outcomes;
mod output_file;
mod run_compressed;
mod run_formats;
mod run_fp8;
mod run_limits;
mod run_lists;
mod run_packed;
mod run_prefill;
mod run_sage;
mod run_scores;
mod run_skip;
mod run_types;
mod run_values;
mod run_wide;
mod support_page;
