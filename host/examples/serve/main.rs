//! Continuous batching over a paged cache. Requests join and leave, prompts are taken in chunks
//! beside other requests' trees of drafts, and every step is a replay of one graph.
//!
//! With no supported GPU, it serves a much smaller load on the emulator.
//!
//! ```sh
//! cargo run --release -p fmha --features emulator --example serve -- [STEPS]
//! ```

mod check;
mod config;
mod engine;
mod pages;
mod scheduler;
mod server;
#[cfg(test)]
mod tests;
mod workload;

use std::error::Error;
use std::time::Instant;
use std::{env, fs};

use fmha::{Device, EmulatorOptions};

use config::Config;
use server::Server;

const REPORTS: usize = 10;

fn main() -> Result<(), Box<dyn Error>> {
    let (device, config, default_steps) = match Device::cuda(0) {
        Ok(gpu) if gpu.info().supported => (gpu, Config::GPU, 100_000),
        _ => (Device::emulator(EmulatorOptions::default())?, Config::SMALL, 100),
    };
    let steps: usize = match &env::args().collect::<Vec<_>>()[..] {
        [_] => Some(default_steps),
        [_, steps] => steps.parse().ok(),
        _ => None,
    }
    .ok_or("usage: serve [STEPS]")?;
    let mut server = Server::new(&device, config)?;

    println!("running on {}", device.info().name);
    println!(
        "  steps   copies    tokens  finished  turned away  checked    error  seconds  host memory"
    );
    let start = Instant::now();
    for done in 1..=steps {
        server.step()?;
        if done.is_multiple_of(steps.div_ceil(REPORTS)) || done == steps {
            report(&server, start);
        }
    }
    Ok(())
}

fn report(Server { totals, scheduler, .. }: &Server, start: Instant) {
    println!(
        "{:7} {:8} {:9} {:9} {:12} {:8} {:7.2}% {:8.1} {:>12}",
        totals.steps,
        totals.copies,
        totals.tokens,
        scheduler.finished,
        scheduler.turned_away,
        totals.checked_tokens,
        100.0 * totals.largest_error,
        start.elapsed().as_secs_f64(),
        resident_memory().as_deref().unwrap_or("unknown"),
    );
}

/// This process's share of host memory, as Linux words it.
fn resident_memory() -> Option<String> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix("VmRSS:")?.trim().to_owned()))
}
