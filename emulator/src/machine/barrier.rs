//! The named barriers of a block, and the barrier of a cluster. Both count whole warps.

use super::Cluster;
use super::fault::{Result, Site};
use super::tcgen05::Channel;
use super::warp::Wait;
use crate::program::{Barrier, BarrierReduction};
use crate::registers::LANES;

#[derive(Default)]
pub struct NamedBarrier {
    /// How many warps the first to arrive expects. `None` is all that have not exited.
    expected: Option<usize>,
    arrived: usize,
    ayes: u32,
    noes: u32,
    /// The warps that wait, and the reduction that each is owed.
    waiting: Vec<(usize, Option<BarrierReduction>)>,
}

impl Cluster<'_> {
    pub(super) fn arrive_at_barrier(&mut self, site: Site, barrier: &Barrier) -> Result<Wait> {
        let id = self.uniform::<u32>(site, barrier.id, "barrier")? as usize;
        let threads = barrier.threads.map(|row| self.uniform::<u32>(site, row, "thread count"));
        let expected = match threads.transpose()?.map(|threads| threads as usize) {
            Some(threads) if threads == 0 || !threads.is_multiple_of(LANES) => {
                return site.fault(format!("a barrier cannot count {threads} threads"));
            }
            threads => threads.map(|threads| threads / LANES),
        };
        self.tell(site.warp, Channel::Barrier { block: self.warps[site.warp].block, id });
        let warp = &self.warps[site.warp];
        let block = &mut self.blocks[warp.block];
        let whole_block = block.warps.len();
        let Some(state) = block.barriers.get_mut(id) else {
            return site.fault(format!("there is no barrier {id}"));
        };
        let agrees = state.expected.unwrap_or(whole_block) == expected.unwrap_or(whole_block);
        if state.arrived != 0 && !agrees {
            return site.fault(format!("barrier {id} is in use with another thread count"));
        }
        state.expected = expected;
        state.arrived += 1;
        if let Some(reduction) = barrier.reduction {
            let ayes = reduction.vote.lanes(&warp.registers);
            state.ayes += (site.lanes & ayes).count_ones();
            state.noes += (site.lanes & !ayes).count_ones();
        }
        if barrier.waits {
            state.waiting.push((site.warp, barrier.reduction));
            return Ok(Wait::Barrier { id });
        }
        self.release_barriers(warp.block);
        Ok(Wait::Nothing)
    }

    /// Lets the warps go from each barrier that is complete.
    pub(super) fn release_barriers(&mut self, block: usize) {
        let warps = &self.warps[self.blocks[block].warps.clone()];
        let live = warps.iter().filter(|warp| warp.live != 0).count();
        for id in 0..self.blocks[block].barriers.len() {
            let state = &mut self.blocks[block].barriers[id];
            if state.arrived == 0 || state.arrived < state.expected.unwrap_or(live) {
                continue;
            }
            let NamedBarrier { ayes, noes, waiting, .. } = std::mem::take(state);
            for (warp, reduction) in waiting {
                self.hear(warp, Channel::Barrier { block, id });
                let warp = &mut self.warps[warp];
                warp.wake(Wait::Barrier { id });
                if let Some(BarrierReduction { result, outcome, .. }) = reduction {
                    warp.registers.write(result, [outcome(ayes, noes); LANES], warp.live);
                }
            }
        }
    }

    pub(super) fn cluster_has_arrived(&self, warp: usize) -> bool {
        // A wait with no arrival before it waits for itself, for ever.
        let arrivals = self.warps[warp].cluster_arrivals.max(1);
        self.warps.iter().all(|other| other.live == 0 || other.cluster_arrivals >= arrivals)
    }
}
