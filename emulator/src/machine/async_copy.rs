//! `cp.async`. A warp's copies are done in the order of their issue.

use std::collections::VecDeque;

use super::Cluster;
use super::fault::{Result, Site};
use super::schedule::Timing;
use crate::memory::{CHUNK_BYTES, Mbarrier, SharedPlace};
use crate::program::{Address, AsyncCopy};
use crate::registers::lanes_of;

/// What a warp's `cp.async` instructions have yet to do, oldest first.
#[derive(Default)]
pub struct AsyncQueue {
    work: VecDeque<AsyncWork>,
    /// The mbarriers of the arrivals among them, to save searching through thousands of copies.
    mbarriers: VecDeque<SharedPlace>,
}

impl AsyncQueue {
    pub fn remaining(&self) -> usize {
        self.work.len()
    }

    pub fn clear(&mut self) {
        self.work.clear();
        self.mbarriers.clear();
    }

    #[inline(always)]
    fn push(&mut self, work: AsyncWork) {
        if let Kind::Arrive = work.kind {
            self.mbarriers.push_back(work.place);
        }
        self.work.push_back(work);
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<AsyncWork> {
        let work = self.work.pop_front()?;
        if let Kind::Arrive = work.kind {
            self.mbarriers.pop_front();
        }
        Some(work)
    }

    /// How much has to be done for the first arrival at `mbarrier`, if there is one.
    fn work_until(&self, mbarrier: SharedPlace) -> Option<usize> {
        let arrives =
            |work: &AsyncWork| matches!(work.kind, Kind::Arrive) && work.place == mbarrier;
        self.mbarriers.contains(&mbarrier).then(|| Some(self.work.iter().position(arrives)? + 1))?
    }
}

/// One thread's share of an instruction.
#[derive(Clone, Copy)]
struct AsyncWork {
    site: Site,
    /// The destination or the mbarrier.
    place: SharedPlace,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Copy { source: u64, source_bytes: u32, bytes: u32 },
    Arrive,
}

impl Cluster<'_> {
    pub(super) fn issue_copy(&mut self, site: Site, copy: &AsyncCopy) -> Result<()> {
        self.require_prior_grid_ended(site)?;
        let ignoring =
            copy.ignores_source.map_or(0, |it| it.lanes(&self.warps[site.warp].registers));
        for lane in lanes_of(site.lanes) {
            let site = site.lane(lane);
            let place = self.shared_place(site, copy.destination, copy.bytes)?;
            let registers = &self.warps[site.warp].registers;
            let source = copy.source.in_lane(registers, lane);
            let source_bytes = if ignoring >> lane & 1 != 0 {
                0
            } else {
                registers.words(copy.source_bytes)[lane]
            };
            let bytes = copy.bytes as u32;
            if source_bytes > bytes {
                return site.fault(format!("a copy of {bytes} bytes cannot read {source_bytes}"));
            }
            if source_bytes != 0 {
                // compute-sanitizer, too, counts a part of a chunk as all of it.
                let chunk = self.place(site, copy.source, copy.bytes)?;
                site.blame(self.memory.bytes(chunk, copy.bytes))?;
            }
            self.enqueue(AsyncWork {
                site,
                place,
                kind: Kind::Copy { source, source_bytes, bytes },
            })?;
        }
        Ok(())
    }

    pub(super) fn arrive_after_copies(
        &mut self,
        site: Site,
        mbarrier: Address,
        increment: bool,
    ) -> Result<()> {
        for lane in lanes_of(site.lanes) {
            let site = site.lane(lane);
            let place = self.shared_place(site, mbarrier, Mbarrier::BYTES)?;
            if increment {
                site.blame(self.memory.update_mbarrier(place, -1, 0))?;
            }
            self.enqueue(AsyncWork { site, place, kind: Kind::Arrive })?;
        }
        Ok(())
    }

    #[inline(always)]
    fn enqueue(&mut self, work: AsyncWork) -> Result<()> {
        if self.habits.copies == Timing::Earliest {
            return self.finish(work);
        }
        self.warps[work.site.warp].async_work.push(work);
        Ok(())
    }

    /// Does up to `count` of a warp's oldest pieces of work.
    pub(super) fn finish_copies(&mut self, warp: usize, count: usize) -> Result<()> {
        for _ in 0..count {
            let Some(work) = self.warps[warp].async_work.pop() else { break };
            self.finish(work)?;
        }
        Ok(())
    }

    /// Does one warp's work up to its first arrival at `mbarrier`, and says whether there was any.
    pub(super) fn finish_copies_for(&mut self, mbarrier: SharedPlace) -> Result<bool> {
        for warp in 0..self.warps.len() {
            if let Some(count) = self.warps[warp].async_work.work_until(mbarrier) {
                self.finish_copies(warp, count)?;
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline(always)]
    fn finish(&mut self, AsyncWork { site, place, kind }: AsyncWork) -> Result<()> {
        let Kind::Copy { source, source_bytes, bytes } = kind else {
            return site.blame(self.memory.update_mbarrier(place, 1, 0));
        };
        let to = self.memory.shared[place.block].generic_write(place.address, bytes as usize);
        let to = site.blame(to)?;
        let from = match source_bytes {
            0 => &[],
            _ => site.blame(self.memory.global.bytes(source, source_bytes as usize))?,
        };
        copy_and_pad(to, from);
        Ok(())
    }
}

/// Fills what `from` is too short for with zeros.
#[inline(always)]
pub fn copy_and_pad(to: &mut [u8], from: &[u8]) {
    // The common cases apart, as each is then a single move.
    match (to.len(), from.len()) {
        (CHUNK_BYTES, CHUNK_BYTES..) => to.copy_from_slice(&from[..CHUNK_BYTES]),
        (CHUNK_BYTES, 0) => to.fill(0),
        (length, available) => {
            let (copied, padding) = to.split_at_mut(length.min(available));
            copied.copy_from_slice(&from[..copied.len()]);
            padding.fill(0);
        }
    }
}
