//! Loads, stores and atomics.

use super::Cluster;
use super::delivery::Payload;
use super::fault::{Result, Site};
use crate::memory::{CHUNK_BYTES, Place};
use crate::program::{Address, Atomic, Transfer};
use crate::registers::{Registers, first_lane, lanes_of};

impl Cluster<'_> {
    pub(super) fn load(&mut self, site: Site, transfer: &Transfer) -> Result<()> {
        let Transfer { address, element_bytes, signed, ref elements } = *transfer;
        let length = transfer.bytes();
        let staleness = self.staleness(site);
        if address.is_uniform(&self.warps[site.warp].registers, site.lanes) {
            let place = self.place(site, address, length)?;
            let bytes = site.blame(self.memory.bytes(place, length))?;
            let registers = &mut self.warps[site.warp].registers;
            for (element, bytes) in elements.iter().zip(bytes.chunks(element_bytes)) {
                element.fill(registers, staleness.blur(place, extend(bytes, signed)), site.lanes);
            }
            return Ok(());
        }
        for lane in lanes_of(site.lanes) {
            let place = self.place(site.lane(lane), address, length)?;
            let bytes = site.lane(lane).blame(self.memory.bytes(place, length))?;
            let registers = &mut self.warps[site.warp].registers;
            for (element, bytes) in elements.iter().zip(bytes.chunks(element_bytes)) {
                element.set_lane(registers, lane, staleness.blur(place, extend(bytes, signed)));
            }
        }
        Ok(())
    }

    pub(super) fn store(&mut self, site: Site, transfer: &Transfer) -> Result<()> {
        let length = transfer.bytes();
        for lane in lanes_of(site.lanes) {
            let place = self.place_to_write(site.lane(lane), transfer.address, length)?;
            let bytes = site.lane(lane).blame(self.memory.bytes_mut(place, length))?;
            gather(transfer, &self.warps[site.warp].registers, lane, bytes);
        }
        Ok(())
    }

    pub(super) fn store_async(
        &mut self,
        site: Site,
        transfer: &Transfer,
        mbarrier: Address,
    ) -> Result<()> {
        for lane in lanes_of(site.lanes) {
            let mut bytes = [0; CHUNK_BYTES];
            gather(transfer, &self.warps[site.warp].registers, lane, &mut bytes);
            let payload = Payload::Stored { bytes, length: transfer.bytes() };
            self.send(site.lane(lane), payload, transfer.address, mbarrier)?;
        }
        Ok(())
    }

    pub(super) fn atomic(&mut self, site: Site, atomic: &Atomic) -> Result<()> {
        for lane in lanes_of(site.lanes) {
            let place = self.place_to_write(site.lane(lane), atomic.address, atomic.bytes)?;
            let bytes = site.lane(lane).blame(self.memory.bytes_mut(place, atomic.bytes))?;
            let registers = &mut self.warps[site.warp].registers;
            let old = extend(bytes, false);
            truncate((atomic.update)(old, atomic.operand.in_lane(registers, lane)), bytes);
            if let Some(register) = atomic.old_value {
                register.set_lane(registers, lane, old);
            }
        }
        Ok(())
    }

    /// Where an address points in the first lane of `site`.
    #[inline(always)]
    pub(super) fn place(&self, site: Site, address: Address, alignment: usize) -> Result<Place> {
        let warp = &self.warps[site.warp];
        let value = address.in_lane(&warp.registers, first_lane(site.lanes));
        site.blame(self.memory.locate(warp.block, address.space, value, alignment))
    }

    #[inline(always)]
    fn place_to_write(&self, site: Site, address: Address, alignment: usize) -> Result<Place> {
        let place = self.place(site, address, alignment)?;
        if let Place::Global(_) = place {
            self.require_prior_grid_ended(site)?;
        }
        Ok(place)
    }
}

/// Lays out what one lane stores.
#[inline(always)]
fn gather(transfer: &Transfer, registers: &Registers, lane: usize, bytes: &mut [u8]) {
    for (element, bytes) in transfer.elements.iter().zip(bytes.chunks_mut(transfer.element_bytes)) {
        truncate(element.in_lane(registers, lane), bytes);
    }
}

/// The value of 1, 2, 4 or 8 bytes.
#[inline(always)]
fn extend(bytes: &[u8], signed: bool) -> u64 {
    let value = match *bytes {
        [a, b, c, d] => u32::from_le_bytes([a, b, c, d]).into(),
        _ => bytes.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)),
    };
    let unused = 64 - 8 * bytes.len();
    if signed { ((value << unused) as i64 >> unused) as u64 } else { value }
}

#[inline(always)]
fn truncate(value: u64, bytes: &mut [u8]) {
    // The common size apart, as a copy of known length is a single move.
    match bytes.len() {
        4 => bytes.copy_from_slice(&value.to_le_bytes()[..4]),
        length => bytes.copy_from_slice(&value.to_le_bytes()[..length]),
    }
}
