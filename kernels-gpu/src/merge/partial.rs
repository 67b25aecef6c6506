//! Partial results: a row's weighted sums over some of its keys, and their mass.

use fmha_abi::partial_row_bytes;

use crate::attention::fragment::{QUAD, STEP_COLUMNS};
use crate::attention::softmax::Mass;
use crate::ptx::math::{fma, max};

/// Parts whose loads are in flight together: a merge is bound by latency.
const BATCH: usize = 8;

/// Bytes in a quartet.
pub const QUARTET_BYTES: u32 = 16;

/// How a partial row is stored: its quartets in order, then its mass.
pub struct Layout<const STEPS: usize>;

impl<const STEPS: usize> Layout<STEPS> {
    /// Quartets in a row.
    pub const QUARTETS: u32 = STEPS as u32 * QUAD;
    /// The offset of the mass.
    pub const MASS: u32 = Self::QUARTETS * QUARTET_BYTES;
    /// From one row to the next.
    pub const BYTES: u32 = partial_row_bytes(STEPS as u32 * STEP_COLUMNS);
}

/// Adds up one quartet over `count` parts, which `read` fetches by their number.
#[inline(always)]
pub fn add_up(count: u32, read: impl Fn(u32) -> ([f32; 4], Mass)) -> ([f32; 4], Mass) {
    let (mut sums, mut mass) = ([0.0; 4], Mass::NONE);
    let mut first = 0;
    while first < count {
        let mut parts = [([0.0; 4], Mass::NONE); BATCH];
        for (index, part) in (first..).zip(&mut parts) {
            if index < count {
                *part = read(index);
            }
        }
        let factor = mass.raise(parts.iter().fold(f32::MIN, |top, part| max(top, part.1.max)));
        sums = sums.map(|sum| sum * factor);
        for (part_sums, part_mass) in &parts {
            let factor = mass.relative(part_mass.max);
            mass.sum = fma(part_mass.sum, factor, mass.sum);
            for index in 0..4 {
                sums[index] = fma(part_sums[index], factor, sums[index]);
            }
        }
        first += BATCH as u32;
    }
    (sums, mass)
}
