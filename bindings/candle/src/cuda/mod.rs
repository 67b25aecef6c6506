//! Runs a call on candle's context and stream.

mod append;
mod plans;
mod uses;
mod workspace;

use candle_core::cuda_backend::CudaDType;
use candle_core::cuda_backend::cudarc::driver::{CudaSlice, CudaStream, DeviceRepr};
use candle_core::{CudaStorage, Error, Layout, Result};
use fmha::{DType, Pointers, bf16, f16};

pub(crate) use self::append::append;
use self::uses::Uses;
use crate::call::{Call, Role};

type Qkv<'a> = [(&'a CudaStorage, &'a Layout); 3];

/// Queues the call on Q's stream, and returns its output.
///
/// # Safety
/// `call` was made from `qkv`.
pub(crate) unsafe fn run(call: &Call, qkv: Qkv<'_>) -> Result<CudaStorage> {
    // SAFETY: the caller's promise, and the output has the problem's type.
    unsafe {
        if call.problem.dtype() == DType::F16 {
            run_as::<f16>(call, qkv)
        } else {
            run_as::<bf16>(call, qkv)
        }
    }
}

/// # Safety
/// As for [`run`], and `T` is the problem's type.
unsafe fn run_as<T: CudaDType + DeviceRepr>(call: &Call, qkv: Qkv<'_>) -> Result<CudaStorage> {
    let [(q, q_layout), ..] = qkv;
    let stream = q.device.cuda_stream();
    // SAFETY: any bits are a value of `T`.
    let mut out = unsafe { q.device.alloc::<T>(call.out_shape(q_layout.shape()).elem_count()) }?;
    plans::with(stream.context(), &call.problem, |plan| {
        workspace::with(&stream, plan.workspace_bytes(), |workspace| {
            // SAFETY: the caller's promise. The output has the call's shape, and `workspace::with` keeps
            // the rules for a workspace.
            unsafe { launch(plan, &stream, call, qkv, &mut out, workspace) }
        })
    })?;
    Ok(CudaStorage::wrap_cuda_slice(out, q.device.clone()))
}

/// # Safety
/// As for [`run`]. The plan is the call's, and `out` and `workspace` are fit for it.
unsafe fn launch<T>(
    plan: &fmha::Plan,
    stream: &CudaStream,
    call: &Call,
    [q, k, v]: Qkv<'_>,
    out: &mut CudaSlice<T>,
    workspace: &mut CudaSlice<u8>,
) -> Result<()> {
    let locked: Vec<_> =
        call.tensors.iter().map(|(_, tensor)| tensor.storage_and_layout()).collect();
    let mut uses = Uses::on(stream);
    let v = if call.problem.values_in_keys() { 0 } else { uses.read(v)? };
    let mut pointers = Pointers::new(uses.read(q)?, uses.read(k)?, v, uses.write(out));
    for (&(role, _), (storage, layout)) in call.tensors.iter().zip(&locked) {
        *address_of(role, &mut pointers) = uses.read_any(storage, layout)?;
    }
    pointers.workspace_bytes = workspace.len();
    pointers.workspace = uses.write(workspace);

    // SAFETY: the problem was read from these tensors' layouts, which candle keeps within their
    // storage. They are on this GPU, and cudarc frees them in stream order, after `uses` records.
    unsafe { plan.run_raw(stream.cu_stream().cast(), &pointers) }.map_err(Error::wrap)
}

fn address_of(role: Role, pointers: &mut Pointers) -> &mut u64 {
    match role {
        Role::AlibiSlopes => &mut pointers.alibi_slopes,
        Role::Sinks => &mut pointers.sinks,
        Role::KScale => &mut pointers.k_scale,
        Role::VScale => &mut pointers.v_scale,
        Role::CuSeqlensQ => &mut pointers.cu_seqlens_q,
        Role::CuSeqlensK => &mut pointers.cu_seqlens_k,
        Role::KvLens => &mut pointers.kv_lens,
        Role::PageTable => &mut pointers.page_table,
        Role::PageOffsets => &mut pointers.page_offsets,
        Role::LastPageLens => &mut pointers.last_page_lens,
        Role::Ranges => &mut pointers.ranges,
        Role::Mask => &mut pointers.mask,
        Role::QPe => &mut pointers.q_pe,
        Role::KPe => &mut pointers.k_pe,
        Role::Indices => &mut pointers.indices,
        Role::IndexLens => &mut pointers.index_lens,
        Role::CompressedK => &mut pointers.compressed_k,
        Role::CompressedIndices => &mut pointers.compressed_indices,
        Role::CompressedIndexLens => &mut pointers.compressed_index_lens,
    }
}
