//! Faults, and how they are reported.

use super::Cluster;
use super::warp::{Strand, Wait};
use crate::memory::SHARED_START;
use crate::registers::{LANES, Mask, first_lane};

pub type Result<T> = std::result::Result<T, Box<Fault>>;

/// Some lanes of a warp, at one instruction.
#[derive(Clone, Copy)]
pub struct Site {
    pub warp: usize,
    pub lanes: Mask,
    pub pc: usize,
}

pub struct Fault {
    site: Site,
    what: String,
}

impl Site {
    pub fn lane(self, lane: usize) -> Self {
        Self { lanes: 1 << lane, ..self }
    }

    #[cold]
    pub fn fault<T>(self, what: impl Into<String>) -> Result<T> {
        Err(Box::new(Fault { site: self, what: what.into() }))
    }

    /// Makes an error the fault of this site.
    #[inline(always)]
    pub fn blame<T>(self, result: std::result::Result<T, String>) -> Result<T> {
        result.or_else(|what| self.fault(what))
    }
}

impl Cluster<'_> {
    pub(super) fn report(&self, fault: &Fault) -> String {
        format!("{}, {}: {}", self.program.name, self.describe(fault.site), fault.what)
    }

    pub(super) fn describe(&self, site: Site) -> String {
        let warp = &self.warps[site.warp];
        let block = self.index * self.launch.cluster + warp.block as u32;
        let thread = warp.index * LANES + first_lane(site.lanes);
        format!("block {block}, thread {thread}, PTX line {}", self.line(site.pc))
    }

    pub(super) fn line(&self, pc: usize) -> u32 {
        self.program.instructions[pc].line
    }

    /// Reports what every thread is waiting for, or nothing if all have exited.
    pub(super) fn require_all_exited(&self) -> Result<()> {
        let mut stuck = self.warps.iter().enumerate().flat_map(|(warp, state)| {
            state.strands.iter().map(move |&Strand { pc, lanes, wait }| {
                (Site { warp, lanes, pc: pc - usize::from(wait.follows_instruction()) }, wait)
            })
        });
        let Some((first, wait)) = stuck.next() else { return Ok(()) };
        let mut what = format!("deadlock: it waits for {}", self.describe_wait(wait));
        let mut reported = vec![(first.pc, wait)];
        for (site, wait) in stuck {
            if !reported.contains(&(site.pc, wait)) {
                reported.push((site.pc, wait));
                what += &format!("; {} for {}", self.describe(site), self.describe_wait(wait));
            }
        }
        first.fault(what)
    }

    fn describe_wait(&self, wait: Wait) -> String {
        match wait {
            Wait::Nothing => "its turn".into(),
            Wait::Lanes => "the rest of its warp".into(),
            Wait::Barrier { id } => format!("barrier {id}"),
            Wait::ClusterBarrier => "the cluster's barrier".into(),
            Wait::AsyncCopies => "its copies".into(),
            Wait::Products => "the rest of its warpgroup to issue a wgmma".into(),
            Wait::Mbarrier { place, .. } => {
                let lacks = self.memory.mbarrier(place).map_or_else(|why| why, |m| m.to_string());
                format!("the mbarrier at offset {}, short of {lacks}", place.address - SHARED_START)
            }
        }
    }
}
