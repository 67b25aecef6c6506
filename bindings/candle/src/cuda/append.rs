//! Runs an append on the stream of the cache's device.

use std::sync::Arc;

use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::cuda_backend::cudarc::driver::CudaStream;
use candle_core::{CpuStorage, CudaStorage, Error, InplaceOp1, Layout, Result, bail};

use super::plans;
use super::uses::Uses;
use crate::append::AppendCall;

pub(crate) fn append(stream: &Arc<CudaStream>, call: &AppendCall<'_>) -> Result<()> {
    let appender =
        plans::device(stream.context()).and_then(|device| device.appender(&call.problem));
    let appender = appender.map_err(Error::wrap)?;
    // K and V may share a storage, and so cannot both be locked for writing. An empty write before the launch waits
    // for other streams' reads, and one after it has later uses wait.
    let mark =
        || call.written.iter().try_for_each(|(_, tensor)| tensor.inplace_op1(&EmptyWrite(stream)));
    mark()?;
    {
        let locked: Vec<_> =
            call.tensors().map(|(field, tensor)| (field, tensor.storage_and_layout())).collect();
        let (mut uses, mut to) = (Uses::on(stream), call.outline);
        for (field, (storage, layout)) in &locked {
            *field(&mut to) = uses.read_any(storage, layout)?;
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
            CudaStorageSlice::U8(slice) => Uses::on(self.0).write(slice),
            CudaStorageSlice::F32(slice) => Uses::on(self.0).write(slice),
            _ => bail!("the cache has a type that fmha does not write"),
        };
        Ok(())
    }
}
