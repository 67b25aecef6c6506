//! Decode steps over a paged cache, in buffers that `fmha` owns: one captured graph, replayed as
//! the sequences grow. It runs on the emulator when there is no supported GPU.
//!
//! ```sh
//! cargo run --release -p fmha --features emulator --example decode
//! ```

use std::error::Error;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Device, EmulatorOptions, Problem, Tensors, bf16};

fn main() -> Result<(), Box<dyn Error>> {
    let device = match Device::cuda(0) {
        Ok(gpu) if gpu.info().supported => gpu,
        _ => Device::emulator(EmulatorOptions::default())?,
    };
    println!("running on {}", device.info().name);

    // Two sequences of up to four 16-token pages each, from a pool of eight.
    let problem =
        Problem::new(DType::Bf16, 8, 128, Cache::paged(8, 16, 4)).with_batch(2).with_kv_heads(2);
    let plan = device.plan(&problem)?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;
    let stream = device.stream()?;

    let sizes = problem.sizes()?;
    let (host_q, host_k, host_v) = (wave(sizes.q, 0.7), wave(sizes.k, 1.3), wave(sizes.v, 2.9));
    let host_table = [3, 0, 6, 1, 5, 2, -1, -1];
    let (q, k, v) = (device.upload(&host_q)?, device.upload(&host_k)?, device.upload(&host_v)?);
    let page_table = device.upload(&host_table)?;
    let mut kv_lens = device.zeros::<i32>(sizes.kv_lens)?;
    let mut out = device.zeros::<bf16>(sizes.out)?;

    let graph = stream.capture(|| {
        let tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens).page_table(&page_table);
        plan.run(&stream, tensors, &mut workspace)
    })?;

    for lengths in [[48, 16], [49, 17]] {
        kv_lens.write(&lengths)?;
        // SAFETY: the plan, the buffers and the workspace are all still alive.
        unsafe { graph.replay(&stream) }?;
        stream.synchronize()?;

        let inputs =
            Inputs::new(&host_q, &host_k, &host_v).kv_lens(&lengths).page_table(&host_table);
        let exact = reference::attention(&problem, &inputs)?.out;
        let errors = out.to_vec()?.into_iter().zip(exact).map(|(a, b)| (a.to_f64() - b).abs());
        let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        println!("lengths {lengths:?}: largest error {error:.1e}");
        assert!(error < 5e-3, "the output differs from the reference");
    }
    Ok(())
}

/// Stands in for a model's activations.
fn wave(len: usize, frequency: f32) -> Vec<bf16> {
    (0..len).map(|index| bf16::from_f32((index as f32 * frequency).sin())).collect()
}
