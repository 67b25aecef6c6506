//! The ring of slots through which K and V tiles pass, in turn, from producers to the consumer.

use fmha_abi::{DecodeParams, Tiling};

use super::memory::{self, WARPS};
use crate::attention::schedule::Piece;
use crate::ptx::mbarrier::Barrier;
use crate::ptx::{block, shared, warp};

/// A place in the ring. Each side walks it with a copy of its own.
#[derive(Clone, Copy)]
pub struct Ring<'a> {
    p: &'a DecodeParams,
    tiling: Tiling,
    slot: u32,
    /// Flips with every lap.
    parity: u32,
    first_lane: bool,
}

/// An empty slot. Its loads must end with one arrival on `filled`.
pub struct Vacancy {
    /// The slot's shared memory.
    pub address: u32,
    /// What the consumer waits on.
    pub filled: Barrier,
}

/// A loaded slot. It goes back to the producers when every consumer warp has dropped it.
pub struct Stage {
    /// The slot's shared memory.
    pub address: u32,
    emptied: Barrier,
    first_lane: bool,
}

impl Drop for Stage {
    #[inline(always)]
    fn drop(&mut self) {
        self.emptied.arrive_if(self.first_lane);
    }
}

impl<'a> Ring<'a> {
    /// Sets up the barriers. The block must synchronise before they are used.
    #[inline(always)]
    pub fn new(p: &'a DecodeParams, tiling: Tiling) -> Self {
        if block::thread() < p.stages {
            memory::slot_filled(block::thread()).init(1);
            memory::slot_emptied(block::thread()).init(WARPS);
        }
        Self { p, tiling, slot: 0, parity: 0, first_lane: warp::lane() == 0 }
    }

    /// Moves on by `slots`, at most one lap.
    #[inline(always)]
    pub fn skip(&mut self, slots: u32) {
        self.slot += slots;
        if self.slot >= self.p.stages {
            self.slot -= self.p.stages;
            self.parity ^= 1;
        }
    }

    /// For a producer warp: waits until its next slot is empty. The warps take slots in turn. With a
    /// slot or more for each, none gets two laps ahead, so one bit of parity is enough.
    #[inline(always)]
    pub fn await_vacancy(&mut self) -> Vacancy {
        memory::slot_emptied(self.slot).wait(self.parity ^ 1);
        let vacancy = Vacancy {
            address: memory::slot(self.p, self.tiling, self.slot),
            filled: memory::slot_filled(self.slot),
        };
        self.skip(WARPS);
        vacancy
    }

    /// Like [`Self::await_stage`], for tile `index` of a piece that the tensor cores read by
    /// themselves. A gathered tile came by ordinary writes, which they see only after a fence.
    #[inline(always)]
    pub fn await_for_tensor_cores(&mut self, piece: &Piece, index: u32) -> Stage {
        let stage = self.await_stage();
        let whole =
            piece.sequence.visible.covers(piece.sequence.tiles.first_key(index), self.tiling.keys);
        if !whole | (self.p.k.box_keys == 0) | (self.p.v.box_keys == 0) {
            shared::fence_for_async_readers();
        }
        stage
    }

    /// For the consumer: waits until the next slot is loaded.
    #[inline(always)]
    pub fn await_stage(&mut self) -> Stage {
        memory::slot_filled(self.slot).wait(self.parity);
        let stage = Stage {
            address: memory::slot(self.p, self.tiling, self.slot),
            emptied: memory::slot_emptied(self.slot),
            first_lane: self.first_lane,
        };
        self.skip(1);
        stage
    }
}
