//! The side of a pipeline that reads stages.

use core::marker::PhantomData;
use core::ops::Deref;

use super::{Payload, Pipeline};
use crate::arch::mbarrier::Barrier;
use crate::arch::warp;

/// How a consumer's arrival is ordered after its reads.
pub trait Release {
    /// Arrives once for the warp, if `chosen`.
    fn arrive_if(empty: Barrier, chosen: bool);
}

/// For reads that have ended by the time that the stage is dropped.
pub struct AtOnce;

impl Release for AtOnce {
    fn arrive_if(empty: Barrier, chosen: bool) {
        super::arrive_if(empty, chosen);
    }
}

/// A warp's end for reading stages.
pub struct Consumer<T, R = AtOnce>(pub(super) Pipeline<T>, pub(super) PhantomData<R>);

/// A stage that this warp may read. Dropping it releases it.
pub struct Full<T, R: Release = AtOnce> {
    payload: T,
    empty: Barrier,
    /// Unless this is the stage's last use, it stays held.
    releases: bool,
    release: PhantomData<R>,
}

impl<T: Payload, R: Release> Consumer<T, R> {
    /// Waits until the next stage is full, and takes it.
    pub fn wait(&mut self) -> Full<T, R> {
        // SAFETY: the stage stays full until the guard is dropped.
        let payload = unsafe { T::at(self.peek(|_| self.0.stage_address())) };
        let stage = Full { payload, empty: self.0.empty(), releases: true, release: PhantomData };
        self.0.advance(self.0.step);
        stage
    }

    /// Waits until the next stage is full, and lends it without taking it.
    pub fn peek<U>(&self, with: impl FnOnce(&T) -> U) -> U {
        self.0.full().wait(self.0.phase);
        warp::sync();
        // SAFETY: the stage stays full until this consumer has taken it.
        with(&unsafe { T::at(self.0.stage_address()) })
    }

    /// Passes over `count` stages, at most one lap.
    ///
    /// # Safety
    /// Others release them in this warp's place, and it has seen the lap before end for each.
    pub unsafe fn skip(&mut self, count: u32) {
        self.0.advance(count);
    }
}

impl<T, R: Release> Full<T, R> {
    /// Gives the stage up, and leaves its release to another consumer unless `releases`.
    ///
    /// # Safety
    /// That consumer then releases it in this warp's place, after this call.
    pub unsafe fn release_if(mut self, releases: bool) {
        self.releases &= releases;
    }

    /// Releases the stage without waiting as `R` would.
    ///
    /// # Safety
    /// The warp has not read it.
    #[cfg(feature = "tcgen05")]
    pub unsafe fn release_unread(mut self) {
        AtOnce::arrive_if(self.empty, core::mem::take(&mut self.releases));
    }

    /// Lends the stage `count` times. It is released with the last loan, and no branch is needed for that.
    pub fn lend(mut self, count: u32) -> Loans<T, R> {
        self.releases &= count == 0;
        Loans { stage: self, made: 0, count }
    }
}

impl<T, R: Release> Deref for Full<T, R> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.payload
    }
}

impl<T, R: Release> Drop for Full<T, R> {
    fn drop(&mut self) {
        R::arrive_if(self.empty, self.releases);
    }
}

/// A stage that a loop reads once in each round. See [`Full::lend`].
pub struct Loans<T, R: Release> {
    stage: Full<T, R>,
    made: u32,
    count: u32,
}

impl<T, R: Release> Loans<T, R> {
    /// The number of the next loan, and that loan. It must end before another begins.
    pub fn next(&mut self) -> Option<(u32, Full<&T, R>)> {
        if self.made == self.count {
            return None;
        }
        self.made += 1;
        let Full { ref payload, empty, .. } = self.stage;
        let releases = self.made == self.count;
        Some((self.made - 1, Full { payload, empty, releases, release: PhantomData }))
    }
}
