//! Partial rows in shared memory. In a cluster, each CTA combines some of the rows, and the others
//! send it their parts.

use core::array;

use fmha_abi::partial_row_bytes;

use super::partial::{Layout, Partial};
use crate::arch::cluster::{self, Peer};
use crate::arch::mbarrier::Barrier;
use crate::arch::{cta, shared};
use crate::attention::softmax::RowStats;
use crate::scheduler::GridPlace;

/// The shared memory that combining owns.
pub struct CombineStorage {
    warp_partials: u32,
    cluster_partials: u32,
    /// Ends a phase when every CTA of the cluster has room for the others' parts.
    all_open: Barrier,
    /// Ends a phase when this one has all its parts.
    full: Barrier,
}

impl CombineStorage {
    /// # Safety
    /// There is room at the two addresses for the rows of the CTA's warps, and of the cluster's CTAs.
    pub unsafe fn new(
        [warp_partials, cluster_partials]: [u32; 2],
        [all_open, full]: [Barrier; 2],
    ) -> Self {
        Self { warp_partials, cluster_partials, all_open, full }
    }

    pub(super) fn warp_partials(&self) -> u32 {
        self.warp_partials
    }
}

/// A partial row in shared memory.
#[derive(Clone, Copy)]
pub(super) struct SharedRow {
    layout: Layout,
    address: u32,
}

impl SharedRow {
    /// Row `index` of those at `address`.
    ///
    /// # Safety
    /// There is such a row, each vector has one writer, and barriers keep writers and readers apart.
    pub unsafe fn new(layout: Layout, address: u32, index: u32) -> Self {
        Self { layout, address: address + index * partial_row_bytes(layout.dim) }
    }

    /// Stores the vectors from `first` on. The stats go with vector 0.
    pub fn write<const N: usize>(self, first: u32, partial: &Partial<N>) {
        // SAFETY: see `new`.
        self.store(first, partial, |to, vector| unsafe { shared::store_f32x4(to, vector) });
    }

    /// Loads the vectors from `first` on, and the stats.
    pub fn read<const N: usize>(self, first: u32) -> Partial<N> {
        // SAFETY: see `new`.
        let load = |address| unsafe { shared::load_f32x4(address) };
        let [max, sum, ..] = load(self.address + self.layout.stats());
        Partial {
            o: array::from_fn(|step| load(self.vector(first, step))),
            stats: RowStats { max, sum },
        }
    }

    fn store<const N: usize>(
        self,
        first: u32,
        partial: &Partial<N>,
        store: impl Fn(u32, [f32; 4]),
    ) {
        for step in 0..N {
            store(self.vector(first, step), partial.o[step]);
        }
        if first == 0 {
            store(
                self.address + self.layout.stats(),
                [partial.stats.max, partial.stats.sum, 0.0, 0.0],
            );
        }
    }

    fn vector(self, first: u32, step: usize) -> u32 {
        let [start, more] = self.layout.vector(first, step);
        self.address + start + more
    }
}

/// For each work tile, the consumers of the whole cluster open their rows, wait until all are open, send,
/// and wait until their own are full.
pub(super) struct ClusterReduction {
    storage: CombineStorage,
    layout: Layout,
    place: GridPlace,
    /// Flips with every work tile.
    phase: u32,
}

impl ClusterReduction {
    /// Sets up the barriers. The cluster must synchronise before they are used.
    pub fn new(storage: CombineStorage, layout: Layout, place: GridPlace) -> Self {
        if place.ranks() > 1 && cta::thread() == cta::WARPGROUP {
            storage.all_open.init(place.ranks());
            storage.full.init(1);
        }
        Self { storage, layout, place, phase: 0 }
    }

    /// Tells the cluster that this CTA has read its parts, and is ready for a work tile with `rows` rows.
    pub fn open(&self, rows: u32) {
        let thread = cta::thread() % cta::WARPGROUP;
        let parts = self.place.own_rows(rows) * (self.place.ranks() - 1);
        self.storage
            .full
            .arrive_expecting_if(thread == 0, parts * partial_row_bytes(self.layout.dim));
        if thread < self.place.ranks() {
            // SAFETY: every CTA of the cluster goes on to `wait_all_open`.
            unsafe { Peer(thread).arrive(self.storage.all_open) };
        }
    }

    /// Waits until it is safe to send.
    pub fn wait_all_open(&self) {
        self.storage.all_open.wait(self.phase);
    }

    /// Sends this CTA's part of one vector of `row` to the CTA that combines the row.
    pub fn send(&self, row: u32, vector: u32, partial: &Partial<1>) {
        let (entry, owner) = (self.row(self.place.rank(), row), Peer(self.place.owner(row)));
        if owner.0 == self.place.rank() {
            entry.write(vector, partial);
        } else {
            let full = owner.map(self.storage.full.address());
            // SAFETY: the owner's rows are open, and have an entry for this rank.
            let send = |to, values| unsafe { cluster::send_f32x4(to, values, full) };
            SharedRow { address: owner.map(entry.address), ..entry }.store(vector, partial, send);
        }
    }

    /// Waits for the other CTAs' parts.
    pub fn wait_full(&mut self) {
        self.storage.full.wait(self.phase);
        self.phase ^= 1;
    }

    /// Where the owner of `row` keeps the part from CTA `rank`.
    pub fn row(&self, rank: u32, row: u32) -> SharedRow {
        let index = row - self.place.owner(row) + rank;
        // SAFETY: the host made room for the work tile's rows, rounded up to a multiple of the ranks.
        unsafe { SharedRow::new(self.layout, self.storage.cluster_partials, index) }
    }
}
