//! What a block may do, and what it sees, while the kernel ahead of it may still be running.

use fmha_driver::Pdl;

use super::Cluster;
use super::fault::{Result, Site};
use crate::memory::Place;
use crate::random::Random;

/// Flipping these bits of a length or an index mostly gives another that looks valid.
const LOW_BITS: usize = 0xff;

/// The seed of what one load instruction sees, if that is out of date.
#[derive(Clone, Copy)]
pub struct Staleness(Option<u64>);

impl Staleness {
    /// What is loaded from `place`, which will hold `value` when the kernel ahead has ended: that
    /// value, one near it, or any. Lanes that load from one place agree.
    #[inline(always)]
    pub fn blur(self, place: Place, value: u64) -> u64 {
        let (Some(seed), Place::Global(address)) = (self.0, place) else { return value };
        let mut random = Random::new(seed ^ address);
        let most_flipped = [0, LOW_BITS, u32::MAX as usize][random.below(3)];
        value ^ random.below(most_flipped) as u64
    }
}

impl Cluster<'_> {
    #[inline(always)]
    pub(super) fn staleness(&mut self, site: Site) -> Staleness {
        let stale = self.habits.loads_stale && self.prior_grid_may_run(site);
        Staleness(stale.then(|| self.random.below(usize::MAX) as u64))
    }

    #[inline(always)]
    pub(super) fn require_prior_grid_ended(&self, site: Site) -> Result<()> {
        if self.prior_grid_may_run(site) {
            return site.fault("global memory is used before griddepcontrol.wait");
        }
        Ok(())
    }

    /// What follows this grid waits only for it, so it must outlast the one that it ran beside.
    pub(super) fn require_waited(&self) -> std::result::Result<(), String> {
        let has_waited = self.blocks.iter().all(|block| block.waited_for_prior_grid);
        if self.launch.pdl == Pdl::Independent && !has_waited {
            return Err("a block ended without griddepcontrol.wait".to_owned());
        }
        Ok(())
    }

    #[inline(always)]
    fn prior_grid_may_run(&self, site: Site) -> bool {
        self.launch.pdl == Pdl::Dependent
            && !self.blocks[self.warps[site.warp].block].waited_for_prior_grid
    }
}
