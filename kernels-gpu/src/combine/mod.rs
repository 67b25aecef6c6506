//! Combines the partial results of split-KV.
//!
//! There are up to three levels: the warps of a CTA and the CTAs of a cluster meet in shared memory, and the
//! splits of a row block in the workspace. Each level adds in a fixed order, so the result does not depend
//! on who was first.

mod cluster;
pub mod kernel;
mod partial;
pub mod queue;
mod workspace;

use core::marker::PhantomData;

use fmha_abi::is_kept_normalised;

pub use self::cluster::CombineStorage;
use self::cluster::{ClusterReduction, SharedRow};
use self::partial::{Layout, Partial};
use self::workspace::{Partials, WorkspaceRow};
use crate::arch::{self, cta, mbarrier};
use crate::attention::epilogue::write_rows;
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::softmax::RowStats;
use crate::kernel::{Kernel, Params};
use crate::kv::scale::descale;
use crate::scheduler::{GridPlace, SCHEDULER_WARP, WorkTile};
use crate::tile::{self, Fragment, QUAD, STEP};

/// The consumers' way from a work tile's O to the output. Their warpgroups make each call together.
pub struct Combiner<'a, K> {
    params: &'a Params,
    place: GridPlace,
    warp_partials: u32,
    cluster: ClusterReduction,
    kernel: PhantomData<K>,
}

impl<'a, K: Kernel> Combiner<'a, K> {
    const LAYOUT: Layout =
        Layout { dim: K::CONFIG.value_dim, is_normalised: is_kept_normalised(K::CONFIG.value_dim) };
    const GROUPS: u32 = K::CONFIG.consumer_groups;
    const KEY_SPLITS: u32 = K::CONFIG.key_splits();
    /// The CTAs of a pair hold different rows, and so have no results to send each other.
    const IS_PAIR: bool = K::CONFIG.is_pair;

    /// Every `warp` calls this, and it returns when all barriers set up so far can be used. Only the
    /// scheduler warp goes on at once, and catches up before its first message.
    pub fn new(params: &'a Params, storage: CombineStorage, warp: u32) -> Self {
        let (place, warp_partials) = (GridPlace::new::<K>(params), storage.warp_partials());
        let cluster = ClusterReduction::new(storage, Self::LAYOUT, place);
        mbarrier::publish_init();
        if !Self::IS_PAIR && place.ranks() > 1 {
            arch::cluster::arrive();
        }
        cta::sync_but_for(SCHEDULER_WARP, warp, K::CONFIG.threads);
        if !Self::IS_PAIR && place.ranks() > 1 && warp > SCHEDULER_WARP {
            arch::cluster::wait();
        }
        Self { params, place, warp_partials, cluster, kernel: PhantomData }
    }

    /// Gets ready for the other CTAs' parts of a work tile.
    pub fn begin(&self, work: &WorkTile) {
        if !Self::IS_PAIR && self.place.ranks() > 1 {
            self.cluster.open(work.rows().count());
        }
    }

    /// Takes this thread's part of O from `first_column` on. [`Self::finish`] follows the last.
    pub fn add<const STEPS: usize>(
        &self,
        work: &WorkTile,
        first_column: u32,
        mut o: Fragment<STEPS>,
        stats: [RowStats; 2],
    ) {
        descale::<K, _>(self.params, work.rows(), &mut o);
        if Self::is_complete(work) {
            return write_rows::<K, _>(self.params, work.rows(), [0, first_column], &o, stats);
        }
        let first = first_column / STEP * QUAD + tile::quad_lane();
        for r in 0..2 {
            let (row, partial) = (ThreadLayout::<K>::row(r), Partial::of_row(&o, stats, r));
            if row < work.rows().count() && Self::KEY_SPLITS > 1 {
                self.warp_row(row, ThreadLayout::<K>::key_split()).write(first, &partial);
            } else if row < work.rows().count() {
                self.deliver(work, row, first, &partial);
            }
        }
    }

