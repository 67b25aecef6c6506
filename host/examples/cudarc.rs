//! A decode step inside a program that already uses `cudarc`: its context, its stream, its slices.

use cudarc::driver::CudaContext;
use fmha::{Cache, DType, Device, Problem, Tensors, bf16};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let device = Device::from_cudarc(&context)?;

    // One new token for each of two sequences, over a pool of eight 16-token pages.
    let problem =
        Problem::new(DType::Bf16, 32, 128, Cache::paged(8, 16, 4)).with_batch(2).with_kv_heads(8);
    let plan = device.plan(&problem)?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;

    let sizes = problem.sizes()?;
    let q = stream.alloc_zeros::<bf16>(sizes.q)?;
    let k = stream.alloc_zeros::<bf16>(sizes.k)?;
    let v = stream.clone_htod(&vec![bf16::ONE; sizes.v])?;
    let kv_lens = stream.clone_htod(&[50, 17])?;
    let page_table = stream.clone_htod(&[3, 0, 6, 1, 5, 2, -1, -1])?;
    let mut out = stream.alloc_zeros::<bf16>(sizes.out)?;

    let tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens).page_table(&page_table);
    plan.run(&stream, tensors, &mut workspace)?;

    // Any weighted mean of ones is one.
    assert!(stream.clone_dtoh(&out)?.iter().all(|&element| element == bf16::ONE));
    println!("ran on {}", device.info().name);
    Ok(())
}
