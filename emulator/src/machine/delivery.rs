//! Writes to shared memory that tell an mbarrier of their bytes: TMA loads, bulk copies between
//! blocks and `st.async`. Each lands whole, and they land in any order.

use super::Cluster;
use super::fault::{Result, Site};
use super::schedule::Timing;
use super::tma::TensorBox;
use crate::memory::{CHUNK_BYTES, Mbarrier, SharedPlace};
use crate::program::{Address, PeerCopy};
use crate::registers::lanes_of;

pub struct Delivery {
    site: Site,
    payload: Payload,
    destination: SharedPlace,
    mbarrier: SharedPlace,
}

pub enum Payload {
    Box(Box<TensorBox>),
    Stored {
        bytes: [u8; CHUNK_BYTES],
        length: usize,
    },
    /// Another block's bytes, which are read as late as they land.
    Shared {
        source: SharedPlace,
        length: usize,
    },
}

impl Cluster<'_> {
    /// Sends a payload on its way for the one thread of `site`.
    pub(super) fn send(
        &mut self,
        site: Site,
        payload: Payload,
        destination: Address,
        mbarrier: Address,
    ) -> Result<()> {
        let alignment = match payload {
            Payload::Box(_) => TensorBox::ALIGNMENT,
            Payload::Stored { length, .. } => length,
            Payload::Shared { .. } => CHUNK_BYTES,
        };
        let destination = self.shared_place(site, destination, alignment)?;
        let mbarrier = self.shared_place(site, mbarrier, Mbarrier::BYTES)?;
        if mbarrier.block != destination.block {
            return site.fault("the mbarrier is not in the same block as the destination");
        }
        self.deliveries.push(Delivery { site, payload, destination, mbarrier });
        if self.habits.copies == Timing::Earliest { self.deliver(0) } else { Ok(()) }
    }

    pub(super) fn copy_to_peer(&mut self, site: Site, copy: &PeerCopy) -> Result<()> {
        for lane in lanes_of(site.lanes) {
            let site = site.lane(lane);
            let source = self.shared_place(site, copy.source, CHUNK_BYTES)?;
            let length = self.warps[site.warp].registers.words(copy.bytes)[lane] as usize;
            if !length.is_multiple_of(CHUNK_BYTES) {
                return site.fault("its size is not a multiple of 16 bytes");
            }
            if self.shared_place(site, copy.destination, CHUNK_BYTES)?.block == source.block {
                return site.fault("it must copy to another block");
            }
            self.send(site, Payload::Shared { source, length }, copy.destination, copy.mbarrier)?;
        }
        Ok(())
    }

    /// Makes one delivery that `mbarrier` is told of, and says whether there was any.
    pub(super) fn deliver_to(&mut self, mbarrier: SharedPlace) -> Result<bool> {
        let count = self.deliveries.len();
        let first = self.random.below(count);
        match (first..count).chain(0..first).find(|&at| self.deliveries[at].mbarrier == mbarrier) {
            Some(index) => self.deliver(index).map(|()| true),
            None => Ok(false),
        }
    }

    pub(super) fn deliver(&mut self, index: usize) -> Result<()> {
        let Delivery { site, payload, destination, mbarrier } = self.deliveries.swap_remove(index);
        let (blocks, SharedPlace { block, address }) = (&mut self.memory.shared, destination);
        let landed = site.blame(match payload {
            Payload::Box(source) => source.copy(self.memory.global, &mut blocks[block], address),
            Payload::Stored { bytes, length } => {
                let to = blocks[block].generic_write(address, length);
                to.map(|to| to.copy_from_slice(&bytes[..length])).map(|()| length)
            }
            Payload::Shared { source, length } => (0..length)
                .step_by(CHUNK_BYTES)
                .try_for_each(|offset| {
                    let chunk = blocks[source.block].async_read(source.address + offset)?;
                    let to = blocks[block].tma_write(address + offset);
                    to.map(|to| to.copy_from_slice(bytemuck::bytes_of(&chunk)))
                })
                .map(|()| length),
        })?;
        site.blame(self.memory.update_mbarrier(mbarrier, 0, -(landed as i64)))
    }

    pub(super) fn require_no_deliveries_to(&self, block: usize) -> Result<()> {
        match self.deliveries.iter().find(|delivery| delivery.destination.block == block) {
            Some(late) => late.site.fault("the block it writes to exited without waiting for it"),
            None => Ok(()),
        }
    }
}
