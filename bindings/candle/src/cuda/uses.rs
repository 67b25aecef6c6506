//! The addresses of candle's tensors, in the order that cudarc's events keep.

use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::cuda_backend::cudarc::driver::{
    CudaSlice, CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop,
};
use candle_core::{CudaStorage, Layout, Result, Storage, bail};

/// The memory of one launch. Taking an address makes the stream wait for other streams' work on it,
/// and dropping this records the events that they will wait for, so it must outlive the launch.
pub(super) struct Uses<'a> {
    stream: &'a CudaStream,
    records: Vec<SyncOnDrop<'a>>,
}

impl<'a> Uses<'a> {
    pub(super) fn on(stream: &'a CudaStream) -> Self {
        Self { stream, records: Vec::new() }
    }

    pub(super) fn read(&mut self, (storage, layout): (&'a CudaStorage, &Layout)) -> Result<u64> {
        let first = layout.start_offset();
        Ok(match &storage.slice {
            CudaStorageSlice::F16(slice) => self.read_slice(slice, first),
            CudaStorageSlice::BF16(slice) => self.read_slice(slice, first),
            CudaStorageSlice::F8E4M3(slice) => self.read_slice(slice, first),
            CudaStorageSlice::U8(slice) => self.read_slice(slice, first),
            CudaStorageSlice::F32(slice) => self.read_slice(slice, first),
            CudaStorageSlice::U32(slice) => self.read_slice(slice, first),
            CudaStorageSlice::I32(slice) => self.read_slice(slice, first),
            CudaStorageSlice::I64(slice) => self.read_slice(slice, first),
            _ => bail!("a tensor has a type that fmha does not read"),
        })
    }

    pub(super) fn read_any(&mut self, storage: &'a Storage, layout: &Layout) -> Result<u64> {
        let Storage::Cuda(storage) = storage else { bail!("a tensor is not on a CUDA device") };
        self.read((storage, layout))
    }

    fn read_slice<T>(&mut self, slice: &'a CudaSlice<T>, first: usize) -> u64 {
        let (address, record) = slice.device_ptr(self.stream);
        self.records.push(record);
        address + (first * size_of::<T>()) as u64
    }

    pub(super) fn write<T>(&mut self, slice: &'a mut CudaSlice<T>) -> u64 {
        let (address, record) = slice.device_ptr_mut(self.stream);
        self.records.push(record);
        address
    }
}
