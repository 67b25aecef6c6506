//! A ring of *stages*, through which some warps hand data to others.
//!
//! Each stage has two mbarriers. Producers wait for *empty*, write, and arrive on *full*. Consumers wait for
//! *full*, read, and arrive on *empty*. The types hold that protocol: the data is reached only through an
//! [`Empty`] or a [`Full`] stage, and giving up the stage makes the arrival.
//!
//! Each warp walks the ring with an end of its own. Its lanes leave each wait together, because one that
//! lagged could miss a phase.

mod consumer;
#[cfg(feature = "wgmma")]
mod ping_pong;
mod producer;

use core::marker::PhantomData;

pub use self::consumer::*;
#[cfg(feature = "wgmma")]
pub use self::ping_pong::PingPong;
pub use self::producer::*;
use crate::arch::mbarrier::Barrier;
use crate::arch::{IS_HOPPER_OR_LATER, warp};
use crate::tile::{Shape, SharedTile};

/// The lanes that arrive for a warp. One would do, after a `warp::sync`. But compute-sanitizer's race checker
/// follows only the threads that arrive, and the kernels without TMA are held to it.
const ARRIVING_LANES: u32 = if IS_HOPPER_OR_LATER { 1 } else { warp::LANES };

/// Makes this warp's arrival, if `chosen`.
fn arrive_if(barrier: Barrier, chosen: bool) {
    barrier.arrive_if((ARRIVING_LANES > 1 || warp::elect()) & chosen);
}

/// The right to use what a stage holds.
pub trait Payload {
    /// # Safety
    /// The stage at `address` is held for as long as the result lives.
    unsafe fn at(address: u32) -> Self;
}

impl<S: Shape> Payload for SharedTile<S> {
    unsafe fn at(address: u32) -> Self {
        // SAFETY: a pipeline of tiles has aligned stages, and the guard lends the tile only as its side may.
        unsafe { Self::at(address) }
    }
}

/// Where a pipeline of `T` lies, and a place in it.
pub struct Pipeline<T> {
    barriers: Barrier,
    address: u32,
    stride: u32,
    stages: u32,
    stage: u32,
    /// Flips with every lap.
    phase: u32,
    /// From one of this warp's stages to the next.
    step: u32,
    payload: PhantomData<T>,
}

impl<T: Payload> Pipeline<T> {
    /// # Safety
    /// The pipeline owns two `barriers` for each of its `stages`, and room for a `T` every `stride` from
    /// `address` on.
    pub unsafe fn new(barriers: Barrier, address: u32, stride: u32, stages: u32) -> Self {
        Self {
            barriers,
            address,
            stride,
            stages,
            stage: 0,
            phase: 0,
            step: 1,
            payload: PhantomData,
        }
    }

    /// The same for number `turn` of `count` who take its stages in turn, and pass over the others'.
    pub fn in_turns(self, turn: u32, count: u32) -> Self {
        Self { stage: turn, step: count, ..self }
    }

    /// Sets up the barriers, for so many warps that fill each stage and that free it.
    ///
    /// # Safety
    /// One warp calls this once, and the CTA synchronises before any other use.
    pub unsafe fn init(self, producers: u32, consumers: u32) {
        let own = Self { stage: warp::lane(), ..self };
        if own.stage < own.stages {
            own.full().init(producers * ARRIVING_LANES);
            own.empty().init(consumers * ARRIVING_LANES);
        }
    }

    /// This warp's end for filling stages.
    ///
    /// # Safety
    /// The warp takes it once, and [`Self::init`] has counted it.
    pub unsafe fn producer(self) -> Producer<T> {
        Producer(self)
    }

    /// This warp's end for reading them.
    ///
    /// # Safety
    /// Likewise, and `R` waits for every way in which the warp reads.
    pub unsafe fn consumer<R: Release>(self) -> Consumer<T, R> {
        Consumer(self, PhantomData)
    }

    /// What its first stage holds, for a kernel that has no other and needs no mbarriers.
    ///
    /// # Safety
    /// The CTA's own barrier parts the writes there from the reads.
    #[cfg(feature = "sm80")]
    pub unsafe fn only_stage(self) -> T {
        // SAFETY: the caller's promise.
        unsafe { T::at(self.address) }
    }

    /// The number of the stage at `address`.
    #[cfg(feature = "tma")]
    pub fn number_of(&self, address: u32) -> u32 {
        (address - self.address) / self.stride
    }

    /// Moves on by `stages`, at most one lap.
    fn advance(&mut self, stages: u32) {
        self.stage += stages;
        if self.stage >= self.stages {
            self.stage -= self.stages;
            self.phase ^= 1;
        }
    }

    fn stage_address(&self) -> u32 {
        self.address + self.stage * self.stride
    }

    fn full(&self) -> Barrier {
        // SAFETY: the pipeline has two barriers for each stage.
        unsafe { self.barriers.add(2 * self.stage) }
    }

    fn empty(&self) -> Barrier {
        // SAFETY: as in `full`.
        unsafe { self.barriers.add(2 * self.stage + 1) }
    }
}
