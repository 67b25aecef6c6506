//! `fmha decode`: one decode step on generated data, checked and, on a GPU, timed.

use std::io::{self, Write};

use anyhow::{Result, ensure};

use crate::bench::{microseconds, terabytes_per_second, teraflops};
use crate::device::Choice;
use crate::options::{DType, Layout, Window};
use crate::workload::{self, Accuracy, Coverage, DEFAULT_PAGE, Pool, Queries, Shape, Workload};
use crate::{limits, progress};

/// The reference gets through this many products of a query and a key element in a few seconds.
const MAX_FULL_CHECK: usize = 1 << 29;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// auto, cuda, cuda:N, emu-sm90 or emu-sm100
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Keys in each sequence, repeated until the batch is full [default: 4096, emulated 300,77]
    #[arg(long, value_name = "N,..", value_delimiter = ',')]
    lens: Vec<usize>,
    /// Sequences, at least as many as --lens gives [default: that many, or else 16, emulated 2]
    #[arg(long, value_name = "N")]
    batch: Option<usize>,
    /// Query heads
    #[arg(long, value_name = "N", default_value_t = 32)]
    heads: usize,
    /// KV heads, a divisor of the query heads
    #[arg(long, value_name = "N", default_value_t = 8)]
    kv_heads: usize,
    /// The length of a head
    #[arg(long, value_name = "N", default_value_t = 128)]
    dim: usize,
    /// The length of a row of V [default: --dim]
    #[arg(long, value_name = "DV")]
    value_dim: Option<usize>,
    /// Take the first DV columns of K as V
    #[arg(long)]
    values_in_keys: bool,
    /// Query tokens in each sequence, masked causally
    #[arg(long, value_name = "N", default_value_t = 1)]
    q_len: usize,
    /// Tokens in a page, or 0 for a dense cache
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PAGE)]
    page: usize,
    /// The order of axes; bhsd makes pages HND
    #[arg(long, value_enum, default_value_t)]
    layout: Layout,
    /// The type of Q
    #[arg(long, value_enum, default_value_t)]
    dtype: DType,
    /// The type of K and V: e4m3, or that of Q [default: --dtype]
    #[arg(long, value_enum)]
    cache_dtype: Option<DType>,
    /// Quantise Q, K and V to 8 bits with a scale for each block
    #[arg(long)]
    sage: bool,
    /// Skip tiles whose weights are all below FACTOR / keys times the largest so far
    #[arg(long, value_name = "FACTOR")]
    skip_softmax: Option<f32>,
    /// Give this share of the keys next to no weight, in runs of 128
    #[arg(long, value_name = "SHARE")]
    faint: Option<f64>,
    /// Keep keys from LEFT before a query to RIGHT after it; -1 is unbounded
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true)]
    window: Option<Window>,
    /// Cap scores smoothly at plus or minus C
    #[arg(long, value_name = "C")]
    softcap: Option<f32>,
    /// Give each head a sink
    #[arg(long)]
    sinks: bool,
    /// Give each query a list of N random keys to read
    #[arg(long, value_name = "N")]
    indices: Option<usize>,
    /// Also read a pool with a compressed entry for every R tokens
    #[arg(long, value_name = "R", requires = "values_in_keys")]
    compress_ratio: Option<usize>,
    /// Give each query a list of N random entries to read [default: all that are complete]
    #[arg(long, value_name = "N", requires = "compress_ratio")]
    compressed_indices: Option<usize>,
    /// Keep each sequence's bits independent of the rest of the batch
    #[arg(long)]
    batch_invariant: bool,
}

impl Args {
    /// The default fills a GPU, or takes the emulator a moment.
    fn shape(&self, on_gpu: bool) -> Shape {
        let (lens, batch) = match self.lens.len() {
            0 if on_gpu => (vec![4096], 16),
            0 => (vec![300, 77], 2),
            given => (self.lens.clone(), given),
        };
        Shape {
            name: "the step".to_owned(),
            lens,
            batch: self.batch.unwrap_or(batch),
            heads: self.heads,
            kv_heads: self.kv_heads,
            dim: self.dim,
            value_dim: self.value_dim.unwrap_or(self.dim),
            values_in_keys: self.values_in_keys,
            queries: Queries::Each(self.q_len),
            causal: self.q_len > 1,
            page: self.page,
            layout: self.layout,
            dtype: self.dtype,
            cache_dtype: self.cache_dtype,
            sage: self.sage,
            skip_softmax: self.skip_softmax,
            faint: self.faint,
            window: self.window.unwrap_or_default(),
            softcap: self.softcap,
            sinks: self.sinks,
            indices: self.indices,
            compressed: (self.compress_ratio)
                .map(|ratio| Pool { ratio, indices: self.compressed_indices }),
            batch_invariant: self.batch_invariant,
            ..Shape::default()
        }
    }
}

pub fn main(args: &Args) -> Result<()> {
    let opened = args.device.open()?;
    let (device, on_gpu) = (&opened.device, opened.is_gpu());
    let shape = args.shape(on_gpu);
    let copies = if on_gpu { workload::rotated_copies(device, &shape)? } else { 1 };
    Workload::check_fits(device, &shape, copies)?;
    let (given, batch) = (args.lens.len(), shape.batch);
    ensure!(given <= batch, "--lens gives {given} lengths, but --batch is {batch}");
    shape.idle_right_edge().into_iter().for_each(progress::note);
    opened.announce();

    let out = &mut io::stdout();
    writeln!(out, "problem   {}", describe(&shape))?;
    let mut workload = progress::during("setting up", || Workload::new(device, &shape, copies))?;
    let workspace = limits::size(workload.workspace_bytes());
    let kernels = workload.kernel_names().join(" and ");
    writeln!(out, "kernel    {kernels}, with a workspace of {workspace}")?;

    let products = limits::product(&[shape.lengths().sum(), args.q_len, shape.heads, shape.dim]);
    let coverage = if products <= MAX_FULL_CHECK { Coverage::Everything } else { Coverage::Sample };
    let Accuracy { relative_error, lse_error, rows, skipped } =
        progress::during("running and checking", || workload.verify(coverage))?;
    let (percent, all_rows) = (100.0 * relative_error, shape.batch * args.q_len * shape.heads);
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
    let Shape { batch, heads, kv_heads, dim, value_dim, .. } = shape;
    let q_len = shape.max_q_len();
    let (dtype, keys) = (fmha::DType::from(shape.dtype), shape.lengths().sum::<usize>());
    let cache = match shape.page {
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
    parts.extend(shape.sage.then(|| "Sage".to_owned()));
    parts.extend(shape.skip_softmax.map(|factor| format!("Skip-Softmax at {factor}")));
    parts.extend(shape.indices.map(|count| format!("lists of {count} keys")));
    parts.extend(shape.compressed.map(|pool| format!("an entry for every {} tokens", pool.ratio)));
    parts.extend(shape.compressed_indices().map(|count| format!("lists of {count} entries")));
    parts.join(", ")
}
