//! Partial results: a row's weighted sums over some of its keys, and their mass.

use core::array;
use core::hint::select_unpredictable;

use fmha_abi::{Params, partial_row_bytes};

use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, QUAD};
use crate::attention::output::Output;
use crate::attention::rows::Row;
use crate::attention::softmax::Mass;
use crate::ptx::math::{fma, max};

/// Bytes in a quartet.
pub const QUARTET_BYTES: u32 = 16;

/// Bytes from a quartet to the one a step on.
pub const STEP_BYTES: u32 = QUAD * QUARTET_BYTES;

/// How a partial row is stored: its quartets in order, then its mass.
#[derive(Clone, Copy)]
pub struct Layout {
    /// Columns in a row.
    pub dim: u32,
}

impl Layout {
    /// Quartets in a row.
    #[inline(always)]
    pub fn quartets(self) -> u32 {
        self.dim / 4
    }

    /// Cuts rows into tasks of `COUNT` quartets a step apart. Gives the row and first quartet of one.
    #[inline(always)]
    pub fn task<const COUNT: usize>(self, number: u32) -> (u32, u32) {
        let per_row = (self.quartets() / COUNT as u32).max(1);
        let within = number % per_row;
        (number / per_row, within / QUAD * QUAD * COUNT as u32 + within % QUAD)
    }

    /// The offset of the mass.
    #[inline(always)]
    pub fn mass(self) -> u32 {
        self.quartets() * QUARTET_BYTES
    }

    /// From one row to the next.
    #[inline(always)]
    pub fn bytes(self) -> u32 {
        partial_row_bytes(self.dim)
    }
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

    /// Writes the quartets from `first` on of a `row` that has seen all its keys.
    #[inline(always)]
    pub fn write_output<E: Element>(&self, p: &Params, row: Row, first: u32) {
        let largest = self.quartets.as_flattened().iter().fold(0.0, |top, sum| max(top, sum.abs()));
        let output = Output::<E>::new(p, row, self.mass, first, largest);
        for step in 0..COUNT {
            output.write(step as u32, self.quartets[step]);
        }
    }

    /// Adds up `count` parts, which `read` fetches by their number, `BATCH` at a time.
    #[inline(always)]
    pub fn add_up<const BATCH: usize>(count: u32, read: impl Fn(u32) -> Self) -> Self {
        let (mut total, mut first) = (Self::NONE, 0);
        while first < count {
            // Reading the last part again is cheaper than a branch. It then gets no weight.
            let mut parts = [Self::NONE; BATCH];
            for index in 0..BATCH {
                parts[index] = read((first + index as u32).min(count - 1));
            }
            let factor =
                total.mass.raise(parts.iter().fold(f32::MIN, |top, part| max(top, part.mass.max)));
            for sum in total.quartets.as_flattened_mut() {
                *sum *= factor;
            }
            for (index, part) in (first..).zip(&parts) {
                let factor =
                    select_unpredictable(index < count, total.mass.relative(part.mass.max), 0.0);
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
