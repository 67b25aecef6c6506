//! Stands in for the CUDA glue: hands a call to fmha's reference as a launch would be handed it.

use candle_core::{CpuStorage, DType, Error, Layout, Result, Storage, Tensor, WithDType};
use fmha::reference::{self, Inputs};
use fmha::{Element, bf16, f16};

use crate::call::{Call, Role};

pub(crate) fn run(call: &Call, qkv: [(&CpuStorage, &Layout); 3]) -> Result<CpuStorage> {
    if call.problem.dtype() == fmha::DType::F16 {
        run_as::<f16>(call, qkv)
    } else {
        run_as::<bf16>(call, qkv)
    }
}

fn run_as<T: WithDType + Element>(
    call: &Call,
    qkv: [(&CpuStorage, &Layout); 3],
) -> Result<CpuStorage> {
    let out = match call.problem.cache_dtype() {
        fmha::DType::E4m3 => attend::<T, u8>(call, qkv, bytes),
        _ => attend::<T, T>(call, qkv, from_start),
    }?;
    Ok(T::to_cpu_storage_owned(out.into_iter().map(WithDType::from_f64).collect()))
}

/// `cached` reads a tensor of the cache's type.
fn attend<T: WithDType + Element, C: Element>(
    call: &Call,
    [q, k, v]: [(&CpuStorage, &Layout); 3],
    cached: fn(&CpuStorage, &Layout) -> Vec<C>,
) -> Result<Vec<f64>> {
    let (q, k, v) = (from_start::<T>(q.0, q.1), cached(k.0, k.1), cached(v.0, v.1));
    let qkv = if call.problem.values_in_keys() {
        Inputs::without_v(&q, &k)
    } else {
        Inputs::new(&q, &k, &v)
    };
    let contents = |&(role, ref tensor): &(Role, Tensor)| {
        let mut contents = (role, Vec::new(), Vec::new(), Vec::new(), Vec::new());
        match (role, tensor.dtype()) {
            (Role::QPe, _) => contents.3 = read(tensor, from_start::<T>),
            (Role::KPe | Role::CompressedK, _) => contents.4 = read(tensor, cached),
            (_, DType::F32) => contents.1 = read(tensor, from_start::<f32>),
            _ => contents.2 = indices(tensor),
        }
        contents
    };
    let tensors: Vec<_> = call.tensors.iter().map(contents).collect();
    let inputs =
        tensors.iter().fold(qkv, |inputs, (role, floats, integers, queries, keys)| match role {
            Role::AlibiSlopes => inputs.alibi_slopes(floats),
            Role::Sinks => inputs.sinks(floats),
            Role::KScale => inputs.k_scale(floats),
            Role::VScale => inputs.v_scale(floats),
            Role::CuSeqlensQ => inputs.cu_seqlens_q(integers),
            Role::CuSeqlensK => inputs.cu_seqlens_k(integers),
            Role::KvLens => inputs.kv_lens(integers),
            Role::PageTable => inputs.page_table(integers),
            Role::PageOffsets => inputs.page_offsets(integers),
            Role::LastPageLens => inputs.last_page_lens(integers),
            Role::Ranges => inputs.ranges(integers),
            Role::Mask => inputs.mask(integers),
            Role::QPe => inputs.q_pe(queries),
            Role::KPe => inputs.k_pe(keys),
            Role::Indices => inputs.indices(integers),
            Role::IndexLens => inputs.index_lens(integers),
            Role::CompressedK => inputs.compressed_k(keys),
            Role::CompressedIndices => inputs.compressed_indices(integers),
            Role::CompressedIndexLens => inputs.compressed_index_lens(integers),
        });
    Ok(reference::attention(&call.problem, &inputs).map_err(Error::wrap)?.out)
}

fn bytes(storage: &CpuStorage, layout: &Layout) -> Vec<u8> {
    let CpuStorage::F8E4M3(values) = storage else { return from_start(storage, layout) };
    values[layout.start_offset()..].iter().map(|value| value.to_bits()).collect()
}

fn from_start<T: WithDType>(storage: &CpuStorage, layout: &Layout) -> Vec<T> {
    storage.as_slice().unwrap()[layout.start_offset()..].to_vec()
}

/// What a kernel finds at the tensor's address, whatever its shape and strides.
fn read<T>(tensor: &Tensor, elements: fn(&CpuStorage, &Layout) -> Vec<T>) -> Vec<T> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { panic!("{tensor:?} is not on the CPU") };
    elements(storage, layout)
}

fn indices(tensor: &Tensor) -> Vec<i32> {
    match tensor.dtype() {
        DType::U32 => read(tensor, from_start).into_iter().map(u32::cast_signed).collect(),
        _ => read(tensor, from_start),
    }
}
