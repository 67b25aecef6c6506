//! Decides what happens next: which warp runs, and when asynchronous work is done.

use super::Cluster;
use super::fault::Result;
use super::tcgen05::Channel;
use super::warp::Wait;
use crate::random::Random;

/// When a kind of asynchronous work reads and writes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    /// As it is issued, which exposes a buffer that was not ready or not yet free.
    Earliest,
    Scattered,
    /// Once nothing can go on without it, which exposes a missing wait or an early release.
    Latest,
}

/// Faults show at the extremes, which independent choices would hardly ever reach. So a cluster
/// draws its habits once and keeps them.
pub struct Habits {
    pub copies: Timing,
    pub products: Timing,
    /// Whether a warp may lose its turn where it synchronises, without having to wait.
    pub preempts: bool,
    /// Whether the kernel ahead is still writing what a block that starts early loads.
    pub loads_stale: bool,
}

impl Habits {
    pub fn choose(random: &mut Random) -> Self {
        let mut timing = || [Timing::Earliest, Timing::Scattered, Timing::Latest][random.below(3)];
        let (copies, products) = (timing(), timing());
        Self { copies, products, preempts: random.one_in(2), loads_stale: random.one_in(2) }
    }
}

impl Cluster<'_> {
    pub(super) fn run(&mut self) -> Result<()> {
        loop {
            let (count, first) = (self.warps.len(), self.random.below(self.warps.len()));
            let in_turn = (first..count).chain(0..first);
            if let Some(warp) = in_turn.clone().find(|&warp| self.refresh(warp)) {
                self.run_warp(warp)?;
                self.scatter_work()?;
            } else if !self.do_awaited_work(in_turn)? {
                return self.require_all_exited();
            }
        }
    }

    /// Wakes the lanes whose wait is over, and says whether any can run.
    pub(super) fn refresh(&mut self, warp: usize) -> bool {
        let mut ready = false;
        for strand in 0..self.warps[warp].strands.len() {
            let wait = self.warps[warp].strands[strand].wait;
            if !self.is_over(warp, wait) {
                continue;
            }
            match wait {
                Wait::Mbarrier { place, parity } => {
                    self.hear(warp, Channel::Mbarrier { place, parity: parity & 1 });
                }
                Wait::ClusterBarrier => self.hear(warp, Channel::ClusterBarrier),
                _ => {}
            }
            self.warps[warp].strands[strand].wait = Wait::Nothing;
            ready = true;
        }
        ready
    }

    fn is_over(&self, warp: usize, wait: Wait) -> bool {
        match wait {
            Wait::Nothing => true,
            // The last to arrive does the waking.
            Wait::Lanes | Wait::Barrier { .. } => false,
            Wait::Mbarrier { place, parity } => {
                self.memory.mbarrier(place).is_ok_and(|mbarrier| mbarrier.has_completed(parity))
            }
            Wait::ClusterBarrier => self.cluster_has_arrived(warp),
            Wait::AsyncCopies => self.warps[warp].async_work.remaining() == 0,
            Wait::Products => self.awaited_products_are_done(warp),
        }
    }

    /// Does one piece of work that some warp waits for, and says whether there was any.
    fn do_awaited_work(&mut self, warps: impl Iterator<Item = usize>) -> Result<bool> {
        for warp in warps {
            for strand in 0..self.warps[warp].strands.len() {
                let progressed = match self.warps[warp].strands[strand].wait {
                    Wait::Mbarrier { place, .. } => {
                        self.deliver_to(place)?
                            || self.finish_copies_for(place)?
                            || self.finish_tensor_work_for(place)?
                    }
                    Wait::AsyncCopies => self.finish_copies(warp, usize::MAX).map(|()| true)?,
                    Wait::Products => self.finish_product(warp)?,
                    _ => false,
                };
                if progressed {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    fn scatter_work(&mut self) -> Result<()> {
        let warp = self.random.below(self.warps.len());
        if self.habits.copies == Timing::Scattered {
            while !self.deliveries.is_empty() && !self.random.one_in(3) {
                let chosen = self.random.below(self.deliveries.len());
                self.deliver(chosen)?;
            }
            let count = self.random.below(self.warps[warp].async_work.remaining() + 1);
            self.finish_copies(warp, count)?;
        }
        if self.habits.products == Timing::Scattered {
            let block = self.warps[warp].block;
            while !self.random.one_in(3)
                && (self.finish_product(warp)? || self.finish_tensor_work(block)?)
            {}
        }
        Ok(())
    }
}
