//! Device memory.

use std::ops::Range;

use super::Result;

/// Each allocation has a slot of addresses to itself, far larger than it can be, and no slot is
/// used twice. So a stray or stale pointer hits nothing.
const SLOT_SHIFT: u32 = 36;
/// Where an allocation starts in its slot: aligned to no more than the 256 bytes that are promised,
/// and so near a multiple of 2^32 that pointer arithmetic in 32 bits goes wrong.
const START: u64 = (1 << 32) - 256;

#[derive(Default)]
pub struct GlobalMemory {
    /// Slot 0 is left out, for null and the windows. A freed slot is empty.
    allocations: Vec<Box<[u8]>>,
    used: usize,
}

impl GlobalMemory {
    pub const CAPACITY: usize = 16 << 30;

    /// The operating system supplies zeroed pages only as they are touched.
    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        let used = self.used.checked_add(bytes).filter(|&used| used <= Self::CAPACITY)?;
        self.allocations.push(bytemuck::try_zeroed_slice_box(bytes).ok()?);
        self.used = used;
        Some(((self.allocations.len() as u64) << SLOT_SHIFT) + START)
    }

    pub fn free(&mut self, address: u64) -> Result<()> {
        match self.find(address, 1) {
            Ok((slot, Range { start: 0, .. })) => {
                self.used -= std::mem::take(&mut self.allocations[slot]).len();
                Ok(())
            }
            _ => Err(format!("{address:#x} is not the start of a live allocation")),
        }
    }

    #[inline(always)]
    pub fn bytes(&self, address: u64, length: usize) -> Result<&[u8]> {
        let (slot, range) = self.find(address, length)?;
        Ok(&self.allocations[slot][range])
    }

    #[inline(always)]
    pub fn bytes_mut(&mut self, address: u64, length: usize) -> Result<&mut [u8]> {
        let (slot, range) = self.find(address, length)?;
        Ok(&mut self.allocations[slot][range])
    }

    pub fn copy(&mut self, to: u64, from: u64, length: usize) -> Result<()> {
        let ((to_slot, to), (from_slot, from)) = (self.find(to, length)?, self.find(from, length)?);
        match self.allocations.get_disjoint_mut([to_slot, from_slot]) {
            Ok([destination, source]) => destination[to].copy_from_slice(&source[from]),
            Err(_) => self.allocations[to_slot].copy_within(from, to.start),
        }
        Ok(())
    }

    #[inline(always)]
    fn find(&self, address: u64, length: usize) -> Result<(usize, Range<usize>)> {
        let slot = ((address >> SLOT_SHIFT) as usize).wrapping_sub(1);
        let start = (address % (1 << SLOT_SHIFT)).wrapping_sub(START) as usize;
        let size = self.allocations.get(slot).map_or(0, |allocation| allocation.len());
        match start.checked_add(length) {
            Some(end) if end <= size && size != 0 => Ok((slot, start..end)),
            _ => Err(out_of_bounds(address, length, start as isize, size)),
        }
    }
}

#[cold]
fn out_of_bounds(address: u64, length: usize, offset: isize, size: usize) -> String {
    match size {
        0 => format!("out of bounds: {address:#x} is not in a live allocation"),
        _ => format!("out of bounds: {length} bytes at offset {offset} of an allocation of {size}"),
    }
}
