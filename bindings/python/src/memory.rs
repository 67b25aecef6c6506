//! Where the kernels find the tensors of one call.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::{ptr, slice};

use fmha::Buffer;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::tensor::Tensor;

/// Gives device addresses. On a GPU those are the tensors' own. The emulator has memory of its own,
/// so there each storage is copied in whole, which keeps views of it aliased, and then copied back.
pub(crate) struct Memory<'a> {
    gpu: &'a Gpu,
    /// By the host address of the storage.
    copies: HashMap<usize, Buffer<u8>>,
}

impl<'a> Memory<'a> {
    pub(crate) fn new(gpu: &'a Gpu) -> Self {
        Self { gpu, copies: HashMap::new() }
    }

    /// Zero for an absent tensor.
    pub(crate) fn address<'t, 'py: 't>(
        &mut self,
        tensor: impl Into<Option<&'t Tensor<'py>>>,
    ) -> Result<u64> {
        let Some(tensor) = tensor.into().filter(|tensor| !tensor.is_empty()) else { return Ok(0) };
        let address = tensor.address()?;
        if !self.gpu.is_emulated {
            return Ok(address as u64);
        }
        let (start, bytes) = tensor.storage()?;
        let copy = match self.copies.entry(start) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                // SAFETY: this is the storage of a live CPU tensor, and the GIL is held.
                let host = unsafe { slice::from_raw_parts(pointer(start).cast::<u8>(), bytes) };
                entry.insert(self.gpu.device.upload(host)?)
            }
        };
        Ok(copy.address() + (address - start) as u64)
    }

    /// Makes what the kernels wrote visible in `outputs`, each of which was given an address.
    pub(crate) fn publish<'t, 'py: 't>(
        self,
        outputs: impl IntoIterator<Item = &'t Tensor<'py>>,
    ) -> Result<()> {
        if !self.gpu.is_emulated {
            return Ok(());
        }
        for output in outputs {
            let (start, bytes) = output.storage()?;
            if let Some(copy) = self.copies.get(&start) {
                // SAFETY: this is the storage of a live CPU tensor, and the GIL is held.
                let host = unsafe { slice::from_raw_parts_mut(pointer(start).cast::<u8>(), bytes) };
                copy.read_at(0, host)?;
            }
        }
        Ok(())
    }
}

/// A pointer or handle that Python gave as an integer.
pub(crate) fn pointer(address: usize) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address)
}
