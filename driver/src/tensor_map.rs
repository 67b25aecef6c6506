//! Tensor maps: how TMA sees a tensor in global memory.

use bytemuck::{Pod, Zeroable};

use crate::DevicePtr;

/// An encoded `CUtensorMap`, opaque to all but the driver that made it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct TensorMap(pub [u64; 16]);

/// How TMA permutes 16-byte chunks in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    /// Rows are stored as they come.
    None,
    /// Within 32-byte rows.
    Bytes32,
    /// Within 64-byte rows.
    Bytes64,
    /// Within 128-byte rows.
    Bytes128,
}

/// The arguments of `cuTensorMapEncodeTiled`. Axes run from the innermost out, and elements outside
/// the tensor read as zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorMapSpec {
    /// The first element.
    pub address: DevicePtr,
    /// 1, 2 or 4. TMA only copies, so the type does not matter.
    pub element_bytes: u32,
    /// How many axes are in use, 1 to 5.
    pub rank: usize,
    /// The length of each axis, in elements.
    pub extents: [u64; 5],
    /// The stride of each axis after the first, in bytes.
    pub strides: [u64; 4],
    /// The extents of what one instruction copies.
    pub box_extents: [u32; 5],
    /// The layout of a box in shared memory.
    pub swizzle: Swizzle,
}
