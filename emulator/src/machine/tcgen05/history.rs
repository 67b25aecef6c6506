//! The accesses that tensor memory has had, and the check that each new one is ordered after them.

use std::ops::Range;

use super::knowledge::{Event, Kind, Stage};
use crate::machine::Cluster;
use crate::machine::fault::{Result, Site};
use crate::memory::TENSOR_LANES;

/// Every access takes whole bands of this many lanes.
pub const BAND_LANES: usize = 16;
/// The bands of one block.
pub const BLOCK_BANDS: usize = TENSOR_LANES / BAND_LANES;

pub struct Region {
    /// One bit for each band, block after block.
    pub bands: u16,
    pub columns: Range<usize>,
}

impl Region {
    fn overlaps(&self, other: &Self) -> bool {
        self.bands & other.bands != 0 && overlap(&self.columns, &other.columns)
    }

    fn covers(&self, other: &Self) -> bool {
        let (own, others) = (&self.columns, &other.columns);
        other.bands & !self.bands == 0 && own.start <= others.start && others.end <= own.end
    }
}

/// All the bands of one block of a group.
fn bands_of(member: usize) -> u16 {
    ((1 << BLOCK_BANDS) - 1) << (member * BLOCK_BANDS)
}

fn overlap(one: &Range<usize>, other: &Range<usize>) -> bool {
    one.start < other.end && other.start < one.end
}

pub struct Access {
    pub site: Site,
    pub event: Event,
    pub region: Region,
    pub writes: bool,
}

impl Access {
    /// MMAs run in the order of their issue, so they never race each other.
    fn conflicts_with(&self, other: &Self) -> bool {
        let both_mmas = self.event.kind == Kind::Mma && other.event.kind == Kind::Mma;
        (self.writes || other.writes) && !both_mmas && self.region.overlaps(&other.region)
    }

    /// Whether all that is ordered after this access is also ordered after `earlier`.
    fn supersedes(&self, earlier: &Self) -> bool {
        let same_stream =
            (self.event.warp, self.event.kind) == (earlier.event.warp, earlier.event.kind);
        (self.writes || same_stream && !earlier.writes) && self.region.covers(&earlier.region)
    }
}

#[derive(Default)]
pub struct History(Vec<Access>);

impl Cluster<'_> {
    pub(super) fn record_access(&mut self, access: Access) -> Result<()> {
        let site = access.site;
        for (member, memory) in self.tensor_cores(site.warp).0.memory.iter_mut().enumerate() {
            if access.region.bands & bands_of(member) != 0 {
                site.blame(memory.holding(&access.region.columns))?;
            }
        }
        let conflicts = |earlier: &Access| access.conflicts_with(earlier);
        if let Some(what) = self.unordered(site, conflicts, Stage::Ordered) {
            return site.fault(what);
        }
        let History(accesses) = &mut self.tensor_cores(site.warp).0.history;
        accesses.retain(|earlier| !access.supersedes(earlier));
        accesses.push(access);
        Ok(())
    }

    /// For columns that are freed. That is synchronous, so it needs no fences. Both blocks of a pair must
    /// be done with them.
    pub(super) fn forget_accesses(&mut self, site: Site, columns: &Range<usize>) -> Result<()> {
        let within = |earlier: &Access| overlap(&earlier.region.columns, columns);
        if let Some(what) = self.unordered(site, within, Stage::Complete) {
            return site.fault(format!("tensor memory freed while in use: {what}"));
        }
        let own = bands_of(self.member(site.warp));
        self.tensor_cores(site.warp).0.history.0.retain_mut(|earlier| {
            if within(earlier) {
                earlier.region.bands &= !own;
            }
            earlier.region.bands != 0
        });
        Ok(())
    }

    /// Describes the first access that `matters` and, as `site` knows it, is short of a stage.
    fn unordered(
        &self,
        site: Site,
        matters: impl Fn(&Access) -> bool,
        needed: Stage,
    ) -> Option<String> {
        let (group, warp) = self.place_in_group(site.warp);
        let cores = &self.tensor_cores[group];
        let (earlier, stage) = (cores.history.0.iter().filter(|earlier| matters(earlier)))
            .map(|earlier| (earlier, cores.knowledge.stage(warp, earlier.event)))
            .find(|&(_, stage)| stage < needed)?;
        let missing = match (stage, earlier.event.kind) {
            (Stage::Released | Stage::Ordered, _) => "tcgen05.fence::after_thread_sync",
            (_, Kind::Mma) => "wait for a commit",
            (Stage::Complete, _) => "tcgen05.fence::before_thread_sync",
            (Stage::Issued, Kind::Load) => "tcgen05.wait::ld",
            (Stage::Issued, Kind::Store) => "tcgen05.wait::st",
            (Stage::Unheard, _) => "barrier",
        };
        let user = match earlier.event.kind {
            Kind::Load => "load",
            Kind::Store => "store",
            Kind::Mma => "MMA",
        };
        Some(format!(
            "missing {missing}: the {user} of {} may still be using columns {:?}",
            self.describe(earlier.site),
            earlier.region.columns,
        ))
    }
}
