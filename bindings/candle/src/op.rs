//! The two custom operations behind every function.

use candle_core::{CpuStorage, CustomOp3, Layout, Result, Shape, Tensor};

use crate::arguments::Argument;
use crate::call::Call;
#[cfg(test)]
use crate::tests::reference::run as run_on_cpu;

/// Dense attention with every option, for [`Tensor::apply_op3`] on Q, K and V.
pub struct FlashAttn {
    /// Multiplies the scores.
    pub softmax_scale: f32,
    /// One f32 for each query head.
    pub alibi_slopes: Option<Tensor>,
    /// How many keys before its own position a query sees, or all.
    pub window_size_left: Option<usize>,
    /// How many keys after its own position a query sees, or all. `Some(0)` is causal.
    pub window_size_right: Option<usize>,
    /// Bounds the scaled scores, if above 0.
    pub softcap: Option<f32>,
}

/// Attention over packed queries, and keys that are packed or paged.
pub(crate) struct Varlen {
    pub(crate) options: FlashAttn,
    pub(crate) seqlens_q: Tensor,
    pub(crate) seqlens_k: Tensor,
    pub(crate) max_seqlen_q: usize,
    pub(crate) max_seqlen_k: usize,
    pub(crate) pages: Option<Pages>,
}

pub(crate) struct Pages {
    pub(crate) block_table: Tensor,
    pub(crate) block_size: usize,
    pub(crate) mm_prefix_ranges: Option<Tensor>,
}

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
                Ok((run_on_cpu(&call, qkv)?, q_layout.shape().clone()))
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
                Ok((out, q_layout.shape().clone()))
            }
        }
    };
}

custom_op!(FlashAttn, "flash-attn", Call::dense);
custom_op!(Varlen, "flash-attn-varlen", Call::varlen);

/// Tests put fmha's reference here, to check the translation with no GPU.
#[cfg(not(test))]
fn run_on_cpu(_: &Call, _: [(&CpuStorage, &Layout); 3]) -> Result<CpuStorage> {
    candle_core::bail!("q is on the CPU, but must be on a CUDA device")
}
