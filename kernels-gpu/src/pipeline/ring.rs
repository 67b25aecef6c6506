//! A ring of slots in shared or tensor memory, through which one role hands things to others.

use core::mem::ManuallyDrop;

use fmha_abi::Tiling;

use crate::ptx::mbarrier::Barrier;
use crate::ptx::{shared, warp};

/// A place in a ring. Each warp walks it with a copy of its own, and its lanes leave each wait
/// together: one that lagged could miss a phase.
#[derive(Clone, Copy)]
pub struct Ring {
    shape: Shape,
    slot: u32,
    /// Flips with every lap.
    parity: u32,
    /// From one of this warp's slots to the next.
    step: u32,
}

/// Where a ring lies.
#[derive(Clone, Copy)]
pub struct Shape {
    /// The first of its barriers, two for each slot.
    pub barriers: Barrier,
    /// The first slot.
    pub address: u32,
    /// From one slot to the next.
    pub slot_size: u32,
    /// How many slots there are.
    pub slots: u32,
}

/// An empty slot. Filling it must end with an arrival on `filled` from each writer.
pub struct Vacancy {
    /// Where the slot lies.
    pub address: u32,
    /// What the readers wait on.
    pub filled: Barrier,
}

/// A filled slot that its reader must free by itself: under a condition, or through the tensor cores.
#[derive(Clone, Copy)]
pub struct Slot {
    /// Where it lies.
    pub address: u32,
    /// It is empty again when every reading warp has arrived here, once.
    pub emptied: Barrier,
}

impl Slot {
    /// Frees it if `chosen`, without a branch.
    #[inline(always)]
    pub fn release_if(self, chosen: bool) {
        self.emptied.arrive_if(warp::elect() & chosen);
    }
}

/// A filled slot that is freed when it is dropped.
pub struct Stage(Slot);

impl Drop for Stage {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.release_if(true);
    }
}

impl Stage {
    /// Where the slot lies.
    #[inline(always)]
    pub fn address(&self) -> u32 {
        self.0.address
    }

    /// Leaves it to the caller to free the slot.
    #[inline(always)]
    pub fn unguarded(self) -> Slot {
        ManuallyDrop::new(self).0
    }
}

impl Vacancy {
    /// Hands the slot over, once what the warp has stored and started to copy is there.
    ///
    /// The tensor cores see such writes only after a fence. Decode leaves that to its consumer, so
    /// that many tiles can be on their way. In prefill the consumers have no time for it.
    #[inline(always)]
    pub fn publish(self, tiling: Tiling) {
        if tiling.is_prefill() {
            shared::await_copies();
            shared::fence_async_proxy();
        } else {
            self.filled.hold_for_copies();
        }
        self.hand_over();
    }

    /// Hands the slot over to readers that see the warp's stores as they are.
    #[inline(always)]
    pub fn hand_over(self) {
        warp::sync();
        self.filled.arrive_if(warp::elect());
    }
}

impl Ring {
    /// The start of a ring.
    #[inline(always)]
    pub fn new(shape: Shape) -> Self {
        Self { shape, slot: 0, parity: 0, step: 1 }
    }

    /// The start for number `turn` of `count` who take its slots in turn, and pass over the others'.
    #[inline(always)]
    pub fn in_turns(self, turn: u32, count: u32) -> Self {
        Self { slot: turn, step: count, ..self }
    }

    /// Sets up the barriers, for so many warps that fill each slot and that read it. One warp calls
    /// this, before the block synchronises.
    #[inline(always)]
    pub fn init(self, writers: u32, readers: u32) {
        let own = Self { slot: warp::lane(), ..self };
        if own.slot < self.shape.slots {
            own.filled().init(writers);
            own.emptied().init(readers);
        }
    }

    /// Moves on by `slots`, at most one lap.
    #[inline(always)]
    pub fn skip(&mut self, slots: u32) {
        self.slot += slots;
        if self.slot >= self.shape.slots {
            self.slot -= self.shape.slots;
            self.parity ^= 1;
        }
    }

    /// For a writer: waits until the next slot is empty.
    #[inline(always)]
    pub fn await_vacancy(&mut self) -> Vacancy {
        let vacancy = self.peek_vacancy();
        self.skip(self.step);
        vacancy
    }

    /// Likewise, but stays at that slot.
    #[inline(always)]
    pub fn peek_vacancy(&self) -> Vacancy {
        self.emptied().wait(self.parity ^ 1);
        warp::sync();
        Vacancy { address: self.address(), filled: self.filled() }
    }

    /// For a reader: waits until the next slot is filled.
    #[inline(always)]
    pub fn await_stage(&mut self) -> Stage {
        let stage = Stage(Slot { address: self.peek_stage(), emptied: self.emptied() });
        self.skip(self.step);
        stage
    }

    /// Likewise, but stays at that slot, and gives its address.
    #[inline(always)]
    pub fn peek_stage(&self) -> u32 {
        self.filled().wait(self.parity);
        warp::sync();
        self.address()
    }

    #[inline(always)]
    fn address(&self) -> u32 {
        self.shape.address + self.slot * self.shape.slot_size
    }

    #[inline(always)]
    fn filled(&self) -> Barrier {
        // SAFETY: the ring has two barriers for each slot.
        unsafe { self.shape.barriers.add(2 * self.slot) }
    }

    #[inline(always)]
    fn emptied(&self) -> Barrier {
        // SAFETY: as in `filled`.
        unsafe { self.shape.barriers.add(2 * self.slot + 1) }
    }
}
