//! Runs an append on the stream of the cache's device.

use std::sync::Arc;

use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::cuda_backend::cudarc::driver::CudaStream;
use candle_core::{CpuStorage, CudaStorage, Error, InplaceOp1, Layout, Result, Tensor, bail};

use super::plans;
use super::uses::Uses;
use crate::PagedCache;
use crate::append::AppendCall;

pub(crate) fn append(stream: &Arc<CudaStream>, call: &AppendCall<'_>) -> Result<()> {
    let appender =
        plans::device(stream.context()).and_then(|device| device.appender(&call.problem));
    let (appender, PagedCache { k, v, k_scale, v_scale }) =
        (appender.map_err(Error::wrap)?, call.cache);
    // K and V may share a storage, and so cannot both be locked for writing. An empty write before the launch waits
    // for other streams' reads, and one after it has later uses wait.
    let mark = || [k, v].into_iter().try_for_each(|tensor| tensor.inplace_op1(&EmptyWrite(stream)));
    mark()?;
    {
        let tensors = [
            Some(k),
            Some(v),
            Some(call.new_k),
            Some(call.new_v),
            Some(call.slots),
            k_scale.as_ref(),
            v_scale.as_ref(),
        ];
        let locked = tensors.map(|tensor| tensor.map(Tensor::storage_and_layout));
        let (mut uses, mut to) = (Uses::on(stream), call.outline);
        let addresses = [
            &mut to.k,
            &mut to.v,
            &mut to.new_k,
            &mut to.new_v,
            &mut to.slots,
            &mut to.k_scale,
            &mut to.v_scale,
        ];
        for (address, tensor) in addresses.into_iter().zip(&locked) {
            *address = tensor
                .as_ref()
                .map_or(Ok(0), |(storage, layout)| uses.read_any(storage, layout))?;
        }
        // SAFETY: the call was read from these tensors' layouts, which candle keeps within their storage. They are on
        // this GPU, and cudarc frees them in stream order. Rows that overlap get a mixture of valid numbers.
        unsafe { appender.run_raw(stream.cu_stream().cast(), &to) }.map_err(Error::wrap)?;
    }
    mark()
}

/// Takes a tensor's address for writing on a stream, and writes nothing.
struct EmptyWrite<'a>(&'a CudaStream);

impl InplaceOp1 for EmptyWrite<'_> {
    fn name(&self) -> &'static str {
        "append"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> Result<()> {
        bail!("the cache is not on a CUDA device")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> Result<()> {
        match &mut storage.slice {
            CudaStorageSlice::F16(slice) => Uses::on(self.0).write(slice),
            CudaStorageSlice::BF16(slice) => Uses::on(self.0).write(slice),
            CudaStorageSlice::F8E4M3(slice) => Uses::on(self.0).write(slice),
            _ => bail!("the cache has a type that fmha does not write"),
        };
        Ok(())
    }
}
