//! Where the warps of a cluster meet. Each block joins some of the rows, and is sent all their parts.

use core::array;

use fmha_abi::Tiling;

use super::partial::{Layout, Partial, QUARTET_BYTES, STEP_BYTES};
use crate::attention::fragment::{self, Fragment};
use crate::attention::schedule::Place;
use crate::attention::softmax::Mass;
use crate::pipeline::memory::{self, WARPS};
use crate::ptx::cluster::{self, Peer};
use crate::ptx::{block, shared, warp};

/// The partial rows that a block is sent. They lie over its Q tile.
pub struct Inbox {
    /// Flips with every piece.
    parity: u32,
}

impl Inbox {
    /// Sets up the barriers. The cluster must synchronise before they are used.
    #[inline(always)]
    pub fn new(place: Place) -> Self {
        if block::thread() == warp::LANES {
            memory::inboxes_open().init(place.ranks() * WARPS);
            memory::inbox_filled().init(1);
        }
        Self { parity: 0 }
    }

    /// Sends the first `rows` rows to the blocks that join them, and waits for this block's own.
    /// The consumers of the whole cluster call this together, when they are done with Q.
    #[inline(always)]
    pub fn exchange<const STEPS: usize>(
        &mut self,
        tiling: Tiling,
        place: Place,
        rows: u32,
        sums: &Fragment<STEPS>,
        masses: [Mass; 2],
    ) {
        if tiling.parts() > 1 && place.ranks() == 1 {
            block::sync_warpgroup();
            // SAFETY: every warp is done with Q, and each has a place of its own.
            send(tiling, place, rows, sums, masses, |_, to, four| unsafe {
                shared::store_f32x4(to, four)
            });
            return block::sync_warpgroup();
        }
        let (open, filled) = (memory::inboxes_open(), memory::inbox_filled());
        if warp::lane() < place.ranks() {
            // SAFETY: every block of the cluster makes this call, and waits below.
            unsafe { Peer(warp::lane()).arrive(open) };
        }
        if block::thread().is_multiple_of(block::WARPGROUP) {
            filled.arrive_expecting(
                place.own_rows(rows) * place.ranks() * tiling.parts() * Layout::<STEPS>::BYTES,
            );
        }
        open.wait(self.parity);
        send(tiling, place, rows, sums, masses, |owner, to, four| {
            // SAFETY: the owner has opened its inbox, and each warp has a place of its own there.
            unsafe { cluster::send_f32x4(owner.map(to), four, owner.map(filled.address())) }
        });
        filled.wait(self.parity);
        self.parity ^= 1;
    }

    /// What `sender` sent of one of this block's rows, from quartet `first` on.
    #[inline(always)]
    pub fn read<const STEPS: usize, const COUNT: usize>(
        &self,
        tiling: Tiling,
        place: Place,
        sender: u32,
        row: u32,
        first: u32,
    ) -> Partial<COUNT> {
        let start = address::<STEPS>(tiling, place, sender, row);
        // SAFETY: no one writes here until this block opens its inbox again.
        let load = |offset| unsafe { shared::load_f32x4(start + offset) };
        let [max, sum, ..] = load(Layout::<STEPS>::MASS);
        let quartets =
            array::from_fn(|step| load(first * QUARTET_BYTES + step as u32 * STEP_BYTES));
        Partial { quartets, mass: Mass { max, sum } }
    }
}

/// Hands this thread's values to `store`, with the block and the address that they belong at.
#[inline(always)]
fn send<const STEPS: usize>(
    tiling: Tiling,
    place: Place,
    rows: u32,
    sums: &Fragment<STEPS>,
    masses: [Mass; 2],
    store: impl Fn(Peer, u32, [f32; 4]),
) {
    let (sender, quartet) =
        (place.rank * tiling.parts() + fragment::part(tiling), fragment::place());
    for half in 0..2 {
        let row = fragment::row(tiling, half);
        if row < rows {
            let (owner, start) =
                (Peer(place.owner(row)), address::<STEPS>(tiling, place, sender, row));
            for step in 0..STEPS {
                store(
                    owner,
                    start + quartet * QUARTET_BYTES + step as u32 * STEP_BYTES,
                    sums.quartet(half, step),
                );
            }
            if quartet == 0 {
                store(
                    owner,
                    start + Layout::<STEPS>::MASS,
                    [masses[half].max, masses[half].sum, 0.0, 0.0],
                );
            }
        }
    }
}

/// Where the owner of `row` keeps what `sender` sends of it.
#[inline(always)]
fn address<const STEPS: usize>(tiling: Tiling, place: Place, sender: u32, row: u32) -> u32 {
    memory::query() + ((row - place.owner(row)) * tiling.parts() + sender) * Layout::<STEPS>::BYTES
}
