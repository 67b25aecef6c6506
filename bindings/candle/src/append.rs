//! Writes new keys and values into a paged cache.

use candle_core::{DType, Result, Tensor};
use fmha::{AppendPointers, Cache, Problem};

use crate::PagedCache;
use crate::arguments::Argument;
use crate::call::{cache_type, element_type};
#[cfg(test)]
use crate::tests::reference::append as run_on_cpu;

/// A valid append. Each tensor is on the cache's device, and has from its start offset the type and the elements
/// that the problem and the outline need.
pub(crate) struct AppendCall<'a> {
    pub(crate) problem: Problem,
    /// All but the addresses.
    pub(crate) outline: AppendPointers,
    pub(crate) cache: &'a PagedCache,
    pub(crate) new_k: &'a Tensor,
    pub(crate) new_v: &'a Tensor,
    pub(crate) slots: &'a Tensor,
}

impl PagedCache {
    /// Writes `new_k` and `new_v`, `(tokens, kv_heads, head_size)`, in place, and quantises them if the cache is f8e4m3.
    ///
    /// `slots` is i64, i32 or u32 `(tokens)`, each `block * block_size + offset`. A token whose slot is outside the
    /// cache, such as -1, is not written.
    pub fn append(&self, new_k: &Tensor, new_v: &Tensor, slots: &Tensor) -> Result<()> {
        let call = AppendCall::new(self, [new_k, new_v], slots)?;
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = self.k.device() {
            return crate::cuda::append(&device.cuda_stream(), &call);
        }
        run_on_cpu(&call)
    }
}

impl<'a> AppendCall<'a> {
    fn new(
        cache: &'a PagedCache,
        [new_k, new_v]: [&'a Tensor; 2],
        slots: &'a Tensor,
    ) -> Result<Self> {
        let tensors = [
            ("k", &cache.k),
            ("v", &cache.v),
            ("new_k", new_k),
            ("new_v", new_v),
            ("slots", slots),
        ];
        let [k, v, keys, values, places] =
            tensors.map(|(name, tensor)| Argument::of_tensor(name, tensor));
        let [tokens, _, dim] = keys.dims(["tokens", "kv_heads", "head_size"])?;
        let [blocks, size, kv_heads] = cache.extents(dim)?;
        for new in [keys, values] {
            new.beside(k)?.with_dtype(&[keys.dtype()])?.with_dims(&[tokens, kv_heads, dim])?;
        }
        places.beside(k)?.as_list(&[DType::I64, DType::I32, DType::U32], tokens)?;

        let problem =
            Problem::new(element_type([keys, k, v])?, kv_heads, dim, Cache::paged(blocks, size, 1))
                .with_k_strides(k.strides()?)
                .with_v_strides(v.strides()?);
        let problem =
            cache.declare_scales(problem.clone().with_cache_dtype(cache_type(k, &problem)))?;
        let mut outline = AppendPointers::default();
        (outline.tokens, outline.slots_are_i64) = (tokens, slots.dtype() == DType::I64);
        (outline.new_k_strides, outline.new_v_strides) =
            (Some(keys.strides()?), Some(values.strides()?));
        Ok(Self { problem, outline, cache, new_k, new_v, slots })
    }
}

/// Tests put a plain loop here, to check the translation with no GPU.
#[cfg(not(test))]
fn run_on_cpu(_: &AppendCall<'_>) -> Result<()> {
    candle_core::bail!("k is on the CPU, but must be on a CUDA device")
}
