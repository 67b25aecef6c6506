//! Every function against plain attention in candle.
//!
//! Each case runs on the CPU, where fmha's reference computes the translated call and its emulator
//! appends, and on a GPU under `cargo test -- --ignored`.

mod cache;
mod dense;
pub(crate) mod emulator;
mod errors;
#[cfg(feature = "cuda")]
mod gpu;
mod latent;
mod page;
mod paged;
mod plain;
pub(crate) mod reference;
mod varlen;

use candle_core::{DType, Device, Result, Shape, Tensor};

const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const DIM: usize = 64;
/// Not the default of `1 / sqrt(DIM)`, and large enough for a softcap to matter.
const SCALE: f32 = 0.4;
const SINKS: [f32; HEADS] = [4.0, -1.0, 6.0, 3.0];
const SLOPES: [f32; HEADS] = [0.5, 0.25, 0.125, 0.0625];

/// Makes two tests of each function of a device.
macro_rules! on_each_device {
    ($($case:ident),* $(,)?) => {$(
        mod $case {
            #[test]
            fn on_the_reference() -> candle_core::Result<()> {
                super::$case(&candle_core::Device::Cpu)
            }

            #[cfg(feature = "cuda")]
            #[test]
            #[ignore = "needs a GPU"]
            fn on_a_gpu() -> candle_core::Result<()> {
                let _turn = crate::tests::gpu::take_turn();
                super::$case(&candle_core::Device::new_cuda(0)?)
            }
        }
    )*};
}
use on_each_device;

/// bf16 from -1 to 1, the same on every run.
fn random(seed: u32, shape: impl Into<Shape>, device: &Device) -> Result<Tensor> {
    let shape = shape.into();
    let mut state = seed;
    let values = (0..shape.elem_count()).map(|_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        fmha::bf16::from_f32((state >> 8) as f32 / (1 << 23) as f32 - 1.0)
    });
    Tensor::from_vec(values.collect(), shape, device)
}

fn dense_qkv(q_len: usize, kv_len: usize, device: &Device) -> Result<[Tensor; 3]> {
    let kv = (2, kv_len, KV_HEADS, DIM);
    Ok([random(1, (2, q_len, HEADS, DIM), device)?, random(2, kv, device)?, random(3, kv, device)?])
}

/// A one-dimensional tensor that does not start where its storage does.
fn at_an_offset<T: candle_core::WithDType>(values: &[T], device: &Device) -> Result<Tensor> {
    let padded = [&[T::from_f64(77.0)], values].concat();
    Tensor::new(padded, device)?.narrow(0, 1, values.len())
}

fn to_host(tensor: &Tensor) -> Result<Tensor> {
    tensor.to_device(&Device::Cpu)?.to_dtype(DType::F32)?.contiguous()
}

/// The limits are fmha's own: a share of the largest output.
#[track_caller]
fn assert_close(actual: &Tensor, expected: &Tensor) -> Result<()> {
    assert_eq!(actual.dims(), expected.dims());
    let share = if actual.dtype() == DType::F16 { 0.003 } else { 0.01 };
    let limit = share * expected.abs()?.max_all()?.to_scalar::<f32>()?;
    let errors = (to_host(actual)? - expected)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
    for (index, error) in errors.into_iter().enumerate() {
        assert!(error <= limit, "element {index} of {actual:?} is off by {error}, over {limit}");
    }
    Ok(())
}
