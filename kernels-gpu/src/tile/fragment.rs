//! A thread's part of a matrix in registers, laid out as every tensor core delivers it.
//!
//! A warp has 16 rows, and each *quad* of four lanes has two of them, eight apart. In every *step* of 16
//! columns, a lane has four values of each of its rows. These are the lanes that hold one step:
//!
//! ```text
//! column   0  1  2  3  4  5  6  7 │ 8  9 10 11 12 13 14 15
//! row 0    0  0  1  1  2  2  3  3 │ 0  0  1  1  2  2  3  3
//! row 1    4  4  5  5  6  6  7  7 │ 4  4  5  5  6  6  7  7
//! ...
//! row 8    0  0  1  1  2  2  3  3 │ 0  0  1  1  2  2  3  3
//! ```
//!
//! Wherever an argument `r` is 0 or 1, it picks the upper or the lower of a thread's two rows.

use core::array;
use core::hint::select_unpredictable;

use crate::arch::element::Element;
use crate::arch::{cta, math, warp};

/// Columns in a step: the depth of one 16-bit MMA.
pub const STEP: u32 = 16;

/// Lanes that share a row.
pub const QUAD: u32 = 4;

/// The f32 values that a thread holds of a matrix with `STEPS` steps.
pub struct Fragment<const STEPS: usize>(pub [[f32; 8]; STEPS]);

/// A fragment rounded to 16 bits, as the left operand of an MMA.
pub struct Packed<const STEPS: usize>(pub [[u32; 4]; STEPS]);

/// This thread's index in its quad.
pub fn quad_lane() -> u32 {
    cta::thread() % QUAD
}

/// This thread's first column.
pub fn first_column() -> u32 {
    quad_lane() * 2
}

/// How far past a lane's first column its value `index`, 0 to 3, of a `step` lies. It is a constant:
/// whole column numbers would each take a register.
pub fn column_offset(step: u32, index: usize) -> u32 {
    step * STEP + index as u32 / 2 * 8 + index as u32 % 2
}

/// How many of a thread's columns lie less than `offset` past its first. It has two of every eight.
pub fn own_columns_before(offset: u32) -> u32 {
    offset / 8 * 2 + (offset % 8).min(2)
}

/// Reduces the values that the four lanes of a quad hold for their row.
pub fn quad_reduce(value: f32, reduce: impl Fn(f32, f32) -> f32) -> f32 {
    let pair = reduce(value, warp::from_partner(value, 1));
    reduce(pair, warp::from_partner(pair, 2))
}

/// Trades words within a quad, so that each lane has word number [`quad_lane`] of all four.
pub fn quad_transpose(mut words: [u32; 4]) -> [u32; 4] {
    let lane = quad_lane();
    for (distance, low) in [(1, 0), (1, 2), (2, 0), (2, 1)] {
        let (is_upper, high) = (lane & distance != 0, low + distance as usize);
        let given = select_unpredictable(is_upper, words[low], words[high]);
        let taken = warp::from_partner(f32::from_bits(given), distance).to_bits();
        words[low] = select_unpredictable(is_upper, taken, words[low]);
        words[high] = select_unpredictable(is_upper, words[high], taken);
    }
    words
}

const fn register(r: usize, index: usize) -> usize {
    index / 2 * 4 + r * 2 + index % 2
}

impl<const STEPS: usize> Fragment<STEPS> {
    /// All zeros.
    pub const ZERO: Self = Self([[0.0; 8]; STEPS]);

    /// This thread's values of a row in one step.
    pub fn get(&self, r: usize, step: usize) -> [f32; 4] {
        array::from_fn(|index| self.0[step][register(r, index)])
    }

    /// Replaces those values.
    pub fn set(&mut self, r: usize, step: usize, values: [f32; 4]) {
        for index in 0..4 {
            self.0[step][register(r, index)] = values[index];
        }
    }

    /// The sum of two.
    pub fn plus(mut self, other: &Self) -> Self {
        for (sum, more) in self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
            *sum += more;
        }
        self
    }

    /// Replaces each value of a row by `change(value, column_offset)`.
    pub fn update(&mut self, r: usize, change: impl Fn(f32, u32) -> f32) {
        for step in 0..STEPS {
            for index in 0..4 {
                let value = &mut self.0[step][register(r, index)];
                *value = change(*value, column_offset(step as u32, index));
            }
        }
    }

    /// Reduces this thread's values of a row, in four chains that can run side by side.
    pub fn reduce(&self, r: usize, reduce: impl Fn(f32, f32) -> f32) -> f32 {
        let mut chains = self.get(r, 0);
        for step in 1..STEPS {
            let values = self.get(r, step);
            for index in 0..4 {
                chains[index] = reduce(chains[index], values[index]);
            }
        }
        reduce(reduce(chains[0], chains[1]), reduce(chains[2], chains[3]))
    }

    /// The largest of this thread's values of each row, times its scale. It is NaN if any is.
    pub fn max(&self, [upper, lower]: [f32; 2]) -> [f32; 2] {
        [self.reduce(0, math::max_or_nan) * upper, self.reduce(1, math::max_or_nan) * lower]
    }

    /// Gives `change(r, value)` for each value, step by step.
    pub fn map(&self, mut change: impl FnMut(usize, f32) -> f32) -> Self {
        let mut values = self.0;
        for (index, value) in values.as_flattened_mut().iter_mut().enumerate() {
            *value = change(index / 2 % 2, *value);
        }
        Self(values)
    }

    /// Rounds to 16 bits. An accumulator's layout is also that of a left operand.
    pub fn pack<E: Element>(&self) -> Packed<STEPS> {
        let mut packed = [[0; 4]; STEPS];
        for step in 0..STEPS {
            for pair in 0..4 {
                // LLVM would put the rounding off until its use, past any branch.
                packed[step][pair] =
                    math::opaque(E::pack(self.0[step][2 * pair], self.0[step][2 * pair + 1]));
            }
        }
        Packed(packed)
    }
}

impl<const STEPS: usize> Packed<STEPS> {
    /// The largest of this thread's values of a row, none of which is negative. Such values are ordered
    /// as their bits are, and one instruction compares three pairs of integers.
    pub fn max<E: Element>(&self, r: usize) -> f32 {
        let mut chains = [self.0[0][r], self.0[0][r + 2]];
        for step in 1..STEPS {
            for pair in [r, r + 2] {
                chains[step % 2] = math::max_pairs(chains[step % 2], self.0[step][pair]);
            }
        }
        let [low, high] = E::unpack(math::max_pairs(chains[0], chains[1]));
        math::max(low, high)
    }
}
