//! The mbarrier instructions.

use super::Cluster;
use super::fault::{Result, Site};
use super::tcgen05::Channel;
use super::warp::Wait;
use crate::memory::{Mbarrier, SharedPlace};
use crate::program::{Address, MbarrierAction};
use crate::registers::{LANES, Row, first_lane, lanes_of};

impl Cluster<'_> {
    pub(super) fn mbarrier(
        &mut self,
        site: Site,
        address: Address,
        action: MbarrierAction,
    ) -> Result<()> {
        for lane in lanes_of(site.lanes) {
            let site = site.lane(lane);
            let place = self.shared_place(site, address, Mbarrier::BYTES)?;
            let warp = &self.warps[site.warp];
            let arrives = matches!(action, MbarrierAction::Update { count, .. }
                if warp.registers.words(count)[lane] != 0);
            // Only blocks that share their MMAs need news of each other's tensor memory.
            if arrives && self.group_of(place.block) == self.group_of(warp.block) {
                self.tell(site.warp, site.blame(self.current_phase(place))?);
            }
            let operand = |row| self.warps[site.warp].registers.words(row)[lane];
            site.blame(match action {
                MbarrierAction::Init { count } => Mbarrier::new(operand(count))
                    .and_then(|mbarrier| self.memory.set_mbarrier(place, &mbarrier)),
                MbarrierAction::Invalidate => self.memory.invalidate_mbarrier(place),
                MbarrierAction::Update { bytes, count } => {
                    self.memory.update_mbarrier(place, operand(count).into(), operand(bytes).into())
                }
            })?;
        }
        Ok(())
    }

    pub(super) fn current_phase(&self, place: SharedPlace) -> std::result::Result<Channel, String> {
        let parity = self.memory.mbarrier(place)?.parity();
        Ok(Channel::Mbarrier { place, parity })
    }

    /// `try_wait` may block for as long as it likes, so here it never has to be tried again. One that
    /// `polls` fails at random while the phase lasts, and otherwise counts as made just after its end.
    pub(super) fn wait_for_mbarrier(
        &mut self,
        site: Site,
        address: Address,
        parity: Row,
        done: Row,
        polls: bool,
    ) -> Result<()> {
        let registers = &self.warps[site.warp].registers;
        let together = address.is_uniform(registers, site.lanes)
            && registers.uniform::<u32>(parity, site.lanes).is_some();
        let mut rest = site.lanes;
        while rest != 0 {
            let leader = first_lane(rest);
            let site = if together { site } else { site.lane(leader) };
            let parity = self.warps[site.warp].registers.words(parity)[leader];
            let place = self.shared_place(site, address, Mbarrier::BYTES)?;
            let has_ended = site.blame(self.memory.mbarrier(place))?.has_completed(parity);
            if place.block != self.warps[site.warp].block {
                return site.fault("a thread cannot wait for an mbarrier in another block");
            }
            let fails = polls && !has_ended && self.random.one_in(2);
            self.warps[site.warp].registers.write(done, [!fails; LANES], site.lanes);
            self.go_on(site, if fails { Wait::Nothing } else { Wait::Mbarrier { place, parity } });
            rest &= !site.lanes;
        }
        Ok(())
    }

    /// Where a shared address points in the first lane of `site`.
    #[inline(always)]
    pub(super) fn shared_place(
        &self,
        site: Site,
        address: Address,
        alignment: usize,
    ) -> Result<SharedPlace> {
        let warp = &self.warps[site.warp];
        let value = address.in_lane(&warp.registers, first_lane(site.lanes));
        site.blame(self.memory.locate_shared(warp.block, address.space, value, alignment))
    }
}
