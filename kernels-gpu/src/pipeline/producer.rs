//! The side of a pipeline that fills stages.

use core::ops::{Deref, DerefMut};

use fmha_abi::Gather;

use super::{Payload, Pipeline};
use crate::arch::mbarrier::Barrier;
use crate::arch::{shared, warp};

/// A warp's end for filling stages.
pub struct Producer<T>(pub(super) Pipeline<T>);

/// A stage that this warp may write.
#[must_use = "its consumers wait until it is committed"]
pub struct Empty<T> {
    payload: T,
    full: Barrier,
}

impl<T: Payload> Producer<T> {
    /// Waits until the next stage is empty, and takes it.
    pub fn acquire(&mut self) -> Empty<T> {
        self.peek(|_| ());
        // SAFETY: as in `peek`.
        let payload = unsafe { T::at(self.0.stage_address()) };
        let stage = Empty { payload, full: self.0.full() };
        self.0.advance(self.0.step);
        stage
    }

    /// Waits until the next stage is empty, and lends it without taking it.
    pub fn peek<R>(&mut self, with: impl FnOnce(&mut T) -> R) -> R {
        self.0.empty().wait(self.0.phase ^ 1);
        warp::sync();
        // SAFETY: the stage stays empty until this producer commits it.
        with(&mut unsafe { T::at(self.0.stage_address()) })
    }
}

impl<T> Empty<T> {
    /// Hands the stage to consumers that see the warp's stores as they are.
    pub fn commit(self) {
        warp::sync();
        super::arrive_if(self.full, true);
    }

    /// Hands it over once the warp's `cp.async` copies are there too.
    pub fn commit_copies(self, gather: Gather) {
        if gather.fences {
            shared::wait_copies();
            shared::fence_async_proxy();
        } else {
            self.full.track_copies();
        }
        self.commit();
    }

    /// Hands it over once TMA has delivered `bytes`, whose copies `start` begins.
    pub fn commit_tma(mut self, bytes: u32, start: impl FnOnce(&mut T, Barrier)) {
        self.full.arrive_expecting_if(warp::elect(), bytes);
        start(&mut self.payload, self.full);
    }

    /// The barrier on which it is handed over.
    #[cfg(feature = "wgmma")]
    pub fn full_barrier(&self) -> Barrier {
        self.full
    }

    /// Hands it over in another way, in which `arrive` has the warp's one arrival made on the full barrier.
    #[cfg(feature = "tcgen05")]
    pub fn commit_by(self, arrive: impl FnOnce(Barrier)) {
        arrive(self.full);
    }
}

impl<T> Deref for Empty<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.payload
    }
}

impl<T> DerefMut for Empty<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.payload
    }
}
