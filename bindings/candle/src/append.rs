//! Writes new keys and values into a paged cache.

use candle_core::{DType, Result, Tensor};
use fmha::{AppendPointers, Cache, Problem, Scale};

use crate::arguments::Argument;
use crate::call::{cache_type, element_type};
use crate::latent::PE_DIM;
#[cfg(test)]
use crate::tests::emulator::append as run_on_cpu;
use crate::{LatentCache, PagedCache};

/// Where a tensor's address goes.
pub(crate) type Field = fn(&mut AppendPointers) -> &mut u64;

/// A valid append. Each tensor is on the cache's device, and has from its start offset the type and the elements
/// that the problem and the outline need.
pub(crate) struct AppendCall<'a> {
    pub(crate) problem: Problem,
    /// All but the addresses.
    pub(crate) outline: AppendPointers,
    pub(crate) written: Vec<(Field, &'a Tensor)>,
    read: Vec<(Field, &'a Tensor)>,
}

impl PagedCache {
    /// Writes `new_k` and `new_v`, `(tokens, kv_heads, head_size)`, in place, and quantises them if the cache is f8e4m3.
    ///
    /// `slots` is i64, i32 or u32 `(tokens)`, each `block * block_size + offset`. A token whose slot is outside the
    /// cache, such as -1, is not written.
    pub fn append(&self, new_k: &Tensor, new_v: &Tensor, slots: &Tensor) -> Result<()> {
        let tensors = [("k", &self.k), ("v", &self.v), ("new_k", new_k), ("new_v", new_v)];
        let [k, v, keys, values] = tensors.map(|(name, tensor)| Argument::of_tensor(name, tensor));
        let [tokens, _, dim] = keys.dims(["tokens", "kv_heads", "head_size"])?;
        let [blocks, size, kv_heads] = self.extents(dim)?;
        for new in [keys, values] {
            new.beside(k)?.with_dtype(&[keys.dtype()])?.with_dims(&[tokens, kv_heads, dim])?;
        }
        let problem =
            Problem::new(element_type([keys, k, v])?, kv_heads, dim, Cache::paged(blocks, size, 1))
                .with_k_strides(k.strides()?)
                .with_v_strides(v.strides()?);
        let problem =
            self.declare_scales(problem.clone().with_cache_dtype(cache_type(k, &problem)))?;

        let mut call = AppendCall::new(problem, &self.k, new_k, slots)?;
        call.outline.new_v_strides = Some(values.strides()?);
        call.written.push((|to| &mut to.v, &self.v));
        call.read.push((|to| &mut to.new_v, new_v));
        let (list, fields): (_, [Field; 2]) = match call.problem.k_scale() {
            Some(Scale::PerTokenAndHead) => {
                (&mut call.written, [|to| &mut to.k_token_scales, |to| &mut to.v_token_scales])
            }
            _ => (&mut call.read, [|to| &mut to.k_scale, |to| &mut to.v_scale]),
        };
        let scales = fields.into_iter().zip([&self.k_scale, &self.v_scale]);
        list.extend(scales.filter_map(|(field, scale)| Some((field, scale.as_ref()?))));
        call.run()
    }
}

impl LatentCache {
    /// Writes `new_kv`, `(tokens, 1, head_size)`, in place, and quantises it if the cache is u8. If `new_k_pe` has the
    /// last 64 columns, `new_kv` lacks them. `slots` is as for [`PagedCache::append`].
    pub fn append(&self, new_kv: &Tensor, new_k_pe: Option<&Tensor>, slots: &Tensor) -> Result<()> {
        let new = Argument::of_tensor("new_kv", new_kv);
        let [tokens, _, _] = new.dims(["tokens", "1", "head_size"])?;
        let problem = self.problem(new, new_k_pe.is_some(), 1, |blocks, size| {
            Ok(Cache::paged(blocks, size, 1))
        })?;
        new.with_dims(&[tokens, 1, problem.head_dim() - new_k_pe.map_or(0, |_| PE_DIM)])?;

        let mut call = AppendCall::new(problem, &self.kv, new_kv, slots)?;
        if let Some(k_pe) = &self.k_pe {
            call.written.push((|to| &mut to.k_pe, k_pe));
        }
        if let Some(new_k_pe) = new_k_pe {
            let part = Argument::of_tensor("new_k_pe", new_k_pe)
                .beside(new)?
                .with_dtype(&[new.dtype()])?;
            call.outline.new_k_pe_strides = Some(part.with_dims(&[tokens, 1, PE_DIM])?.strides()?);
            call.read.push((|to| &mut to.new_k_pe, new_k_pe));
        }
        call.run()
    }
}

impl<'a> AppendCall<'a> {
    /// `k` and `new_k` have been checked against the problem.
    fn new(problem: Problem, k: &'a Tensor, new_k: &'a Tensor, slots: &'a Tensor) -> Result<Self> {
        let (keys, tokens) = (Argument::of_tensor("new_k", new_k), new_k.dim(0)?);
        Argument::of_tensor("slots", slots)
            .beside(keys)?
            .as_list(&[DType::I64, DType::I32, DType::U32], tokens)?;
        let mut outline = AppendPointers::default();
        (outline.tokens, outline.slots_are_i64) = (tokens, slots.dtype() == DType::I64);
        outline.new_k_strides = Some(keys.strides()?);
        let read: Vec<(Field, _)> = vec![(|to| &mut to.new_k, new_k), (|to| &mut to.slots, slots)];
        Ok(Self { problem, outline, written: vec![(|to| &mut to.k, k)], read })
    }

    pub(crate) fn tensors(&self) -> impl Iterator<Item = (Field, &'a Tensor)> {
        self.written.iter().chain(&self.read).copied()
    }

    fn run(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let candle_core::Device::Cuda(device) = self.written[0].1.device() {
            return crate::cuda::append(&device.cuda_stream(), self);
        }
        run_on_cpu(self)
    }
}

/// Tests put the emulator here, to check the translation with no GPU.
#[cfg(not(test))]
fn run_on_cpu(_: &AppendCall<'_>) -> Result<()> {
    candle_core::bail!("the cache is on the CPU, but must be on a CUDA device")
}
