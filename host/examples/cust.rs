//! A decode step inside a program that already uses `cust`: its context, its stream, its buffers.
//!
//! ```sh
//! cargo run --release -p fmha --features cust --example cust
//! ```

use std::error::Error;

use cust::memory::DeviceBuffer;
use cust::stream::{Stream, StreamFlags};
use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Device, Problem, Tensors, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    let context = cust::quick_init()?;
    let stream = Stream::new(StreamFlags::DEFAULT, None)?;

    // SAFETY: `context` is declared first, so it outlives the device and all that is made from it.
    let device = unsafe { Device::from_context(context.as_raw().cast()) }?;
    let problem =
        Problem::new(DType::Bf16, 32, 128, Cache::paged(8, 16, 4)).with_batch(2).with_kv_heads(8);
    let plan = device.plan(&problem)?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;

    let sizes = problem.sizes()?;
    let (host_q, host_k, host_v) = (wave(sizes.q, 0.7), wave(sizes.k, 1.3), wave(sizes.v, 2.9));
    let (host_lens, host_table) = ([50, 17], [3, 0, 6, 1, 5, 2, -1, -1]);
    let q = DeviceBuffer::from_slice(&host_q)?;
    let k = DeviceBuffer::from_slice(&host_k)?;
    let v = DeviceBuffer::from_slice(&host_v)?;
    let kv_lens = DeviceBuffer::from_slice(&host_lens)?;
    let page_table = DeviceBuffer::from_slice(&host_table)?;
    let mut out = DeviceBuffer::from_slice(&vec![0u16; sizes.out])?;

    let tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens).page_table(&page_table);
    plan.run(&stream, tensors, &mut workspace)?;
    stream.synchronize()?;

    let inputs = Inputs::new(&host_q, &host_k, &host_v).kv_lens(&host_lens).page_table(&host_table);
    let exact = reference::attention(&problem, &inputs)?.out;
    let found = out.as_host_vec()?.into_iter().map(|bits| bf16::from_bits(bits).to_f64());
    let error = found.zip(exact).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap_or(0.0);
    println!("{}: largest error {error:.1e}", device.info().name);
    assert!(error < 5e-3, "the output differs from the reference");
    Ok(())
}

/// Stands in for a model's activations. `cust` cannot hold the current `half` types, so these are
/// the bits of each bf16.
fn wave(len: usize, frequency: f32) -> Vec<u16> {
    (0..len).map(|index| bf16::from_f32((index as f32 * frequency).sin()).to_bits()).collect()
}
