//! The interpreter's loop.
//!
//! Of a diverged warp, the lanes at the earliest instruction run first, and lanes that come to the
//! same instruction join. That is only for speed: a collective waits for its lanes wherever they are.

use super::Cluster;
use super::fault::{Result, Site};
use super::warp::Wait;
use crate::program::{Collective, Operation, Synchronize};
use crate::registers::{ALL_LANES, lanes_of};

/// A warp that branches this often without ever having to wait is taken to be in an endless loop.
const MAX_BRANCHES_IN_A_TURN: u32 = 1 << 24;

impl Cluster<'_> {
    /// Runs a warp until it has to wait, or loses its turn.
    pub(super) fn run_warp(&mut self, warp: usize) -> Result<()> {
        let mut branches = 0;
        while let Some(pc) = self.warps[warp].first_ready() {
            let lanes = self.warps[warp].take_lanes(pc, Wait::Nothing);
            let synchronised = self.run_strand(Site { warp, lanes, pc }, &mut branches)?;
            if synchronised && self.habits.preempts && self.random.one_in(2) {
                return Ok(());
            }
        }
        self.require_no_divergence(warp)
    }

    /// Runs lanes until they part, catch up with others or synchronise, and parks them there.
    /// Says whether they synchronised.
    fn run_strand(&mut self, start: Site, branches: &mut u32) -> Result<bool> {
        let Site { warp, lanes, mut pc } = start;
        let others = self.warps[warp].first_ready().unwrap_or(usize::MAX);
        while pc < others {
            let instruction = &self.program.instructions[pc];
            let state = &mut self.warps[warp];
            let enabled = match instruction.guard {
                Some(guard) => lanes & guard.lanes(&state.registers),
                None => lanes,
            };
            let site = Site { warp, lanes: enabled, pc };
            pc += 1;
            if enabled == 0 {
                continue;
            }
            if state.products.hold_any(&instruction.hazards) {
                self.require_not_in_flight(site, &instruction.hazards)?;
            }
            if !instruction.hazards.is_empty() {
                self.require_not_loading(site, &instruction.hazards)?;
            }
            let state = &mut self.warps[warp];
            let skipping = lanes & !enabled;
            match &instruction.operation {
                Operation::Arithmetic(work) => work(&mut state.registers, enabled),
                Operation::Branch(target) => {
                    *branches += 1;
                    if *branches > MAX_BRANCHES_IN_A_TURN {
                        return site.fault("endless loop");
                    }
                    if skipping != 0 {
                        state.park(*target, enabled, Wait::Nothing);
                        state.park(pc, skipping, Wait::Nothing);
                        return Ok(false);
                    }
                    pc = *target;
                }
                Operation::Nothing => {}
                Operation::Trap => return site.fault("trap"),
                Operation::Load(transfer) => self.load(site, transfer)?,
                Operation::Store(transfer) => self.store(site, transfer)?,
                Operation::AsyncStore(transfer, mbarrier) => {
                    self.store_async(site, transfer, *mbarrier)?
                }
                Operation::Atomic(atomic) => self.atomic(site, atomic)?,
                Operation::TensorCopy(copy) => self.issue_boxes(site, copy)?,
                Operation::PeerCopy(copy) => self.copy_to_peer(site, copy)?,
                &Operation::TensorPrefetch { map, rank } => {
                    for lane in lanes_of(enabled) {
                        self.tensor(site.lane(lane), map, rank)?;
                    }
                }
                Operation::AsyncCopy(copy) => self.issue_copy(site, copy)?,
                Operation::Tensor(work) => self.thread_tensor_work(site, work)?,
                Operation::ProxyFence => self.memory.shared[state.block].proxy_fence(),
                Operation::WaitForPriorGrid => {
                    self.blocks[state.block].waited_for_prior_grid = true
                }
                Operation::Synchronize(how) => match &**how {
                    // The hot path: a whole warp has no one to wait for.
                    Synchronize::Collective { action: Collective::Matrix(work), .. }
                        if enabled == ALL_LANES =>
                    {
                        self.warp_matrix(site, work)?
                    }
                    how => {
                        state.park(pc, skipping, Wait::Nothing);
                        self.synchronize(site, how)?;
                        return Ok(true);
                    }
                },
            }
        }
        self.warps[warp].park(pc, lanes, Wait::Nothing);
        Ok(false)
    }

    /// Leaves every lane of `site` parked, or exited.
    fn synchronize(&mut self, site: Site, how: &Synchronize) -> Result<()> {
        match *how {
            Synchronize::Exit => return self.exit(site),
            Synchronize::Collective { members, ref action } => {
                return self.collective(site, members, action);
            }
            Synchronize::MbarrierWait { address, parity, done, polls } => {
                return self.wait_for_mbarrier(site, address, parity, done, polls);
            }
            Synchronize::AsyncWaitAll => {
                self.go_on(site, Wait::AsyncCopies);
                return Ok(());
            }
            Synchronize::Mbarrier(address, action) => self.mbarrier(site, address, action)?,
            Synchronize::AsyncArrive { mbarrier, increment } => {
                self.arrive_after_copies(site, mbarrier, increment)?;
            }
        }
        self.go_on(site, Wait::Nothing);
        Ok(())
    }

    /// Moves lanes past their instruction, to run on once `wait` is over.
    pub(super) fn go_on(&mut self, site: Site, wait: Wait) {
        self.warps[site.warp].park(site.pc + 1, site.lanes, wait);
        self.refresh(site.warp);
    }

    fn exit(&mut self, site: Site) -> Result<()> {
        let warp = &mut self.warps[site.warp];
        warp.live &= !site.lanes;
        // Nothing waits for a thread that has exited.
        warp.wake(Wait::Lanes);
        let block = warp.block;
        let warps = self.blocks[block].warps.clone();
        self.release_barriers(block);
        if self.warps[warps.clone()].iter().all(|warp| warp.live == 0) {
            warps.into_iter().try_for_each(|warp| self.finish_copies(warp, usize::MAX))?;
            self.require_no_deliveries_to(block)?;
            self.require_tensor_cores_released(site)?;
            self.memory.shared[block].release();
        }
        Ok(())
    }
}
