//! Blackwell's tensor-core instructions, decoded.

use super::Address;
use crate::registers::{Registers, Row};

/// What each thread does by itself.
pub enum ThreadTensorWork {
    Mma(TensorMma),
    /// With a mask of `ranks`, it arrives at the same place in each of those blocks.
    Commit {
        mbarrier: Address,
        ranks: Option<Row>,
    },
    FenceBeforeSync,
    FenceAfterSync,
}

/// What a whole warp does together.
pub enum WarpTensorWork {
    Allocate { result: Address, columns: Row },
    RelinquishPermit,
    Free { address: Row, columns: Row },
    Load(TensorTransfer),
    Store(TensorTransfer),
    WaitForLoads,
    WaitForStores,
}

/// An address in tensor memory: the lane in its upper half, and the column in its lower.
#[derive(Clone, Copy)]
pub struct TensorAddress {
    pub base: Row,
    pub offset: u32,
}

impl TensorAddress {
    pub fn in_lane(self, registers: &Registers, lane: usize) -> u32 {
        registers.words(self.base)[lane].wrapping_add(self.offset)
    }
}

/// A `tcgen05.mma`. Its shape and types are in a register, the instruction descriptor.
pub struct TensorMma {
    pub d: TensorAddress,
    pub a: TensorMmaInput,
    pub b_descriptor: Row,
    pub instruction_descriptor: Row,
    pub accumulate: Row,
}

pub enum TensorMmaInput {
    Tensor(TensorAddress),
    Shared { descriptor: Row },
}

/// A `tcgen05.ld` or `tcgen05.st`.
pub struct TensorTransfer {
    pub address: TensorAddress,
    pub shape: Shape,
    pub registers: Vec<Row>,
}

/// How a transfer deals words out to threads. A name gives the lanes, and the bits from each.
#[derive(Clone, Copy)]
pub enum Shape {
    Lanes32Bits32,
    /// The upper half of the warp is `split` columns to the right of the lower.
    Lanes16Bits32Twice {
        split: usize,
    },
    Lanes16Bits128,
    Lanes16Bits256,
}

impl Shape {
    pub fn lanes(self) -> usize {
        if let Self::Lanes32Bits32 = self { 32 } else { 16 }
    }

    /// How many registers of each thread go with one repeat of the shape.
    pub fn registers(self) -> usize {
        match self {
            Self::Lanes32Bits32 | Self::Lanes16Bits32Twice { .. } => 1,
            Self::Lanes16Bits128 => 2,
            Self::Lanes16Bits256 => 4,
        }
    }

    /// The lane and column of a thread's register, counted from the address.
    #[inline(always)]
    pub fn position(self, thread: usize, register: usize) -> (usize, usize) {
        let (row, place) = (thread / 4, thread % 4);
        match self {
            Self::Lanes32Bits32 => (thread, register),
            Self::Lanes16Bits32Twice { split } => (thread % 16, thread / 16 * split + register),
            Self::Lanes16Bits128 => (row + register % 2 * 8, register / 2 * 4 + place),
            Self::Lanes16Bits256 => {
                (row + register / 2 % 2 * 8, register / 4 * 8 + place * 2 + register % 2)
            }
        }
    }
}
