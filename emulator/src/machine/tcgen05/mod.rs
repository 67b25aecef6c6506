//! Blackwell's tensor cores and their memory.
//!
//! Every access is checked against the earlier ones as it is issued. So a load or a store can take
//! effect at once: whatever could tell the difference is reported. MMAs wait in a queue, because
//! they also read shared memory, where only a wrong answer shows a race.

mod descriptor;
mod history;
mod knowledge;
mod product;
mod queue;
mod transfer;

use super::Cluster;
use super::fault::{Result, Site};
use crate::memory::{Place, TensorMemory};
use crate::program::{Address, Program, ThreadTensorWork, WarpTensorWork};
use crate::registers::{ALL_LANES, Row, lanes_of};
use history::History;
pub use knowledge::Channel;
use knowledge::{Kind, Knowledge};
use queue::Queue;

/// What a *group* has of the tensor cores: a block, or a pair of blocks that share their MMAs.
pub struct TensorCores {
    /// By block.
    memory: Vec<TensorMemory>,
    knowledge: Knowledge,
    history: History,
    queue: Queue,
}

impl TensorCores {
    pub fn new(program: &Program, warps_per_block: usize) -> Self {
        Self {
            memory: (0..program.cta_group).map(|_| TensorMemory::default()).collect(),
            knowledge: Knowledge::new(program.cta_group * warps_per_block, program.explicit_fences),
            history: History::default(),
            queue: Queue::default(),
        }
    }
}

impl Cluster<'_> {
    /// The number of a block's group.
    pub fn group_of(&self, block: usize) -> usize {
        block / self.program.cta_group
    }

    /// The number of a warp's group, and the warp's place in it.
    fn place_in_group(&self, warp: usize) -> (usize, usize) {
        let warps = self.warps.len() / self.tensor_cores.len();
        (warp / warps, warp % warps)
    }

    /// The place of a warp's block in its group.
    fn member(&self, warp: usize) -> usize {
        self.warps[warp].block % self.program.cta_group
    }

    /// The tensor cores of a warp's group, and the warp's place in that.
    fn tensor_cores(&mut self, warp: usize) -> (&mut TensorCores, usize) {
        let (group, warp) = self.place_in_group(warp);
        (&mut self.tensor_cores[group], warp)
    }

    /// That of a warp's block.
    fn tensor_memory(&mut self, warp: usize) -> &mut TensorMemory {
        let member = self.member(warp);
        &mut self.tensor_cores(warp).0.memory[member]
    }

    /// For a warp that arrives at a barrier of any kind.
    pub fn tell(&mut self, warp: usize, channel: Channel) {
        let (cores, warp) = self.tensor_cores(warp);
        cores.knowledge.arrive(warp, channel);
    }

    /// For a warp whose wait at a barrier is over.
    pub fn hear(&mut self, warp: usize, channel: Channel) {
        let (cores, warp) = self.tensor_cores(warp);
        cores.knowledge.observe(warp, channel);
    }

    pub fn thread_tensor_work(&mut self, site: Site, work: &ThreadTensorWork) -> Result<()> {
        let (cores, warp) = self.tensor_cores(site.warp);
        let mut threads = lanes_of(site.lanes).map(|lane| site.lane(lane));
        match work {
            ThreadTensorWork::Mma(mma) => threads.try_for_each(|site| self.issue_mma(site, mma))?,
            ThreadTensorWork::Commit { mbarrier, ranks } => {
                threads.try_for_each(|site| self.commit_mmas(site, *mbarrier, *ranks))?;
            }
            ThreadTensorWork::FenceBeforeSync => cores.knowledge.fence_before_sync(warp),
            ThreadTensorWork::FenceAfterSync => cores.knowledge.fence_after_sync(warp),
        }
        Ok(())
    }

    pub fn warp_tensor_work(&mut self, site: Site, work: &WarpTensorWork) -> Result<()> {
        if site.lanes != ALL_LANES {
            return site.fault("this tcgen05 instruction needs all 32 threads of a warp");
        }
        let (cores, warp) = self.tensor_cores(site.warp);
        match work {
            WarpTensorWork::Allocate { result, columns } => {
                self.allocate(site, *result, *columns)?
            }
            WarpTensorWork::RelinquishPermit => self.tensor_memory(site.warp).relinquish_permit(),
            WarpTensorWork::Free { address, columns } => self.free(site, *address, *columns)?,
            WarpTensorWork::Load(transfer) => self.load_tensor(site, transfer)?,
            WarpTensorWork::Store(transfer) => self.store_tensor(site, transfer)?,
            WarpTensorWork::WaitForLoads => {
                cores.knowledge.wait(warp, Kind::Load);
                self.warps[site.warp].tensor_loads.clear();
            }
            WarpTensorWork::WaitForStores => cores.knowledge.wait(warp, Kind::Store),
        }
        Ok(())
    }

    fn allocate(&mut self, site: Site, result: Address, columns: Row) -> Result<()> {
        let size = self.uniform::<u32>(site, columns, "number of columns")? as usize;
        let result = self.shared_place(site, result, size_of::<u32>())?;
        let ((group, _), member) = (self.place_in_group(site.warp), self.member(site.warp));
        // The blocks of a pair get the same columns.
        let is_pair = self.program.cta_group > 1;
        let choose = |count: usize| if is_pair { count / 2 } else { self.random.below(count) };
        let memory = &mut self.tensor_cores[group].memory[member];
        let address = site.blame(memory.allocate(size, choose))? as u32;
        let bytes = site.blame(self.memory.bytes_mut(Place::Shared(result), size_of::<u32>()))?;
        bytes.copy_from_slice(&address.to_le_bytes());
        Ok(())
    }

    fn free(&mut self, site: Site, address: Row, columns: Row) -> Result<()> {
        let first = self.uniform::<u32>(site, address, "address")? as usize;
        let size = self.uniform::<u32>(site, columns, "number of columns")? as usize;
        let columns = first..first + size;
        site.blame(self.tensor_memory(site.warp).free(&columns))?;
        self.forget_accesses(site, &columns)
    }

    /// For when the last threads of a block exit at `site`.
    pub fn require_tensor_cores_released(&mut self, site: Site) -> Result<()> {
        site.blame(self.tensor_memory(site.warp).require_all_freed())?;
        self.tensor_cores(site.warp).0.queue.require_empty()
    }
}
