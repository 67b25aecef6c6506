//! `fmha bench`: times the benchmark shapes.

mod measurement;
mod output;
mod paced;
mod shapes_file;

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use fmha::Device;

pub use output::{microseconds, terabytes_per_second, teraflops};

use crate::device::Choice;
use crate::exit::WrongResult;
use crate::progress;
use crate::workload::{self, Phase, Shape};
use measurement::Measurement;
use output::Format;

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
    /// Time each shape's twin: the same data in 16 bits, with no Sage or Skip-Softmax
    #[arg(long)]
    exact: bool,
    /// Print one JSON line per result, in place of a table
    #[arg(long)]
    json: bool,
    /// Time one round of each shape named on standard input, and print it as a JSON line
    #[arg(long)]
    paced: bool,
    /// cuda or cuda:N
    #[arg(long, default_value = "cuda")]
    device: Choice,
}

pub fn main(args: &Args) -> Result<()> {
    let mut shapes = shapes_file::load(args.phase, args.shapes.as_deref(), &args.only)?;
    shapes.iter().for_each(note_idle_keys);
    if args.exact {
        shapes = shapes.into_iter().map(Shape::exact).collect();
    }
    let choice = if args.device == Choice::Auto { Choice::AnyGpu } else { args.device };
    let opened = choice.open().context("bench needs a GPU")?;
    ensure!(opened.is_gpu(), "bench needs a GPU: the emulator's speed says nothing about one");
    if args.paced {
        opened.announce();
        return paced::serve(&opened.device, &shapes, io::stdin().lock(), &mut io::stdout());
    }
    for shape in &shapes {
        let fits = workload::rotated_copies(&opened.device, shape);
        fits.with_context(|| format!("shape `{}`", shape.name))?;
    }
    opened.announce();

    let name_width = shapes.iter().map(|shape| shape.name.len()).fold("shape".len(), usize::max);
    let format = if args.json { Format::JsonLines } else { Format::Table { name_width } };
    format.heading(&mut io::stdout(), args.phase)?;
    time_each(&opened.device, &shapes, format)
}

/// Says which of a shape's values change nothing.
fn note_idle_keys(shape: &Shape) {
    let (given, batch) = (shape.lens.len(), shape.batch());
    let lens = (given > batch).then(|| {
        format!("lens has {given} lengths, but a batch of {batch} uses only the first {batch}")
    });
    for line in lens.into_iter().chain(shape.idle_right_edge()) {
        progress::note(format_args!("shape `{}`: {line}", shape.name.escape_debug()));
    }
}

fn time_each(device: &Device, shapes: &[Shape], format: Format) -> Result<()> {
    let out = &mut io::stdout();
    let mut failures = 0;
    for shape in shapes {
        let activity = format!("timing {}", shape.name);
        match progress::during(&activity, || Measurement::take(device, shape)) {
            Ok((_, measurement)) => format.measured(out, &shape.name, &measurement)?,
            Err(error) => {
                failures += 1;
                format.failed(out, &shape.name, &format!("{error:#}"))?;
            }
        }
    }
    ensure!(failures == 0, WrongResult(format!("{failures} of {} shapes failed", shapes.len())));
    Ok(())
}
