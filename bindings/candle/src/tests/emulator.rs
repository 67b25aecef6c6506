//! Stands in for the CUDA glue of an append: runs its kernel on copies of the tensors' storages.

use std::cell::RefCell;
use std::collections::HashMap;
use std::slice;

use candle_core::{CpuStorage, Error, InplaceOp1, Layout, Result};
use fmha::{Device, EmulatorOptions};

use crate::append::AppendCall;

pub(crate) fn append(call: &AppendCall<'_>) -> Result<()> {
    let device = Device::emulator(EmulatorOptions::default()).map_err(Error::wrap)?;
    // By their address on the host, so that views of one storage stay so.
    let (mut copies, mut pointers) = (HashMap::new(), call.outline);
    for (field, tensor) in call.tensors() {
        let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes();
        tensor.inplace_op1(&WithBytes(RefCell::new(|bytes: &mut [u8]| {
            let copy =
                copies.entry(bytes.as_ptr()).or_insert_with(|| device.upload(bytes).unwrap());
            *field(&mut pointers) = copy.address() + offset as u64;
        })))?;
    }
    let appender = device.appender(&call.problem).map_err(Error::wrap)?;
    // SAFETY: the call was read from the tensors' layouts, and the copies are whole.
    unsafe { appender.run_raw(std::ptr::null_mut(), &pointers) }.map_err(Error::wrap)?;
    let copy_back = WithBytes(RefCell::new(|bytes: &mut [u8]| {
        copies[&bytes.as_ptr()].read_at(0, bytes).unwrap()
    }));
    call.written.iter().try_for_each(|(_, tensor)| tensor.inplace_op1(&copy_back))
}

/// Lends a function the whole of a tensor's storage.
struct WithBytes<F>(RefCell<F>);

impl<F: FnMut(&mut [u8])> InplaceOp1 for WithBytes<F> {
    fn name(&self) -> &'static str {
        "with-bytes"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        fn bytes<T: Copy>(elements: &mut [T]) -> &mut [u8] {
            // SAFETY: these are numbers, for which any bits are valid.
            unsafe {
                slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements))
            }
        }
        self.0.borrow_mut()(match storage {
            CpuStorage::U8(all) => all,
            CpuStorage::U32(all) => bytes(all),
            CpuStorage::I64(all) => bytes(all),
            CpuStorage::F32(all) => bytes(all),
            CpuStorage::BF16(all) => bytes(all),
            CpuStorage::F8E4M3(all) => bytes(all),
            _ => panic!("the tests have no such tensor"),
        });
        Ok(())
    }
}
