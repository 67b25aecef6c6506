//! A matrix in shared memory.
//!
//! A tile is a run of *panels*, each 128 bytes wide and as tall as the tile. Within a row of a panel the
//! 16-byte *vectors* are swizzled by the row number, which spreads them over the banks. A tile of 64-byte
//! rows has one panel of that width, with two rows to each step of the swizzle.

use core::marker::PhantomData;

use fmha_abi::PANEL_BYTES;

use crate::arch::descriptor::Descriptor;

/// Bytes in a vector: the most that a thread moves at once.
pub const VECTOR_BYTES: u32 = 16;

/// The bytes of a row that one MMA consumes, whatever their type.
pub const STEP_BYTES: u32 = 32;

/// What a tile holds, and its size.
pub trait Shape {
    /// Its height, a multiple of 8.
    const ROWS: u32;
    /// Its width: whole panels, or half of one.
    const ROW_BYTES: u32;

    /// Its size.
    const BYTES: u32 = Self::ROWS * Self::ROW_BYTES;
    /// The width of one of its panels.
    const PANEL_ROW_BYTES: u32 =
        if Self::ROW_BYTES < PANEL_BYTES { Self::ROW_BYTES } else { PANEL_BYTES };
    /// How many panels it has.
    const PANELS: u32 = Self::ROW_BYTES / Self::PANEL_ROW_BYTES;
    /// From one panel to the next.
    const PANEL_STRIDE: u32 = Self::ROWS * Self::PANEL_ROW_BYTES;

    /// Where a byte really lies, in a tile at `start`.
    fn swizzled(start: u32, row: u32, byte: u32) -> u32 {
        let phase = row % 8 / (PANEL_BYTES / Self::PANEL_ROW_BYTES);
        start
            + row * Self::PANEL_ROW_BYTES
            + ((byte % PANEL_BYTES) ^ (phase * VECTOR_BYTES))
            + byte / PANEL_BYTES * Self::PANEL_STRIDE
    }
}

/// The right to use a tile: to read it through `&`, and to write it through `&mut`. It cannot be copied,
/// and only a pipeline's stage lends one.
#[repr(transparent)]
pub struct SharedTile<S> {
    address: u32,
    shape: PhantomData<S>,
}

impl<S: Shape> SharedTile<S> {
    /// # Safety
    /// `address` is aligned to 1024, and starts `S::BYTES` of shared memory. Nothing writes there while the
    /// tile is borrowed, and nothing else reads there while it is borrowed mutably.
    pub unsafe fn at(address: u32) -> Self {
        Self { address, shape: PhantomData }
    }

    /// The same memory as a tile of another shape, which is no larger.
    pub fn reshape<T: Shape>(&self) -> &SharedTile<T> {
        const { assert!(T::BYTES <= S::BYTES) };
        // SAFETY: both are only an address.
        unsafe { &*core::ptr::from_ref(self).cast() }
    }

    /// Likewise, for writing.
    pub fn reshape_mut<T: Shape>(&mut self) -> &mut SharedTile<T> {
        const { assert!(T::BYTES <= S::BYTES) };
        // SAFETY: as in `reshape`.
        unsafe { &mut *core::ptr::from_mut(self).cast() }
    }

    /// Its start.
    pub fn address(&self) -> u32 {
        self.address
    }

    /// The offset of a byte before swizzling, which is how TMA and descriptors name places.
    pub fn offset(&self, row: u32, byte: u32) -> u32 {
        byte / PANEL_BYTES * S::PANEL_STRIDE + row * S::PANEL_ROW_BYTES + byte % PANEL_BYTES
    }

    /// The tensor cores' name for the operand whose corner is there.
    pub fn descriptor(&self, row: u32, byte: u32) -> Descriptor {
        Descriptor::new(self.address, S::PANEL_STRIDE).offset(self.offset(row, byte))
    }

    /// Where a byte really lies.
    pub fn swizzled(&self, row: u32, byte: u32) -> u32 {
        S::swizzled(self.address, row, byte)
    }
}
