//! `fmha check`: the conformance suite on this machine's device.

mod tally;

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use fmha_conformance::{Check, Outcome};

use crate::device::{self, Choice, Opened};
use crate::exit::WrongResult;
use crate::progress;
use tally::Tally;

/// More checks at once would mostly wait for the device, and hold more of its memory.
const MAX_DEFAULT_JOBS: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cuda, cuda:N, or an emulated chip such as emu-sm90
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT,..", value_delimiter = ',')]
    only: Vec<String>,
    /// Checks to run at once [default: one for each core, up to 8; on a B200 or B300, 1]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

pub fn main(args: &Args) -> Result<()> {
    let checks = select(&args.only)?;
    let opened = args.device.open()?;
    let jobs = args.jobs.map_or_else(|| default_jobs(&opened), usize::from).min(checks.len());
    opened.announce();

    let out = &mut io::stdout();
    let start = Instant::now();
    let run = |check: &Check| check.run(&opened.device);
    let tally = progress::during("checking", || run_all(out, &checks, jobs, run))?;
    writeln!(out, "\nreport (please send this part with any fault)")?;
    describe_machine(out, &opened)?;
    tally.write(out, start.elapsed().as_secs())?;
    let failed = tally.failed();
    ensure!(failed == 0, WrongResult(format!("{failed} of {} checks failed", checks.len())));
    Ok(())
}

fn default_jobs(opened: &Opened) -> usize {
    // A trap fails every check that is running, so only one that runs alone can be blamed for it.
    if opened.is_gpu() && !opened.has_run_on_hardware() {
        return 1;
    }
    thread::available_parallelism().map_or(1, usize::from).min(MAX_DEFAULT_JOBS)
}

fn select(only: &[String]) -> Result<Vec<Check>> {
    let mut checks = fmha_conformance::checks();
    for text in only {
        ensure!(!text.is_empty(), "--only: an empty text would select every check");
        let is_used = checks.iter().any(|check| check.name.contains(text));
        ensure!(is_used, "--only: no check has `{text}` in its name");
    }
    checks.retain(|check| only.is_empty() || only.iter().any(|text| check.name.contains(text)));
    Ok(checks)
}

/// Runs the checks on `jobs` threads, and writes a line as each one ends. None starts once the
/// context is lost.
fn run_all(
    out: &mut impl Write,
    checks: &[Check],
    jobs: usize,
    run: impl Fn(&Check) -> Outcome + Sync,
) -> Result<Tally> {
    let (next, run) = (&AtomicUsize::new(0), &run);
    thread::scope(|scope| {
        let (sender, finished) = mpsc::channel();
        for sender in vec![sender; jobs] {
            scope.spawn(move || {
                while let Some(check) = checks.get(next.fetch_add(1, Ordering::Relaxed)) {
                    let outcome = run(check);
                    let lost = matches!(outcome, Outcome::ContextLost(_));
                    // Sending fails once the output is closed, and then nobody wants the rest.
                    if sender.send((check.name, outcome)).is_err() || lost {
                        next.store(checks.len(), Ordering::Relaxed);
                    }
                }
            });
        }
        let mut tally = Tally::new(checks.len());
        for (done, (name, outcome)) in (1..).zip(finished) {
            write!(out, "[{done:3}/{}] ", checks.len())?;
            tally.record(out, name, outcome)?;
        }
        Ok(tally)
    })
}

fn describe_machine(out: &mut impl Write, opened: &Opened) -> io::Result<()> {
    writeln!(out, "  fmha     {} on {ARCH} {OS}", env!("CARGO_PKG_VERSION"))?;
    writeln!(out, "  device   {}: {}", opened.name, device::describe(&opened.device))?;
    if !opened.has_run_on_hardware() {
        writeln!(out, "  note     {}", device::NOT_RUN_ON_HARDWARE)?;
    }
    // The driver compiles the PTX, so these differ from one machine to the next.
    for fmha::KernelInfo { name, .. } in fmha::KernelInfo::all() {
        if let Some(kernel) = opened.device.loaded_kernel(name)
            && opened.is_gpu()
        {
            let (registers, local) = (kernel.registers, kernel.local_bytes);
            writeln!(out, "  kernel   {name:26} {registers:3} registers, {local} B local memory")?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_check_starts_after_the_context_is_lost() {
        let checks = &fmha_conformance::checks()[..5];
        let run = |check: &Check| match checks.iter().position(|each| each.name == check.name) {
            Some(0) => Outcome::Passed,
            _ => Outcome::ContextLost("trapped".to_owned()),
        };
        let mut out = Vec::new();
        run_all(&mut io::sink(), checks, 1, run).unwrap().write(&mut out, 0).unwrap();
        let report = String::from_utf8(out).unwrap();
        assert!(report.starts_with(&format!("  failed   {}\n", checks[1].name)), "{report}");
        assert!(report.contains("1 passed, 0 skipped, 1 failed, 3 not finished"), "{report}");
    }
}
