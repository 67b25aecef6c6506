//! Partial results: a row's weighted sums over some of its keys, and their mass.

use core::array;

use fmha_abi::partial_row_bytes;

use crate::attention::fragment::{Fragment, QUAD, STEP_COLUMNS};
use crate::attention::softmax::Mass;
use crate::ptx::math::{fma, max};

/// Bytes in a quartet.
pub const QUARTET_BYTES: u32 = 16;

/// Bytes from a quartet to the one a step on.
pub const STEP_BYTES: u32 = QUAD * QUARTET_BYTES;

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

/// What a thread holds of a partial row.
#[derive(Clone, Copy)]
pub struct Partial<const COUNT: usize> {
    /// Sums that lie a step apart.
    pub quartets: [[f32; 4]; COUNT],
    /// The mass of the whole row.
    pub mass: Mass,
}

impl<const COUNT: usize> Partial<COUNT> {
    const NONE: Self = Self { quartets: [[0.0; 4]; COUNT], mass: Mass::NONE };

    /// One of a thread's two rows, as the tensor cores left it.
    #[inline(always)]
    pub fn of_row(sums: &Fragment<COUNT>, masses: [Mass; 2], half: usize) -> Self {
        Self { quartets: array::from_fn(|step| sums.quartet(half, step)), mass: masses[half] }
    }

    /// Adds up `count` parts, which `read` fetches by their number, `BATCH` at a time.
    #[inline(always)]
    pub fn add_up<const BATCH: usize>(count: u32, read: impl Fn(u32) -> Self) -> Self {
        let (mut total, mut first) = (Self::NONE, 0);
        while first < count {
            let mut parts = [Self::NONE; BATCH];
            for index in 0..BATCH {
                if first + (index as u32) < count {
                    parts[index] = read(first + index as u32);
                }
            }
            let factor =
                total.mass.raise(parts.iter().fold(f32::MIN, |top, part| max(top, part.mass.max)));
            for sum in total.quartets.as_flattened_mut() {
                *sum *= factor;
            }
            for part in &parts {
                let factor = total.mass.relative(part.mass.max);
                total.mass.sum = fma(part.mass.sum, factor, total.mass.sum);
                for (sum, &more) in
                    total.quartets.as_flattened_mut().iter_mut().zip(part.quartets.as_flattened())
                {
                    *sum = fma(more, factor, *sum);
                }
            }
            first += BATCH as u32;
        }
        total
    }
}
