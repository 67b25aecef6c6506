//! Stands in for the CUDA glue: hands a call to fmha's reference as a launch would be handed it.

use candle_core::{
    CpuStorage, DType, Error, InplaceOp1, Layout, Result, Storage, Tensor, WithDType,
};
use fmha::reference::{self, Inputs};
use fmha::{Cache, Element, Scale, bf16, f16};

use crate::append::AppendCall;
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
    let q = from_start::<T>(qkv[0].0, qkv[0].1);
    let out = if call.problem.cache_dtype() == fmha::DType::E4m3 {
        let [k, v] = [qkv[1], qkv[2]].map(e4m3_bits);
        attend(call, Inputs::new(&q, &k, &v))
    } else {
        let [k, v] = [qkv[1], qkv[2]].map(|(storage, layout)| from_start::<T>(storage, layout));
        attend(call, Inputs::new(&q, &k, &v))
    }?;
    Ok(T::to_cpu_storage_owned(out.into_iter().map(WithDType::from_f64).collect()))
}

fn attend(call: &Call, qkv: Inputs<'_>) -> Result<Vec<f64>> {
    let contents = |(role, tensor): &(Role, Tensor)| match tensor.dtype() {
        DType::F32 => (*role, memory::<f32>(tensor), Vec::new()),
        _ => (*role, Vec::new(), indices(tensor)),
    };
    let tensors: Vec<_> = call.tensors.iter().map(contents).collect();
    let inputs = tensors.iter().fold(qkv, |inputs, (role, floats, integers)| match role {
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
    });
    Ok(reference::attention(&call.problem, &inputs).map_err(Error::wrap)?.out)
}

/// Writes bf16 rows where the problem's strides and the outline say, as the kernel would.
pub(crate) fn append(call: &AppendCall<'_>) -> Result<()> {
    let AppendCall { problem, outline, cache, new_k, new_v, slots } = call;
    let Cache::Paged { pages, page_size, .. } = problem.cache() else {
        panic!("the cache is not paged")
    };
    let slots: Vec<i64> = match outline.slots_are_i64 {
        true => memory(slots),
        false => indices(slots).into_iter().map(i64::from).collect(),
    };
    for (tensor, strides, new, new_strides, scale) in [
        (
            &cache.k,
            Some(problem.k_strides()),
            new_k,
            outline.new_k_strides,
            (problem.k_scale(), &cache.k_scale),
        ),
        (
            &cache.v,
            problem.v_strides(),
            new_v,
            outline.new_v_strides,
            (problem.v_scale(), &cache.v_scale),
        ),
    ] {
        let (new, mut elements) = (memory::<bf16>(new), Vec::new());
        let slots = slots[..outline.tokens].iter().map(|&slot| slot as usize).enumerate();
        for (token, slot) in slots.filter(|&(_, slot)| slot < pages * page_size) {
            for head in 0..problem.kv_heads() {
                let divisor = match scale {
                    (Some(shape), Some(scale)) => {
                        memory::<f32>(scale)[head * usize::from(shape == Scale::PerHead)]
                    }
                    _ => 1.0,
                };
                let row = &new[new_strides.unwrap().offset(0, token, head)..][..problem.head_dim()];
                let places = strides.unwrap().offset(slot / page_size, slot % page_size, head)..;
                elements.extend(
                    places.zip(row.iter().map(|value| f64::from(value.to_f32() / divisor))),
                );
            }
        }
        tensor.inplace_op1(&Scatter(elements))?;
    }
    Ok(())
}

struct Scatter(Vec<(usize, f64)>);

impl InplaceOp1 for Scatter {
    fn name(&self) -> &'static str {
        "scatter"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        for &(place, value) in &self.0 {
            match storage {
                CpuStorage::BF16(all) => {
                    all[layout.start_offset() + place] = WithDType::from_f64(value)
                }
                CpuStorage::F8E4M3(all) => {
                    all[layout.start_offset() + place] = WithDType::from_f64(value)
                }
                _ => panic!("the tests have no such cache"),
            }
        }
        Ok(())
    }
}

fn e4m3_bits((storage, layout): (&CpuStorage, &Layout)) -> Vec<u8> {
    let CpuStorage::F8E4M3(values) = storage else { panic!("the cache is not e4m3") };
    values[layout.start_offset()..].iter().map(|value| value.to_bits()).collect()
}

fn from_start<T: WithDType>(storage: &CpuStorage, layout: &Layout) -> Vec<T> {
    storage.as_slice().unwrap()[layout.start_offset()..].to_vec()
}

/// What a kernel finds at the tensor's address, whatever its shape and strides.
fn memory<T: WithDType>(tensor: &Tensor) -> Vec<T> {
    let (storage, layout) = tensor.storage_and_layout();
    let Storage::Cpu(storage) = &*storage else { panic!("{tensor:?} is not on the CPU") };
    from_start(storage, layout)
}

fn indices(tensor: &Tensor) -> Vec<i32> {
    match tensor.dtype() {
        DType::U32 => memory(tensor).into_iter().map(u32::cast_signed).collect(),
        _ => memory(tensor),
    }
}
