//! One block's shared memory.

use std::ops::Range;

use super::Result;

/// The address of dynamic shared memory. The hardware keeps the first kilobyte for the system.
pub const SHARED_START: usize = 1024;
/// The unit that swizzles move, and that TMA and the tensor cores access.
pub const CHUNK_BYTES: usize = 16;

/// Permutes the chunks in each `width` bytes by the number of the 128-byte line they lie in.
#[inline(always)]
pub fn swizzle(address: usize, width: usize) -> usize {
    address ^ (address >> 3 & width.wrapping_sub(CHUNK_BYTES))
}

/// Ordinary accesses that TMA and the tensor cores are not yet ordered after.
#[derive(Clone, Copy, Default)]
struct Unfenced {
    written: bool,
    read: bool,
}

#[derive(Default)]
pub struct SharedMemory {
    bytes: Vec<u8>,
    /// For each chunk, how it was used since the last proxy fence.
    unfenced: Vec<Unfenced>,
    any_unfenced: bool,
}

impl SharedMemory {
    /// All ones are NaN in every floating-point format.
    pub fn reset(&mut self, size: usize) {
        self.bytes.clear();
        self.bytes.resize(size, 0xff);
        self.unfenced.clear();
        self.unfenced.resize(size.div_ceil(CHUNK_BYTES), Unfenced::default());
        self.any_unfenced = false;
    }

    /// Makes every later access fail, for when the block has exited.
    pub fn release(&mut self) {
        self.reset(0);
    }

    #[inline(always)]
    pub fn bytes(&self, address: usize, length: usize) -> Result<&[u8]> {
        Ok(&self.bytes[self.range(address, length)?])
    }

    /// A write within one chunk, which the tensor cores do not see before a proxy fence.
    #[inline(always)]
    pub fn generic_write(&mut self, address: usize, length: usize) -> Result<&mut [u8]> {
        let range = self.range(address, length)?;
        self.unfenced[range.start / CHUNK_BYTES].written = true;
        self.any_unfenced = true;
        Ok(&mut self.bytes[range])
    }

    /// A read by `ldmatrix`, which TMA may overtake until there is a proxy fence.
    #[inline(always)]
    pub fn matrix_read(&mut self, address: usize) -> Result<[u32; 4]> {
        let range = self.range(address, CHUNK_BYTES)?;
        self.unfenced[range.start / CHUNK_BYTES].read = true;
        self.any_unfenced = true;
        Ok(bytemuck::pod_read_unaligned(&self.bytes[range]))
    }

    /// A write of one chunk by TMA.
    #[inline(always)]
    pub fn tma_write(&mut self, address: usize) -> Result<&mut [u8]> {
        let start = self.range(address, CHUNK_BYTES)?.start;
        if self.any_unfenced && self.unfenced[start / CHUNK_BYTES].read {
            return Err(missing_fence(start, "read by ldmatrix"));
        }
        self.async_write(address, CHUNK_BYTES)
    }

    /// A write that needs no proxy fence.
    #[inline(always)]
    pub fn async_write(&mut self, address: usize, length: usize) -> Result<&mut [u8]> {
        let range = self.range(address, length)?;
        self.unfenced[range.start / CHUNK_BYTES].written = false;
        Ok(&mut self.bytes[range])
    }

    /// A read by the tensor cores.
    #[inline(always)]
    pub fn async_read(&self, address: usize) -> Result<[u32; 4]> {
        let range = self.range(address, CHUNK_BYTES)?;
        if self.any_unfenced && self.unfenced[range.start / CHUNK_BYTES].written {
            return Err(missing_fence(range.start, "written by st or cp.async"));
        }
        Ok(bytemuck::pod_read_unaligned(&self.bytes[range]))
    }

    pub fn proxy_fence(&mut self) {
        if std::mem::take(&mut self.any_unfenced) {
            self.unfenced.fill(Unfenced::default());
        }
    }

    #[inline(always)]
    fn range(&self, address: usize, length: usize) -> Result<Range<usize>> {
        let start = address.wrapping_sub(SHARED_START);
        match start.checked_add(length) {
            Some(end) if end <= self.bytes.len() => Ok(start..end),
            _ => Err(out_of_bounds(start as isize, length, self.bytes.len())),
        }
    }
}

#[cold]
fn out_of_bounds(offset: isize, length: usize, size: usize) -> String {
    match size {
        0 => "out of bounds: the block has no shared memory, or has exited".into(),
        _ => format!("out of bounds: {length} bytes at offset {offset} of {size} in shared memory"),
    }
}

#[cold]
fn missing_fence(offset: usize, access: &str) -> String {
    format!(
        "missing proxy fence: shared memory at offset {offset} was {access}, \
         with no fence.proxy.async since"
    )
}
