//! Where the blocks of a cluster meet. Each joins some of the rows, and the others send it theirs.

use super::partial::{Layout, QUARTET_BYTES};
use crate::attention::fragment::{self, Fragment, QUAD};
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
        place: Place,
        rows: u32,
        sums: &Fragment<STEPS>,
        masses: [Mass; 2],
    ) {
        let (open, filled) = (memory::inboxes_open(), memory::inbox_filled());
        if warp::lane() < place.ranks() {
            // SAFETY: every block of the cluster makes this call, and waits below.
            unsafe { Peer(warp::lane()).arrive(open) };
        }
        if block::thread().is_multiple_of(block::WARPGROUP) {
            let row_bytes = Layout::<STEPS>::MASS + QUARTET_BYTES;
            filled.arrive_expecting(place.own_rows(rows) * place.ranks() * row_bytes);
        }
        open.wait(self.parity);
        for half in 0..2 {
            let row = fragment::row(half);
            if row < rows {
                let owner = Peer(place.owner(row));
                let (to, landed) = (
                    owner.map(address::<STEPS>(place, place.rank, row)),
                    owner.map(filled.address()),
                );
                // SAFETY: the owner has opened its inbox, and keeps this row for this rank.
                unsafe {
                    for step in 0..STEPS {
                        let quartet = step as u32 * QUAD + fragment::place();
                        cluster::send_f32x4(
                            to + quartet * QUARTET_BYTES,
                            sums.quartet(half, step),
                            landed,
                        );
                    }
                    if fragment::place() == 0 {
                        let mass = [masses[half].max, masses[half].sum, 0.0, 0.0];
                        cluster::send_f32x4(to + Layout::<STEPS>::MASS, mass, landed);
                    }
                }
            }
        }
        filled.wait(self.parity);
        self.parity ^= 1;
    }

    /// A quartet of one of this block's rows, and its mass, as block `rank` sent them.
    #[inline(always)]
    pub fn read<const STEPS: usize>(
        &self,
        place: Place,
        rank: u32,
        row: u32,
        quartet: u32,
    ) -> ([f32; 4], Mass) {
        let start = address::<STEPS>(place, rank, row);
        // SAFETY: no one writes here until this block opens its inbox again.
        unsafe {
            let [max, sum] = shared::load_f32x2(start + Layout::<STEPS>::MASS);
            (shared::load_f32x4(start + quartet * QUARTET_BYTES), Mass { max, sum })
        }
    }
}

/// Where the owner of `row` keeps what block `rank` sends of it.
#[inline(always)]
fn address<const STEPS: usize>(place: Place, rank: u32, row: u32) -> u32 {
    memory::query() + (row - place.owner(row) + rank) * Layout::<STEPS>::BYTES
}
