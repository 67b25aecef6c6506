//! The README's example: a decode step in safe code, on buffers that `fmha` owns.

use fmha::{Cache, DType, Device, Problem, Tensors, bf16};

fn main() -> fmha::Result<()> {
    let device = Device::cuda(0)?;
    let (pages, page_size, table_width) = (8, 16, 4);
    let problem = Problem::new(DType::Bf16, 32, 128, Cache::paged(pages, page_size, table_width))
        .with_batch(2)
        .with_kv_heads(8);
    let (plan, sizes, stream) = (device.plan(&problem)?, problem.sizes()?, device.stream()?);
    let mut workspace = device.workspace(plan.workspace_bytes())?;

    let (q, k) = (device.zeros::<bf16>(sizes.q)?, device.zeros::<bf16>(sizes.k)?);
    let v = device.upload(&vec![bf16::ONE; sizes.v])?;
    let mut out = device.zeros::<bf16>(sizes.out)?;
    let kv_lens = device.upload(&[50, 17])?;
    let page_table = device.upload(&[3, 0, 6, 1, 5, 2, -1, -1])?;

    let tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens).page_table(&page_table);
    plan.run(&stream, tensors, &mut workspace)?;
    assert_eq!(out.to_vec()?, vec![bf16::ONE; sizes.out]);
    Ok(())
}
