//! Keeps the two CTAs of a pair in step.
//!
//! The first, the *leader*, issues every MMA for both. The other's MMA warp runs the same loop on its own
//! pipelines, and where the leader would issue, it only says that its half is ready.
//!
//! No thread reads the other CTA's memory: each CTA's writes are fenced for its own tensor cores before that.

use core::marker::PhantomData;

use crate::arch::cluster::{self, Peer};
use crate::arch::mbarrier::Barrier;
use crate::arch::warp;
use crate::kernel::Kernel;
use crate::producer::storage::SharedStorage;

/// The most MMAs that a CTA can be ready for before any is issued: one for each stage of S and of P.
const MOST_AHEAD: u32 = 3;

/// The first of that many spare barriers. One for [`part`] follows them.
const FIRST_BARRIER: u32 = 10;

/// Whether this CTA issues MMAs and commits. One that is in no pair does.
pub fn is_leader<K: Kernel>() -> bool {
    !K::CONFIG.is_pair || cluster::rank_in_pair() == 0
}

/// Sets up the barriers.
///
/// # Safety
/// One warp calls this once, and the cluster synchronises before any other use.
pub unsafe fn init<K: Kernel>(storage: SharedStorage<K>) {
    if warp::lane() <= MOST_AHEAD {
        // SAFETY: these barriers are kept for it.
        unsafe { storage.spare_barrier(FIRST_BARRIER).add(warp::lane()) }.init(1);
    }
}

/// Waits until the other CTA has come here too.
///
/// # Safety
/// One warp of each calls this, once.
pub unsafe fn part<K: Kernel>(storage: SharedStorage<K>) {
    let barrier = storage.spare_barrier(FIRST_BARRIER + MOST_AHEAD);
    // SAFETY: the other waits for this arrival, below.
    unsafe { Peer(cluster::rank_in_pair() ^ 1).arrive_once_if(true, barrier) };
    barrier.wait(0);
    warp::sync();
}

/// An MMA warp's place in the ring of barriers at which the leader hears from the other.
pub struct Rendezvous<K> {
    barriers: Barrier,
    place: u32,
    phase: u32,
    kernel: PhantomData<K>,
}

impl<K: Kernel> Rendezvous<K> {
    /// # Safety
    /// Only the MMA warp calls this, and once. Both of a pair then [meet](Self::meet) before the same MMAs.
    pub unsafe fn new(storage: SharedStorage<K>) -> Self {
        Self {
            barriers: storage.spare_barrier(FIRST_BARRIER),
            place: 0,
            phase: 0,
            kernel: PhantomData,
        }
    }

    /// Says that this CTA is ready for the next MMAs. The leader returns once both are.
    pub fn meet(&mut self) {
        if !K::CONFIG.is_pair {
            return;
        }
        // SAFETY: the place is in the ring.
        let barrier = unsafe { self.barriers.add(self.place) };
        if is_leader::<K>() {
            barrier.wait(self.phase);
            warp::sync();
        } else {
            // SAFETY: the leader waits for it, as above.
            unsafe { Peer(0).arrive_once_if(true, barrier) };
        }
        self.place += 1;
        if self.place == MOST_AHEAD {
            (self.place, self.phase) = (0, self.phase ^ 1);
        }
    }
}
