//! Tensor maps: how TMA sees a tensor in global memory.

use bytemuck::{Pod, Zeroable};

use crate::DevicePtr;

/// An encoded `CUtensorMap`, opaque to all but the driver that made it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct TensorMap(pub [u64; 16]);

impl TensorMap {
    /// Undoes a fault of the driver that encoded it from `spec`, on a GPU of this `capability`.
    ///
    /// On Blackwell, bit 85 is only for tensors of 128 KiB or more. Drivers also set it for smaller ones
    /// that have gaps, and TMA then makes an illegal access now and again. NVIDIA's release notes for driver
    /// 595.71.05 say to clear it. They name no driver with a fix, and clearing a clear bit does no harm.
    pub(crate) fn mended(mut self, spec: &TensorMapSpec, capability: (u32, u32)) -> Self {
        let axes = spec.extents[1..spec.rank].iter().zip(spec.strides);
        let last_row: u128 =
            axes.map(|(&extent, stride)| u128::from(extent - 1) * u128::from(stride)).sum();
        let bytes = last_row + u128::from(spec.extents[0] * u64::from(spec.element_bytes));
        if capability.0 >= 10 && bytes < 128 << 10 {
            self.0[1] &= !(1 << (85 - 64));
        }
        self
    }
}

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bit_85_is_cleared_only_for_a_small_tensor_on_blackwell() {
        let cleared = |rows, capability| {
            let spec = TensorMapSpec {
                address: 0,
                element_bytes: 2,
                rank: 2,
                extents: [64, rows, 1, 1, 1],
                strides: [1024, 0, 0, 0],
                box_extents: [64, 8, 1, 1, 1],
                swizzle: Swizzle::Bytes128,
            };
            TensorMap([u64::MAX; 16]).mended(&spec, capability).0.map(|word| !word)
        };
        let bit_85 = std::array::from_fn(|word| u64::from(word == 1) << 21);
        assert_eq!(cleared(128, (10, 0)), bit_85);
        assert_eq!(cleared(129, (10, 0)), [0; 16]);
        assert_eq!(cleared(128, (9, 0)), [0; 16]);
    }
}
