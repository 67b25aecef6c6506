//! The custom operations behind every function.

use candle_core::{CpuStorage, CustomOp3, Layout, Result, Shape};

use crate::arguments::Argument;
use crate::call::Call;
use crate::latent::Latent;
use crate::options::{FlashAttn, Varlen};
use crate::paged::Paged;
#[cfg(test)]
use crate::tests::reference::run as run_on_cpu;

macro_rules! custom_op {
    ($op:ty, $name:literal, $translate:path) => {
        impl CustomOp3 for $op {
            fn name(&self) -> &'static str {
                $name
            }

            fn cpu_fwd(
                &self,
                q: &CpuStorage,
                q_layout: &Layout,
                k: &CpuStorage,
                k_layout: &Layout,
                v: &CpuStorage,
                v_layout: &Layout,
            ) -> Result<(CpuStorage, Shape)> {
                let qkv = [(q, q_layout), (k, k_layout), (v, v_layout)];
                let call = $translate(self, Argument::of_qkv(qkv))?;
                Ok((run_on_cpu(&call, qkv)?, call.out_shape(q_layout.shape())))
            }

            #[cfg(feature = "cuda")]
            fn cuda_fwd(
                &self,
                q: &candle_core::CudaStorage,
                q_layout: &Layout,
                k: &candle_core::CudaStorage,
                k_layout: &Layout,
                v: &candle_core::CudaStorage,
                v_layout: &Layout,
            ) -> Result<(candle_core::CudaStorage, Shape)> {
                let qkv = [(q, q_layout), (k, k_layout), (v, v_layout)];
                let call = $translate(self, Argument::of_qkv(qkv))?;
                // SAFETY: the call was made from these tensors.
                let out = unsafe { crate::cuda::run(&call, qkv) }?;
                Ok((out, call.out_shape(q_layout.shape())))
            }
        }
    };
}

custom_op!(FlashAttn, "flash-attn", Call::dense);
custom_op!(Varlen, "flash-attn-varlen", Call::varlen);
custom_op!(Paged<'_>, "paged-attn", Paged::call);
custom_op!(Latent<'_>, "latent-attn", Latent::call);

/// Tests put fmha's reference here, to check the translation with no GPU.
#[cfg(not(test))]
fn run_on_cpu(_: &Call, _: [(&CpuStorage, &Layout); 3]) -> Result<CpuStorage> {
    candle_core::bail!("q is on the CPU, but must be on a CUDA device")
}
