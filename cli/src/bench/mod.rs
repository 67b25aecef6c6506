//! `fmha bench`: times the benchmark shapes.

mod output;
mod shapes_file;

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use fmha::{Device, internal};

pub use output::{microseconds, terabytes_per_second};

use crate::device::Choice;
use crate::exit::WrongResult;
use crate::progress;
use crate::workload::{self, Coverage, Shape, Workload};
use output::{Format, Measurement};

#[derive(clap::Args)]
pub struct Args {
    /// What to time
    #[arg(value_enum, default_value_t = Phase::Decode)]
    phase: Phase,
    /// A JSON file of shapes, in place of the built-in ones
    #[arg(long, value_name = "FILE")]
    shapes: Option<PathBuf>,
    /// Time only these shapes
    #[arg(long, value_name = "NAME,..", value_delimiter = ',')]
    only: Vec<String>,
    /// Print one JSON line per result, in place of a table
    #[arg(long)]
    json: bool,
    /// cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    device: Choice,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Phase {
    Decode,
    #[value(hide = true)]
    Prefill,
}

pub fn main(args: &Args) -> Result<()> {
    ensure!(args.phase == Phase::Decode, "prefill is not supported: it has no kernels yet");
    let shapes = shapes_file::load(args.shapes.as_deref(), &args.only)?;
    let choice = if args.device == Choice::Auto { Choice::AnyGpu } else { args.device };
    let opened = choice.open().context("bench needs a GPU")?;
    ensure!(opened.is_gpu(), "bench needs a GPU: the emulator's speed says nothing about one");
    let copies = |shape: &Shape| {
        workload::rotated_copies(&opened.device, shape)
            .with_context(|| format!("shape `{}`", shape.name))
    };
    let copies = shapes.iter().map(copies).collect::<Result<Vec<_>>>()?;
    opened.announce();

    let name_width = shapes.iter().map(|shape| shape.name.len()).fold("shape".len(), usize::max);
    let format = if args.json { Format::JsonLines } else { Format::Table { name_width } };
    let out = &mut io::stdout();
    format.heading(out)?;
    let mut failures = 0;
    for (shape, copies) in shapes.iter().zip(copies) {
        let activity = format!("timing {}", shape.name);
        match progress::during(&activity, || measure(&opened.device, shape, copies)) {
            Ok(measurement) => format.measured(out, &shape.name, &measurement)?,
            Err(error) => {
                failures += 1;
                format.failed(out, &shape.name, &format!("{error:#}"))?;
            }
        }
    }
    ensure!(failures == 0, WrongResult(format!("{failures} of {} shapes failed", shapes.len())));
    Ok(())
}

fn measure(device: &Device, shape: &Shape, copies: usize) -> Result<Measurement> {
    let mut workload = Workload::new(device, shape, copies)?;
    let kernel = workload.kernel_name();
    let relative_error = workload.verify(Coverage::Sample)?.relative_error;
    let (time, serial_time) = (workload.time_on_device()?, workload.time_without_overlap()?);
    Ok(Measurement {
        bytes: shape.visible_bytes(),
        time,
        serial_time,
        read_time: workload.time_reading_alone()?,
        host_time: workload.time_on_host()?,
        load_time: internal::load_kernel(device, kernel)?.load_time,
        relative_error,
        workspace_bytes: workload.workspace_bytes(),
        kernel,
    })
}
