//! Partial rows in shared memory. In a cluster, each block joins some of the rows, and the others
//! send it their parts.

use core::array;

use fmha_abi::Params;

use super::partial::{Layout, Partial, QUARTET_BYTES, STEP_BYTES};
use crate::attention::softmax::Mass;
use crate::pipeline::memory;
use crate::ptx::cluster::{self, Peer};
use crate::ptx::{block, shared};
use crate::schedule::Place;

/// A partial row in an inbox. Barriers of the warpgroup keep its writers and readers apart.
#[derive(Clone, Copy)]
pub struct InboxRow {
    layout: Layout,
    address: u32,
}

impl InboxRow {
    /// Entry `index` of the inbox at `address`.
    #[inline(always)]
    pub fn new(layout: Layout, address: u32, index: u32) -> Self {
        Self { layout, address: address + index * layout.bytes() }
    }

    /// Stores the quartets from `first` on. The mass goes with quartet 0.
    #[inline(always)]
    pub fn write<const COUNT: usize>(self, first: u32, partial: &Partial<COUNT>) {
        // SAFETY: the host sized the inbox for every entry, and each quartet has one writer.
        self.store(first, partial, |to, four| unsafe { shared::store_f32x4(to, four) });
    }

    /// Loads the quartets from `first` on, and the mass.
    #[inline(always)]
    pub fn read<const COUNT: usize>(self, first: u32) -> Partial<COUNT> {
        // SAFETY: the host sized the inbox for every entry.
        let load = |offset| unsafe { shared::load_f32x4(self.address + offset) };
        let [max, sum, ..] = load(self.layout.mass());
        let quartets =
            array::from_fn(|step| load(first * QUARTET_BYTES + step as u32 * STEP_BYTES));
        Partial { quartets, mass: Mass { max, sum } }
    }

    #[inline(always)]
    fn store<const COUNT: usize>(
        self,
        first: u32,
        partial: &Partial<COUNT>,
        store: impl Fn(u32, [f32; 4]),
    ) {
        for step in 0..COUNT {
            store(
                self.address + first * QUARTET_BYTES + step as u32 * STEP_BYTES,
                partial.quartets[step],
            );
        }
        if first == 0 {
            store(
                self.address + self.layout.mass(),
                [partial.mass.max, partial.mass.sum, 0.0, 0.0],
            );
        }
    }
}

/// The inbox that other blocks write to. For each piece, the consumers of the whole cluster open it,
/// wait until all are open, send, and wait until their own is filled.
pub struct ClusterInbox {
    layout: Layout,
    place: Place,
    address: u32,
    /// Flips with every piece.
    parity: u32,
}

impl ClusterInbox {
    /// Sets up the barriers. The cluster must synchronise before they are used.
    #[inline(always)]
    pub fn new(p: &Params, layout: Layout, place: Place) -> Self {
        if place.ranks() > 1 && block::thread() == block::WARPGROUP {
            memory::inboxes_open().init(place.ranks());
            memory::inbox_filled().init(1);
        }
        Self { layout, place, address: memory::cluster_inbox(p), parity: 0 }
    }

    /// Tells the cluster that this inbox has been read, and is ready for a piece with `rows` rows.
    #[inline(always)]
    pub fn open(&self, rows: u32) {
        let thread = block::thread() % block::WARPGROUP;
        let parts = self.place.own_rows(rows) * (self.place.ranks() - 1);
        memory::inbox_filled().arrive_expecting_if(thread == 0, parts * self.layout.bytes());
        if thread < self.place.ranks() {
            // SAFETY: every block of the cluster goes on to `await_all_open`.
            unsafe { Peer(thread).arrive(memory::inboxes_open()) };
        }
    }

    /// Waits until it is safe to send.
    #[inline(always)]
    pub fn await_all_open(&self) {
        memory::inboxes_open().wait(self.parity);
    }

    /// Sends this block's part of one quartet of `row` to the block that joins the row.
    #[inline(always)]
    pub fn send(&self, row: u32, quartet: u32, partial: &Partial<1>) {
        let (entry, owner) = (self.row(self.place.rank, row), Peer(self.place.owner(row)));
        if owner.0 == self.place.rank {
            entry.write(quartet, partial);
        } else {
            let landed = owner.map(memory::inbox_filled().address());
            // SAFETY: the owner's inbox is open, and has an entry for this rank.
            let send = |to, four| unsafe { cluster::send_f32x4(to, four, landed) };
            InboxRow { address: owner.map(entry.address), ..entry }.store(quartet, partial, send);
        }
    }

    /// Waits for the other blocks' parts.
    #[inline(always)]
    pub fn await_filled(&mut self) {
        memory::inbox_filled().wait(self.parity);
        self.parity ^= 1;
    }

    /// Where the owner of `row` keeps the part from block `rank`.
    #[inline(always)]
    pub fn row(&self, rank: u32, row: u32) -> InboxRow {
        InboxRow::new(self.layout, self.address, row - self.place.owner(row) + rank)
    }
}
