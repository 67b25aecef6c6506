//! A server's steps: new prompts, chunks of long prompts and single tokens in one packed batch, over
//! one paged cache. One captured graph serves whatever mix each step brings.
//!
//! It runs on the emulator when there is no supported GPU.
//!
//! ```sh
//! cargo run --release -p fmha --features emulator --example mixed_step
//! ```

use std::error::Error;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Device, EmulatorOptions, Problem, Tensors, bf16};

const BATCH: usize = 4;
const HEADS: usize = 4;
const DIM: usize = 128;
/// The most query tokens in a step, and the most that one sequence brings to it.
const STEP_TOKENS: usize = 160;
const CHUNK_TOKENS: usize = 96;
const PAGE_SIZE: usize = 16;
const TABLE_WIDTH: usize = 16;
const PAGES: usize = BATCH * TABLE_WIDTH;

/// The lengths of one step. Keys include those of the step's own tokens, which are in the cache.
struct Step {
    cu_seqlens_q: [i32; BATCH + 1],
    kv_lens: [i32; BATCH],
}

const STEPS: [Step; 2] = [
    // A whole prompt of 90 tokens, a chunk of 60 that follows 96, and two single tokens.
    Step { cu_seqlens_q: [0, 90, 150, 151, 152], kv_lens: [90, 156, 200, 31] },
    // The first sequence now decodes, the second has its last chunk, and the third has ended.
    Step { cu_seqlens_q: [0, 1, 71, 71, 72], kv_lens: [91, 226, 0, 32] },
];

fn main() -> Result<(), Box<dyn Error>> {
    let device = match Device::cuda(0) {
        Ok(gpu) if gpu.info().supported => gpu,
        _ => Device::emulator(EmulatorOptions::default())?,
    };
    println!("running on {}", device.info().name);

    // The plan knows only bounds. Which kernel serves which sequence is settled on the device.
    let problem =
        Problem::new(DType::Bf16, HEADS, DIM, Cache::paged(PAGES, PAGE_SIZE, TABLE_WIDTH))
            .with_batch(BATCH)
            .with_kv_heads(1)
            .with_packed_queries(STEP_TOKENS)
            .with_q_len(CHUNK_TOKENS)
            .with_causal(true);
    let plan = device.plan(&problem)?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;
    let stream = device.stream()?;

    let sizes = problem.sizes()?;
    let (host_q, host_k, host_v) = (wave(sizes.q, 0.7), wave(sizes.k, 0.71), wave(sizes.v, 2.9));
    let host_table: Vec<i32> = (0..PAGES as i32).rev().collect();
    let (q, k, v) = (device.upload(&host_q)?, device.upload(&host_k)?, device.upload(&host_v)?);
    let page_table = device.upload(&host_table)?;
    let mut cu_seqlens_q = device.zeros::<i32>(sizes.cu_seqlens_q)?;
    let mut kv_lens = device.zeros::<i32>(sizes.kv_lens)?;
    let mut out = device.zeros::<bf16>(sizes.out)?;

    let graph = stream.capture(|| {
        let tensors = Tensors::new(&q, &k, &v, &mut out)
            .cu_seqlens_q(&cu_seqlens_q)
            .kv_lens(&kv_lens)
            .page_table(&page_table);
        plan.run(&stream, tensors, &mut workspace)
    })?;

    for step in STEPS {
        cu_seqlens_q.write(&step.cu_seqlens_q)?;
        kv_lens.write(&step.kv_lens)?;
        // SAFETY: the plan, the buffers and the workspace are all still alive.
        unsafe { graph.replay(&stream) }?;
        stream.synchronize()?;

        let inputs = Inputs::new(&host_q, &host_k, &host_v)
            .cu_seqlens_q(&step.cu_seqlens_q)
            .kv_lens(&step.kv_lens)
            .page_table(&host_table);
        let exact = reference::attention(&problem, &inputs)?.out;
        // Rows past the step's last token keep what they held.
        let tokens = step.cu_seqlens_q[BATCH] as usize;
        let written = out.to_vec()?.into_iter().take(tokens * HEADS * DIM);
        let errors = written.zip(exact).map(|(a, b)| (a.to_f64() - b).abs());
        let error = errors.max_by(f64::total_cmp).unwrap_or(0.0);
        println!("{tokens} tokens over {:?} keys: largest error {error:.1e}", step.kv_lens);
        assert!(error < 5e-3, "the output differs from the reference");
    }
    Ok(())
}

/// Stands in for a model's activations.
fn wave(len: usize, frequency: f32) -> Vec<bf16> {
    (0..len).map(|index| bf16::from_f32((index as f32 * frequency).sin())).collect()
}

#[test]
fn agrees_with_the_reference() -> Result<(), Box<dyn Error>> {
    main()
}