    /// Takes a work tile as far towards the output as it can go without waiting for another cluster.
    pub fn finish(&mut self, work: &WorkTile) {
        if Self::is_complete(work) {
            return;
        }
        cta::sync_warpgroups(Self::GROUPS);
        if Self::KEY_SPLITS > 1 {
            self.combine_warps(work);
            if self.place.ranks() > 1 {
                self.combine_cluster(work);
            }
        }
        let (params, split) = (self.params, work.split());
        if split.count() <= 1
            || params.split_table != 0
            || !workspace::arrives_last(params, Self::GROUPS, self.place, split)
        {
            return;
        }
        // Combining is bound by latency, so it keeps 16 loads in flight, of few splits or of many.
        match split.count() {
            _ if K::CONFIG.slabs() > 1 => self.combine_splits::<8, 2>(work),
            9.. if Self::KEY_SPLITS > 1 => self.combine_splits::<1, 16>(work),
            _ => self.combine_splits::<4, 4>(work),
        }
        // The next work tile may reuse the partials.
        cta::sync_warpgroups(Self::GROUPS);
    }

    /// Whether the warps have whole rows that no one else adds to.
    fn is_complete(work: &WorkTile) -> bool {
        Self::KEY_SPLITS == 1 && work.split().count() <= 1
    }

    fn warp_row(&self, row: u32, key_split: u32) -> SharedRow {
        // SAFETY: the host made room for each row of each warp, and barriers part writes from reads.
        unsafe {
            SharedRow::new(Self::LAYOUT, self.warp_partials, row * Self::KEY_SPLITS + key_split)
        }
    }

    fn combine_warps(&self, work: &WorkTile) {
        if self.place.ranks() > 1 {
            self.cluster.wait_all_open();
        }
        for (row, vector) in Self::tasks::<1>(work.rows().count()) {
            let read = |key_split| self.warp_row(row, key_split).read::<1>(vector);
            let combined = Partial::combine::<4>(Self::KEY_SPLITS, read);
            if self.place.ranks() > 1 {
                self.cluster.send(row, vector, &combined);
            } else {
                self.deliver(work, row, vector, &combined);
            }
        }
        cta::sync_warpgroups(Self::GROUPS);
    }

    fn combine_cluster(&mut self, work: &WorkTile) {
        self.cluster.wait_full();
        for (nth, vector) in Self::tasks::<1>(self.place.own_rows(work.rows().count())) {
            let row = self.place.own_row(nth);
            let read = |rank| self.cluster.row(rank, row).read::<1>(vector);
            self.deliver(work, row, vector, &Partial::combine::<8>(self.place.ranks(), read));
        }
        cta::sync_warpgroups(Self::GROUPS);
    }

    /// Combines the splits of a row block, `N` vectors of `BATCH` at a time.
    fn combine_splits<const N: usize, const BATCH: usize>(&self, work: &WorkTile) {
        let (params, place, split) = (self.params, self.place, work.split());
        let (partials, count) = (Partials::of_stream_k(&params.stream_k, split), split.count());
        let start = place.rank() * K::CONFIG.q_tile_rows;
        let own_rows = match Self::IS_PAIR {
            true => work.rows().count().saturating_sub(start).min(K::CONFIG.q_tile_rows),
            false => place.own_rows(work.rows().count()),
        };
        for (nth, first) in Self::tasks::<N>(own_rows) {
            let row = if Self::IS_PAIR { start + nth } else { place.own_row(nth) };
            // SAFETY: the row is one of the work tile's.
            let whole = unsafe {
                workspace::combine::<K::Element, N, BATCH>(
                    params,
                    Self::LAYOUT,
                    |nth| partials.get(nth),
                    count,
                    [row, first],
                )
            };
            whole.write_output::<K::Element>(params, work.rows().get(params, row), first);
        }
    }

    /// Writes a work tile's result: to the output if it is not a split, and else to the workspace.
    fn deliver<const N: usize>(&self, work: &WorkTile, row: u32, first: u32, partial: &Partial<N>) {
        let (params, split) = (self.params, work.split());
        if Self::KEY_SPLITS == 1 || split.count() > 1 {
            let own = Partials::of_stream_k(&params.stream_k, split).get(split.index());
            // SAFETY: the row is one of the work tile's.
            unsafe { WorkspaceRow::new(params, Self::LAYOUT, own, row) }
                .write::<K::Element, N>(first, partial);
        } else {
            partial.write_output::<K::Element>(params, work.rows().get(params, row), first);
        }
    }

    /// This thread's part of `rows` rows, each a row and the first of `N` vectors a step apart.
    fn tasks<const N: usize>(rows: u32) -> impl Iterator<Item = (u32, u32)> {
        let threads = Self::GROUPS * cta::WARPGROUP;
        let mut next = cta::thread() % threads;
        core::iter::from_fn(move || {
            let (row, first) = Self::LAYOUT.task::<N>(next);
            next += threads;
            (row < rows).then_some((row, first))
        })
    }
}
