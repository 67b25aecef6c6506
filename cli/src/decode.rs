//! `fmha decode`: one decode step on generated data, checked and, on a GPU, timed.

use std::io::{self, Write};

use anyhow::{Result, ensure};

use crate::bench::{microseconds, terabytes_per_second, teraflops};
use crate::device::Choice;
use crate::workload::{self, Accuracy, Coverage, Shape, Workload};
use crate::{limits, progress};

/// The reference gets through this many products of a query and a key element in a few seconds.
const MAX_FULL_CHECK: usize = 1 << 29;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// auto, cuda, cuda:N, or an emulated chip such as emu-sm90
    #[arg(long, default_value = "auto")]
    device: Choice,
    #[command(flatten)]
    shape: Shape,
}

pub fn main(args: &Args) -> Result<()> {
    let opened = args.device.open()?;
    let (device, on_gpu) = (&opened.device, opened.is_gpu());
    let mut shape = args.shape.clone();
    if shape.lens.is_empty() {
        // The default fills a GPU, or takes the emulator a moment.
        let (lens, batch) = if on_gpu { (vec![4096], 16) } else { (vec![300, 77], 2) };
        (shape.lens, shape.batch) = (lens, Some(args.shape.batch.unwrap_or(batch)));
    }
    let copies = if on_gpu { workload::rotated_copies(device, &shape)? } else { 1 };
    Workload::check_fits(device, &shape, copies)?;
    let (given, batch) = (args.shape.lens.len(), shape.batch());
    ensure!(given <= batch, "--lens gives {given} lengths, but --batch is {batch}");
    shape.idle_right_edge().into_iter().for_each(progress::note);
    opened.announce();

    let out = &mut io::stdout();
    writeln!(out, "problem   {}", describe(&shape))?;
    let mut workload = progress::during("setting up", || Workload::new(device, &shape, copies))?;
    let workspace = limits::size(workload.workspace_bytes());
    let kernels = workload.kernel_names().join(" and ");
    writeln!(out, "kernel    {kernels}, with a workspace of {workspace}")?;

    let products =
        limits::product(&[shape.lengths().sum(), shape.max_q_len(), shape.heads, shape.dim]);
    let coverage = if products <= MAX_FULL_CHECK { Coverage::Everything } else { Coverage::Sample };
    let Accuracy { relative_error, lse_error, rows, skipped } =
        progress::during("running and checking", || workload.verify(coverage))?;
    let (percent, all_rows) =
        (100.0 * relative_error, shape.batch() * shape.max_q_len() * shape.heads);
    writeln!(out, "error     {percent:.3}% of the largest output, {lse_error:.1e} in the LSE")?;
    writeln!(out, "check     passed: {rows} of {all_rows} rows compared with the f64 reference")?;
    if let Some(skipped) = skipped {
        writeln!(out, "softmax   {skipped}")?;
    }

    if on_gpu {
        let time = progress::during("timing", || workload.time_on_device())?;
        let (us, speed) = (microseconds(time), terabytes_per_second(shape.visible_bytes(), time));
        let rate = teraflops(shape.flops(), time);
        writeln!(
            out,
            "speed     {us:.2} us a step, {speed:.2} TB/s of K and V, {rate:.1} TFLOP/s"
        )?;
    }
    Ok(())
}

fn describe(shape: &Shape) -> String {
    let &Shape { heads, kv_heads, dim, .. } = shape;
    let (batch, q_len, value_dim) = (shape.batch(), shape.max_q_len(), shape.value_dim());
    let (dtype, keys) = (fmha::DType::from(shape.dtype), shape.lengths().sum::<usize>());
    let cache = match shape.page() {
        0 => "a dense cache".to_owned(),
        page => format!("shuffled {page}-token pages"),
    };
    let mut parts = vec![format!(
        "{dtype}, batch {batch}, q_len {q_len}, {heads} heads on {kv_heads}, dim {dim}"
    )];
    if shape.values_in_keys || value_dim != dim {
        parts.push(format!("V of {value_dim}{}", if shape.values_in_keys { " in K" } else { "" }));
    }
    parts.push(format!("{keys} keys in {cache}"));
    parts.extend((shape.kv_dtype() != dtype).then(|| format!("cached as {}", shape.kv_dtype())));
    parts.extend(shape.options.sage.then(|| "Sage".to_owned()));
    parts.extend(shape.options.skip_softmax.map(|factor| format!("Skip-Softmax at {factor}")));
    parts.extend(shape.indices.map(|count| format!("lists of {count} keys")));
    parts.extend(shape.compressed.map(|pool| format!("an entry for every {} tokens", pool.ratio)));
    parts.extend(shape.compressed_indices().map(|count| format!("lists of {count} entries")));
    parts.join(", ")
}
