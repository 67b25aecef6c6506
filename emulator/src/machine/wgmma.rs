//! The life of a wgmma: issued by each warp of a warpgroup, done once for all four, and waited for.

use std::collections::VecDeque;

use super::Cluster;
use super::fault::{Result, Site};
use super::gemm::Operands;
use super::schedule::Timing;
use crate::program::{Mma, MmaInput, Use};
use crate::registers::ALL_LANES;

pub const WARPGROUP_WARPS: usize = 4;

#[derive(Default)]
pub struct Warpgroup {
    /// How many products it has done.
    done: usize,
    /// Those that at least one warp has issued, oldest first.
    pending: VecDeque<Product>,
}

struct Product {
    site: Site,
    operands: Operands,
    issuing_warps: usize,
}

/// What one warp knows of its products.
#[derive(Default)]
pub struct IssuedProducts {
    /// How many it has waited for, or is now waiting for.
    awaited: usize,
    /// The instructions of the others, oldest first.
    in_flight: VecDeque<usize>,
    /// How many had been issued at each commit.
    groups: VecDeque<usize>,
    /// For each row, how many had been issued after the last one that uses it.
    busy_until: Vec<usize>,
}

impl IssuedProducts {
    pub fn reset(&mut self, rows: usize) {
        self.busy_until.clear();
        self.busy_until.resize(rows, 0);
        self.awaited = 0;
        self.in_flight.clear();
        self.groups.clear();
    }

    #[inline(always)]
    pub fn hold_any(&self, uses: &[Use]) -> bool {
        !self.in_flight.is_empty()
            && uses.iter().any(|used| self.busy_until[used.row.index()] > self.awaited)
    }

    fn issue(&mut self, pc: usize, mma: &Mma) {
        self.in_flight.push_back(pc);
        let issued = self.issued();
        for row in mma.accumulators.iter().chain(mma.a_registers()) {
            self.busy_until[row.index()] = issued;
        }
    }

    pub fn commit(&mut self) {
        self.groups.push_back(self.issued());
    }

    pub fn await_all_but(&mut self, pending_groups: usize) {
        let complete = self.groups.len().saturating_sub(pending_groups);
        if let Some(awaited) = self.groups.drain(..complete).next_back() {
            self.in_flight.drain(..awaited - self.awaited);
            self.awaited = awaited;
        }
    }

    fn issued(&self) -> usize {
        self.awaited + self.in_flight.len()
    }
}

impl Cluster<'_> {
    pub(super) fn issue_product(&mut self, site: Site, mma: &Mma) -> Result<()> {
        let operands = Operands {
            a_descriptor: match mma.a {
                MmaInput::Shared(a) => self.uniform(site, a.descriptor, "descriptor of A")?,
                MmaInput::Registers(_) => 0,
            },
            b_descriptor: self.uniform(site, mma.b.descriptor, "descriptor of B")?,
            accumulate: self.uniform(site, mma.accumulate, "scale of D")?,
        };
        let warp = &mut self.warps[site.warp];
        let group = self.blocks[warp.block].warpgroups.get_mut(warp.index / WARPGROUP_WARPS);
        let Some(group) = group.filter(|_| site.lanes == ALL_LANES) else {
            return site.fault("a wgmma needs all 128 threads of a warpgroup");
        };
        match group.pending.get_mut(warp.products.issued() - group.done) {
            None => group.pending.push_back(Product { site, operands, issuing_warps: 1 }),
            Some(first) if (first.site.pc, first.operands) == (site.pc, operands) => {
                first.issuing_warps += 1;
            }
            Some(&mut Product { site: other, .. }) => {
                let other = self.describe(other);
                return site.fault(format!("divergent warpgroup: {other} issued another wgmma"));
            }
        }
        warp.products.issue(site.pc, mma);
        if self.habits.products == Timing::Earliest {
            self.finish_product(site.warp)?;
        }
        Ok(())
    }

    /// Does the oldest product of a warp's warpgroup if all four have issued it, and says whether.
    pub(super) fn finish_product(&mut self, warp: usize) -> Result<bool> {
        let (block, index) = (self.warps[warp].block, self.warps[warp].index);
        let Some(group) = self.blocks[block].warpgroups.get_mut(index / WARPGROUP_WARPS) else {
            return Ok(false);
        };
        let Some(&Product { site, operands, issuing_warps: WARPGROUP_WARPS }) =
            group.pending.front()
        else {
            return Ok(false);
        };
        group.pending.pop_front();
        group.done += 1;
        let warps = &mut self.warps[warp - index % WARPGROUP_WARPS..][..WARPGROUP_WARPS];
        if let Some(mma) = self.program.instructions[site.pc].as_mma() {
            site.blame(self.gemm.run(mma, operands, &self.memory.shared[block], warps))?;
        }
        Ok(true)
    }

    pub(super) fn awaited_products_are_done(&self, warp: usize) -> bool {
        let warp = &self.warps[warp];
        let group = self.blocks[warp.block].warpgroups.get(warp.index / WARPGROUP_WARPS);
        group.map_or(0, |group| group.done) >= warp.products.awaited
    }

    /// Reading A while a product reads it too does no harm. Any other use does.
    pub(super) fn require_not_in_flight(&self, site: Site, uses: &[Use]) -> Result<()> {
        for &pc in &self.warps[site.warp].products.in_flight {
            let Some(mma) = self.program.instructions[pc].as_mma() else { continue };
            for used in uses {
                let what = match used.written {
                    true if mma.accumulators.contains(&used.row) => "accumulator written",
                    false if mma.accumulators.contains(&used.row) => "accumulator read",
                    true if mma.a_registers().contains(&used.row) => "register of A written",
                    _ => continue,
                };
                let line = self.line(pc);
                return site.fault(format!("{what} before the wait for the wgmma on line {line}"));
            }
        }
        Ok(())
    }
}
