//! `fmha decode`: one decode step on generated data, checked and, on a GPU, timed.

use std::io::{self, Write};

use anyhow::Result;

use crate::bench::{microseconds, terabytes_per_second};
use crate::device::Choice;
use crate::options::{DType, Layout, Window};
use crate::workload::{self, Accuracy, Coverage, DEFAULT_PAGE, Queries, Shape, Workload};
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
    /// Sequences [default: as many as --lens gives, or else 16, emulated 2]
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
    /// Query tokens in each sequence, masked causally
    #[arg(long, value_name = "N", default_value_t = 1)]
    q_len: usize,
    /// Tokens in a page, or 0 for a dense cache
    #[arg(long, value_name = "N", default_value_t = DEFAULT_PAGE)]
    page: usize,
    /// The order of axes; bhsd makes pages HND
    #[arg(long, value_enum, default_value_t)]
    layout: Layout,
    /// The type of Q, K, V and the output
    #[arg(long, value_enum, default_value_t)]
    dtype: DType,
    /// Keep keys from LEFT before a query to RIGHT after it; -1 is unbounded
    #[arg(long, value_name = "LEFT,RIGHT", allow_hyphen_values = true)]
    window: Option<Window>,
    /// Cap scores smoothly at plus or minus C
    #[arg(long, value_name = "C")]
    softcap: Option<f32>,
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
            value_dim: self.dim,
            queries: Queries::Each(self.q_len),
            causal: self.q_len > 1,
            page: self.page,
            layout: self.layout,
            dtype: self.dtype,
            window: self.window.unwrap_or_default(),
            softcap: self.softcap,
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
    opened.announce();

    let out = &mut io::stdout();
    writeln!(out, "problem   {}", describe(&shape))?;
    let mut workload = progress::during("setting up", || Workload::new(device, &shape, copies))?;
    let workspace = limits::size(workload.workspace_bytes());
    let kernels = workload.kernel_names().join(" and ");
    writeln!(out, "kernel    {kernels}, with a workspace of {workspace}")?;

    let products = limits::product(&[shape.lengths().sum(), args.q_len, shape.heads, shape.dim]);
    let coverage = if products <= MAX_FULL_CHECK { Coverage::Everything } else { Coverage::Sample };
    let Accuracy { relative_error, lse_error, rows } =
        progress::during("running and checking", || workload.verify(coverage))?;
    let (percent, all_rows) = (100.0 * relative_error, shape.batch * args.q_len * shape.heads);
    writeln!(out, "error     {percent:.3}% of the largest output, {lse_error:.1e} in the LSE")?;
    writeln!(out, "check     passed: {rows} of {all_rows} rows compared with the f64 reference")?;

    if on_gpu {
        let time = progress::during("timing", || workload.time_on_device())?;
        let (us, speed) = (microseconds(time), terabytes_per_second(shape.visible_bytes(), time));
        writeln!(out, "speed     {us:.2} us a step, {speed:.2} TB/s of K and V")?;
    }
    Ok(())
}

fn describe(shape: &Shape) -> String {
    let Shape { batch, heads, kv_heads, dim, .. } = shape;
    let q_len = shape.max_q_len();
    let (dtype, keys) = (fmha::DType::from(shape.dtype), shape.lengths().sum::<usize>());
    let cache = match shape.page {
        0 => "a dense cache".to_owned(),
        page => format!("shuffled {page}-token pages"),
    };
    format!(
        "{dtype}, batch {batch}, q_len {q_len}, {heads} heads on {kv_heads}, dim {dim}, \
         {keys} keys in {cache}"
    )
}
