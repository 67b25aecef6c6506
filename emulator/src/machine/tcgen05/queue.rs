//! The MMAs and commits of a group, from their issue until they are done, in that order.

use std::collections::{HashMap, VecDeque};

use super::history::Access;
use super::knowledge::{Clock, Kind};
use super::product::Product;
use crate::machine::Cluster;
use crate::machine::fault::{Result, Site};
use crate::machine::schedule::Timing;
use crate::memory::{Mbarrier, SharedPlace};
use crate::program::{Address, TensorMma};
use crate::registers::{Mask, Row, first_lane, lanes_of};

#[derive(Default)]
pub struct Queue {
    pending: VecDeque<(Site, Work)>,
    /// By warp, the thread that issued its last MMA.
    issuers: HashMap<usize, Mask>,
}

enum Work {
    Product(Product),
    Commit { mbarrier: SharedPlace, news: Clock },
}

impl Queue {
    pub fn require_empty(&self) -> Result<()> {
        match self.pending.front() {
            Some((site, _)) => site.fault("its block exited without waiting for it"),
            None => Ok(()),
        }
    }

    fn has_commit_for(&self, place: SharedPlace) -> bool {
        let mut work = self.pending.iter().map(|(_, work)| work);
        work.any(|work| matches!(work, Work::Commit { mbarrier, .. } if *mbarrier == place))
    }
}

impl Cluster<'_> {
    /// For the one thread of `site`.
    pub(super) fn issue_mma(&mut self, site: Site, mma: &TensorMma) -> Result<()> {
        let registers = &self.warps[site.warp].registers;
        let blocks = self.program.cta_group;
        let product = site.blame(Product::new(mma, registers, first_lane(site.lanes), blocks))?;
        if self.member(site.warp) != 0 {
            return site.fault("an MMA from the second block of a pair is not emulated");
        }
        let (cores, warp) = self.tensor_cores(site.warp);
        let event = cores.knowledge.issue(warp, Kind::Mma);
        cores.queue.issuers.insert(warp, site.lanes);
        if let Some(region) = product.a_region() {
            self.record_access(Access { site, event, region, writes: false })?;
        }
        self.record_access(Access { site, event, region: product.d_region(), writes: true })?;
        self.enqueue_tensor_work(site, Work::Product(product))
    }

    /// For the one thread of `site`. A commit says nothing of the MMAs of other threads.
    pub(super) fn commit_mmas(
        &mut self,
        site: Site,
        mbarrier: Address,
        ranks: Option<Row>,
    ) -> Result<()> {
        let mbarrier = self.shared_place(site, mbarrier, Mbarrier::BYTES)?;
        let registers = &self.warps[site.warp].registers;
        let mask = |row| registers.words(row)[first_lane(site.lanes)] & u32::from(u16::MAX);
        let (ranks, (group, _)) =
            (ranks.map_or(1 << mbarrier.block, mask), self.place_in_group(site.warp));
        if lanes_of(ranks).any(|block| self.group_of(block) != group) {
            return site.fault("a commit to an mbarrier outside its block or pair is not emulated");
        }
        let (cores, warp) = self.tensor_cores(site.warp);
        let is_issuer = cores.queue.issuers.get(&warp) == Some(&site.lanes);
        let news = cores.knowledge.commit(warp, is_issuer);
        lanes_of(ranks).try_for_each(|block| {
            let (mbarrier, news) = (SharedPlace { block, ..mbarrier }, news.clone());
            self.enqueue_tensor_work(site, Work::Commit { mbarrier, news })
        })
    }

    fn enqueue_tensor_work(&mut self, site: Site, work: Work) -> Result<()> {
        self.tensor_cores(site.warp).0.queue.pending.push_back((site, work));
        if self.habits.products == Timing::Earliest {
            self.finish_tensor_work(self.warps[site.warp].block)?;
        }
        Ok(())
    }

    /// Does one piece of work on the way to a commit to `mbarrier`, and says whether there was any.
    pub fn finish_tensor_work_for(&mut self, mbarrier: SharedPlace) -> Result<bool> {
        let queue = &self.tensor_cores[self.group_of(mbarrier.block)].queue;
        Ok(queue.has_commit_for(mbarrier) && self.finish_tensor_work(mbarrier.block)?)
    }

    /// Does the oldest piece of work of a block's group, and says whether there was any.
    pub fn finish_tensor_work(&mut self, block: usize) -> Result<bool> {
        let (group, blocks) = (self.group_of(block), self.program.cta_group);
        let cores = &mut self.tensor_cores[group];
        let Some((site, work)) = cores.queue.pending.pop_front() else { return Ok(false) };
        site.blame(match work {
            Work::Product(product) => {
                product.run(&self.memory.shared[group * blocks..][..blocks], &mut cores.memory)
            }
            Work::Commit { mbarrier, news } => {
                let phase = site.blame(self.current_phase(mbarrier))?;
                self.tensor_cores[group].knowledge.announce(&news, phase);
                self.memory.update_mbarrier(mbarrier, 1, 0)
            }
        })?;
        Ok(true)
    }
}
