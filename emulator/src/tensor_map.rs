//! The emulator's own encoding of a tensor map, under the limits of `cuTensorMapEncodeTiled`.

use bytemuck::{Pod, Zeroable};
use fmha_driver::{Swizzle, TensorMap, TensorMapSpec};

use crate::limits::{multiple_of, within};
use crate::memory::CHUNK_BYTES;

/// Tells a map from other bytes.
const SIGNATURE: [u8; 16] = *b"fmha tensor map\0";

/// Axes past the rank have an extent and a box of one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tensor {
    signature: [u8; 16],
    pub address: u64,
    pub extents: [u64; 5],
    pub strides: [u64; 4],
    pub box_extents: [u32; 5],
    pub element_bytes: u32,
    pub rank: u32,
    /// The width of the swizzle. One chunk wide is no swizzle.
    pub swizzle_bytes: u32,
}

impl Tensor {
    pub fn encode(spec: &TensorMapSpec) -> Result<TensorMap, String> {
        within("the rank", spec.rank as u64, 1..=5)?;
        let mut tensor = Self {
            signature: SIGNATURE,
            address: spec.address,
            extents: spec.extents,
            strides: spec.strides,
            box_extents: spec.box_extents,
            element_bytes: spec.element_bytes,
            rank: spec.rank as u32,
            swizzle_bytes: match spec.swizzle {
                Swizzle::None => CHUNK_BYTES as u32,
                Swizzle::Bytes32 => 32,
                Swizzle::Bytes64 => 64,
                Swizzle::Bytes128 => 128,
            },
        };
        tensor.extents[spec.rank..].fill(1);
        tensor.box_extents[spec.rank..].fill(1);
        tensor.strides[spec.rank - 1..].fill(0);
        tensor.check()?;
        Ok(bytemuck::cast(tensor))
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, String> {
        bytemuck::try_pod_read_unaligned::<Self>(bytes)
            .ok()
            .filter(|tensor| tensor.signature == SIGNATURE && tensor.check().is_ok())
            .ok_or_else(|| "the tensor map was never encoded".into())
    }

    fn check(&self) -> Result<(), String> {
        let chunk = CHUNK_BYTES as u64;
        if !matches!(self.element_bytes, 1 | 2 | 4) {
            return Err(format!("elements have {} bytes, not 1, 2 or 4", self.element_bytes));
        }
        within("the address", self.address, 1..=(1 << 57) - 1)?;
        multiple_of("the address", self.address, chunk)?;
        for (&extent, &box_extent) in self.extents.iter().zip(&self.box_extents) {
            within("an extent", extent, 1..=1 << 32)?;
            within("a box extent", box_extent.into(), 1..=256)?;
        }
        for &stride in &self.strides {
            within("a stride", stride, 0..=(1 << 40) - 1)?;
            multiple_of("a stride", stride, chunk)?;
        }
        let (row, swizzle) = (self.box_row_bytes() as u64, u64::from(self.swizzle_bytes));
        multiple_of("the width of a box in bytes", row, chunk)?;
        // The driver also allows narrower boxes, but how they are padded is not documented.
        if swizzle != chunk && row != swizzle {
            return Err(format!("a box is {row} bytes wide, but its swizzle is {swizzle}"));
        }
        Ok(())
    }

    pub fn box_row_bytes(&self) -> usize {
        (self.box_extents[0] * self.element_bytes) as usize
    }

    pub fn box_bytes(&self) -> u64 {
        self.box_extents.iter().fold(self.element_bytes.into(), |bytes, &n| bytes * u64::from(n))
    }
}
