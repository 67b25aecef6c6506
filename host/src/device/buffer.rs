//! Owned device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};

use bytemuck::Pod;

use super::Device;
use crate::{Element, Error, Result, View, ViewMut};

/// An array in device memory, made by [`Device::upload`] or [`Device::zeros`].
///
/// Reading, writing and dropping it first wait for all the work launched on its context, so they
/// do not belong in a graph capture, or in a loop that runs ahead of the device.
pub struct Buffer<T> {
    device: Device,
    address: u64,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub(super) fn uninitialised(device: &Device, len: usize) -> Result<Self> {
        let bytes = len
            .checked_mul(size_of::<T>())
            .filter(|&bytes| isize::try_from(bytes).is_ok())
            .ok_or(Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
        let address = device.driver().alloc(bytes.max(1))?;
        Ok(Self { device: device.clone(), address, len, element: PhantomData })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The `CUdeviceptr` of the first element, a multiple of 256.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Replaces every element.
    pub fn write(&mut self, data: &[T]) -> Result<()> {
        if data.len() != self.len {
            return Err(Error::invalid(
                "data",
                format_args!("{} elements long", data.len()),
                format_args!("as long as the buffer ({})", self.len),
            ));
        }
        self.write_at(0, data)
    }

    /// Replaces the elements from `start` on with `data`.
    pub fn write_at(&mut self, start: usize, data: &[T]) -> Result<()> {
        let (address, bytes) = self.locate(start, data.len())?;
        if bytes > 0 {
            // SAFETY: `locate` keeps the range inside this allocation.
            unsafe { self.device.driver().write(address, bytemuck::cast_slice(data)) }?;
        }
        Ok(())
    }

    /// Fills `data` with the elements from `start` on.
    pub fn read_at(&self, start: usize, data: &mut [T]) -> Result<()> {
        let (address, bytes) = self.locate(start, data.len())?;
        if bytes > 0 {
            // SAFETY: `locate` keeps the range inside this allocation.
            unsafe { self.device.driver().read(address, bytemuck::cast_slice_mut(data)) }?;
        }
        Ok(())
    }

    /// Copies every element to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        let mut data = crate::fallible::try_filled(T::zeroed(), self.len)?;
        self.read_at(0, &mut data)?;
        Ok(data)
    }

    /// Sets every element in `range`, with no copy of the range on the host.
    pub fn fill(&mut self, range: impl RangeBounds<usize>, value: T) -> Result<()> {
        self.fill_repeating(range, &[value])
    }

    /// Fills `range` with copies of `pattern`, the last of which may be cut short. Only the first
    /// comes from the host.
    pub fn fill_repeating(&mut self, range: impl RangeBounds<usize>, pattern: &[T]) -> Result<()> {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&last) => last.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len,
        };
        let count = end.checked_sub(start).ok_or_else(|| self.out_of_range(start, end))?;
        let (address, bytes) = self.locate(start, count)?;
        if bytes == 0 {
            return Ok(());
        }

        let driver = self.device.driver();
        let pattern: &[u8] = bytemuck::cast_slice(&pattern[..pattern.len().min(count)]);
        if pattern.is_empty() {
            return Err(Error::invalid("pattern", "empty", "at least 1 long"));
        }
        if pattern.iter().all(|&byte| byte == pattern[0]) {
            // SAFETY: `locate` keeps the range inside this allocation.
            return Ok(unsafe { driver.fill(address, pattern[0], bytes) }?);
        }
        // SAFETY: as above, and the pattern is no longer than the range.
        unsafe { driver.write(address, pattern) }?;
        let mut filled = pattern.len();
        while filled < bytes {
            let step = filled.min(bytes - filled);
            // SAFETY: the source ends at or before `filled`, where the destination starts, and the
            // destination ends inside the range.
            unsafe { driver.copy(address + filled as u64, address, step) }?;
            filled += step;
        }
        Ok(())
    }

    /// The address and size in bytes of `count` elements from `start` on.
    fn locate(&self, start: usize, count: usize) -> Result<(u64, usize)> {
        if start > self.len || count > self.len - start {
            return Err(self.out_of_range(start, start.saturating_add(count)));
        }
        Ok((self.address + (start * size_of::<T>()) as u64, count * size_of::<T>()))
    }

    fn out_of_range(&self, start: usize, end: usize) -> Error {
        let allowed = format_args!("within the buffer's 0..{}", self.len);
        Error::invalid("range", format_args!("{start}..{end}"), allowed)
    }
}

impl<T: Element> Buffer<T> {
    /// The whole buffer as an input. [`View::offset`] makes it start later.
    pub fn view(&self) -> View<'_> {
        View::new::<T>(self.address, self.len, self.device.origin())
    }

    /// The whole buffer as an output. [`ViewMut::offset`] makes it start later.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }
}

impl<T> Drop for Buffer<T> {
    fn drop(&mut self) {
        // SAFETY: this is the allocation's only owner. A failure means that the context is already
        // broken, which the next call on it reports.
        let _ = unsafe { self.device.driver().free(self.address) };
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("address", &format_args!("{:#x}", self.address))
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
