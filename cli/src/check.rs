//! `fmha check`: the conformance suite on this machine's device.

use std::env::consts::{ARCH, OS};
use std::io::{self, Write};
use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use fmha::{Device, internal};
use fmha_conformance::{Check, Outcome};

use crate::device::{self, Choice, Opened};
use crate::exit::WrongResult;
use crate::progress;

/// More checks at once would mostly wait for the device, and hold more of its memory.
const MAX_DEFAULT_JOBS: usize = 8;
/// One fault on a GPU fails every later check, and the report should stay short.
const MAX_FAILURES_NAMED: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// auto, cuda, cuda:N, emu-sm90 or emu-sm100
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Run only the checks whose names contain one of these
    #[arg(long, value_name = "TEXT,..", value_delimiter = ',')]
    only: Vec<String>,
    /// Checks to run at once [default: one for each core, up to 8]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZero<usize>>,
}

pub fn main(args: &Args) -> Result<()> {
    let checks = select(&args.only)?;
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let jobs = args.jobs.map_or(cores.min(MAX_DEFAULT_JOBS), usize::from).min(checks.len());
    let opened = args.device.open()?;
    opened.announce();

    let out = &mut io::stdout();
    let start = Instant::now();
    let tally = progress::during("checking", || run_all(out, &checks, &opened.device, jobs))?;
    writeln!(out, "\nreport (please send this part with any fault)")?;
    describe_machine(out, &opened)?;
    tally.write(out, start.elapsed().as_secs())?;
    let failed = tally.failures.len();
    ensure!(failed == 0, WrongResult(format!("{failed} of {} checks failed", checks.len())));
    Ok(())
}

fn select(only: &[String]) -> Result<Vec<Check>> {
    let mut checks = fmha_conformance::checks();
    for text in only {
        let is_used = checks.iter().any(|check| check.name.contains(text));
        ensure!(is_used, "--only: no check has `{text}` in its name");
    }
    checks.retain(|check| only.is_empty() || only.iter().any(|text| check.name.contains(text)));
    Ok(checks)
}

/// Runs the checks on `jobs` threads, and writes a line as each one ends.
fn run_all(out: &mut impl Write, checks: &[Check], device: &Device, jobs: usize) -> Result<Tally> {
    let next = &AtomicUsize::new(0);
    thread::scope(|scope| {
        let (sender, finished) = mpsc::channel();
        for sender in vec![sender; jobs] {
            scope.spawn(move || {
                // Sending fails once the output is closed, and then nobody wants the rest.
                while let Some(check) = checks.get(next.fetch_add(1, Ordering::Relaxed))
                    && sender.send((check.name, check.run(device))).is_ok()
                {}
            });
        }
        let mut tally = Tally::default();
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
    // The driver compiles the PTX, so these differ from one machine to the next.
    for internal::KernelInfo { name, .. } in internal::kernels() {
        if let Some(kernel) = internal::loaded_kernel(&opened.device, name)
            && opened.is_gpu()
        {
            let (registers, local) = (kernel.registers, kernel.local_bytes);
            writeln!(out, "  kernel   {name:26} {registers:3} registers, {local} B local memory")?;
        }
    }
    Ok(())
}

#[derive(Default)]
struct Tally {
    passed: usize,
    skipped: usize,
    /// Each failed check's name and account.
    failures: Vec<(&'static str, String)>,
}

impl Tally {
    fn record(
        &mut self,
        out: &mut impl Write,
        name: &'static str,
        outcome: Outcome,
    ) -> io::Result<()> {
        match outcome {
            Outcome::Passed => {
                self.passed += 1;
                writeln!(out, "ok       {name}")
            }
            Outcome::Skipped(why) => {
                self.skipped += 1;
                writeln!(out, "skipped  {name} ({why})")
            }
            Outcome::Failed(why) => {
                writeln!(out, "FAILED   {name}\n{}", indented(&why))?;
                self.failures.push((name, why));
                Ok(())
            }
        }
    }

    /// The counts, and the first failure in full, since the later ones may follow from it.
    fn write(&self, out: &mut impl Write, seconds: u64) -> io::Result<()> {
        for (index, (name, why)) in self.failures.iter().take(MAX_FAILURES_NAMED).enumerate() {
            writeln!(out, "  failed   {name}")?;
            if index == 0 {
                writeln!(out, "{}", indented(why))?;
            }
        }
        let (passed, skipped, failed) = (self.passed, self.skipped, self.failures.len());
        writeln!(
            out,
            "  result   {passed} passed, {skipped} skipped, {failed} failed, in {seconds} s"
        )
    }
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("           {line}")).collect::<Vec<_>>().join("\n")
}
