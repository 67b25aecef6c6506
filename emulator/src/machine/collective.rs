//! Brings the lanes of a warp together for an instruction that needs them all.

use super::Cluster;
use super::fault::{Result, Site};
use super::tcgen05::Channel;
use super::warp::Wait;
use crate::program::Collective;
use crate::registers::{ALL_LANES, Mask, Row, Value, first_lane};

impl Cluster<'_> {
    pub(super) fn collective(
        &mut self,
        site: Site,
        members: Option<Row>,
        action: &Collective,
    ) -> Result<()> {
        let warp = &mut self.warps[site.warp];
        let here = site.lanes | warp.take_lanes(site.pc, Wait::Lanes);
        let leader = first_lane(site.lanes);
        let named: Mask = members.map_or(ALL_LANES, |row| warp.registers.words(row)[leader]);
        if named & 1 << leader == 0 {
            return site.fault(format!("the member mask {named:#x} leaves out the thread itself"));
        }
        let needed = named & warp.live;
        // Lanes outside the mask have a collective of their own.
        warp.park(site.pc, here & !needed & site.lanes, Wait::Nothing);
        warp.park(site.pc, here & !needed & !site.lanes, Wait::Lanes);
        if needed & !here != 0 {
            warp.park(site.pc, here & needed, Wait::Lanes);
            return Ok(());
        }
        let site = Site { lanes: needed, ..site };
        if let Some(row) = members {
            self.uniform::<u32>(site, row, "member mask")?;
        }
        let wait = self.act_together(site, action)?;
        self.go_on(site, wait);
        if let Wait::Barrier { .. } = wait {
            self.release_barriers(self.warps[site.warp].block);
        }
        Ok(())
    }

    /// Says what the lanes must wait for afterwards.
    fn act_together(&mut self, site: Site, action: &Collective) -> Result<Wait> {
        let warp = &mut self.warps[site.warp];
        match action {
            Collective::Meet => {}
            Collective::Exchange(work) => work(&mut warp.registers, site.lanes),
            Collective::Matrix(work) => self.warp_matrix(site, work)?,
            Collective::Tensor(work) => self.warp_tensor_work(site, work)?,
            Collective::Barrier(barrier) => return self.arrive_at_barrier(site, barrier),
            Collective::ClusterArrive => {
                warp.cluster_arrivals += 1;
                self.tell(site.warp, Channel::ClusterBarrier);
            }
            Collective::ClusterWait => return Ok(Wait::ClusterBarrier),
            Collective::Mma(mma) => self.issue_product(site, mma)?,
            Collective::MmaCommit => warp.products.commit(),
            Collective::MmaWait { pending_groups } => {
                warp.products.await_all_but(*pending_groups);
                return Ok(Wait::Products);
            }
        }
        Ok(Wait::Nothing)
    }

    /// An operand on which all the lanes have to agree.
    pub(super) fn uniform<T: Value>(&self, site: Site, row: Row, what: &str) -> Result<T> {
        match self.warps[site.warp].registers.uniform(row, site.lanes) {
            Some(value) => Ok(value),
            None => site.fault(format!("the lanes of the warp disagree on the {what}")),
        }
    }

    /// Once every lane waits for the others, none of them can ever come.
    pub(super) fn require_no_divergence(&self, warp: usize) -> Result<()> {
        let strands = &self.warps[warp].strands;
        match strands[..] {
            [one, .., other] if strands.iter().all(|strand| strand.wait == Wait::Lanes) => {
                Site { warp, lanes: one.lanes, pc: one.pc }.fault(format!(
                    "divergent warp: lanes {:#010x} are at this aligned instruction, \
                     and lanes {:#010x} at the one on line {}",
                    one.lanes,
                    other.lanes,
                    self.line(other.pc)
                ))
            }
            _ => Ok(()),
        }
    }
}
