//! A thread's share of a matrix, laid out as the tensor cores deliver it.
//!
//! Each warp has 16 rows. A quad of four neighbouring lanes shares two of them, eight apart. In
//! every step of 16 columns, a lane has two pairs of columns from each row, again eight apart: a
//! *quartet*. The quartets of a row are numbered by step, and within a step by lane.

use core::array;
use core::hint::select_unpredictable;

use fmha_abi::{CONSUMERS, Tiling};

use super::element::Element;
use crate::pipeline::LOADERS;
use crate::ptx::{block, math, warp};

/// Columns in a step: the depth of one tensor-core product.
pub const STEP_COLUMNS: u32 = 16;

/// Lanes that share a row.
pub const QUAD: u32 = 4;

/// The f32 values that a thread holds of a matrix with `STEPS` steps.
pub struct Fragment<const STEPS: usize>(pub [[f32; 8]; STEPS]);

/// A fragment rounded to 16 bits, as the left operand of a product.
pub struct Packed<const STEPS: usize>(pub [[u32; 4]; STEPS]);

/// The row of the block that is this thread's `half`, 0 or 1.
#[inline(always)]
pub fn row(tiling: Tiling, half: usize) -> u32 {
    let thread = block::thread();
    tiling.first_row(thread / warp::LANES - LOADERS) + thread % warp::LANES / QUAD + half as u32 * 8
}

/// Which part of each tile's keys this warp takes, where the warps share their rows.
#[inline(always)]
pub fn part(tiling: Tiling) -> u32 {
    block::thread() / warp::LANES % tiling.parts()
}

/// The first column that this warp sums, where the warps split the columns.
#[inline(always)]
pub fn own_columns(tiling: Tiling) -> u32 {
    let warps = if tiling.splits_columns() { CONSUMERS } else { 1 };
    block::thread() / warp::LANES % warps * (tiling.value_dim / warps)
}

/// This thread's place in its quad.
#[inline(always)]
pub fn place() -> u32 {
    block::thread() % QUAD
}

/// The first column that the lane at `place` has.
#[inline(always)]
pub fn first_column(place: u32) -> u32 {
    place * 2
}

/// How far past a lane's first column its value `index`, 0 to 3, of a `step` lies. It is a constant:
/// whole column numbers would each take a register.
#[inline(always)]
pub fn offset(step: u32, index: usize) -> u32 {
    step * STEP_COLUMNS + index as u32 / 2 * 8 + index as u32 % 2
}

/// Combines the values that the four lanes of a quad hold for their row.
#[inline(always)]
pub fn across_quad(value: f32, combine: impl Fn(f32, f32) -> f32) -> f32 {
    let pair = combine(value, warp::from_partner(value, 1));
    combine(pair, warp::from_partner(pair, 2))
}

/// Trades words within a quad, so that each lane has word number `place` of all four.
#[inline(always)]
pub fn transpose_quad(mut words: [u32; 4]) -> [u32; 4] {
    let place = place();
    for (distance, low) in [(1, 0), (1, 2), (2, 0), (2, 1)] {
        let (is_upper, high) = (place & distance != 0, low + distance as usize);
        let given = select_unpredictable(is_upper, words[low], words[high]);
        let taken = warp::from_partner(f32::from_bits(given), distance).to_bits();
        words[low] = select_unpredictable(is_upper, taken, words[low]);
        words[high] = select_unpredictable(is_upper, words[high], taken);
    }
    words
}

#[inline(always)]
const fn register(half: usize, index: usize) -> usize {
    index / 2 * 4 + half * 2 + index % 2
}

impl<const STEPS: usize> Fragment<STEPS> {
    /// All zeros.
    pub const ZERO: Self = Self([[0.0; 8]; STEPS]);

    /// This thread's values of a row in one step.
    #[inline(always)]
    pub fn quartet(&self, half: usize, step: usize) -> [f32; 4] {
        array::from_fn(|index| self.0[step][register(half, index)])
    }

    /// Replaces those values.
    #[inline(always)]
    pub fn set_quartet(&mut self, half: usize, step: usize, values: [f32; 4]) {
        for index in 0..4 {
            self.0[step][register(half, index)] = values[index];
        }
    }

    /// Adds a bias to those values.
    #[inline(always)]
    pub fn add_bias(&mut self, half: usize, step: usize, bias: [f32; 4]) {
        for index in 0..4 {
            let score = &mut self.0[step][register(half, index)];
            *score = math::add_bias(*score, bias[index]);
        }
    }

    /// The sum of two.
    #[inline(always)]
    pub fn plus(mut self, other: &Self) -> Self {
        for (sum, more) in self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
            *sum += more;
        }
        self
    }

    /// Replaces each value of a row by `change(value, offset)`.
    #[inline(always)]
    pub fn update(&mut self, half: usize, change: impl Fn(f32, u32) -> f32) {
        for step in 0..STEPS {
            for index in 0..4 {
                let value = &mut self.0[step][register(half, index)];
                *value = change(*value, offset(step as u32, index));
            }
        }
    }

    /// Combines this thread's values of a row, in four chains that can run side by side.
    #[inline(always)]
    pub fn reduce(&self, half: usize, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut chains = self.quartet(half, 0);
        for step in 1..STEPS {
            let values = self.quartet(half, step);
            for index in 0..4 {
                chains[index] = combine(chains[index], values[index]);
            }
        }
        combine(combine(chains[0], chains[1]), combine(chains[2], chains[3]))
    }

    /// The largest of this thread's values of each row, times `scale`. It is NaN if any is, so that
    /// Skip-Softmax cannot pass over one.
    #[inline(always)]
    pub fn largest(&self, scale: f32) -> [f32; 2] {
        [self.reduce(0, math::max_or_nan) * scale, self.reduce(1, math::max_or_nan) * scale]
    }

    /// Gives `change(half, value)` for each value, step by step.
    #[inline(always)]
    pub fn map(&self, mut change: impl FnMut(usize, f32) -> f32) -> Self {
        let mut values = self.0;
        for (index, value) in values.as_flattened_mut().iter_mut().enumerate() {
            *value = change(index / 2 % 2, *value);
        }
        Self(values)
    }

    /// Rounds to 16 bits. An accumulator's layout is also that of a left operand.
    #[inline(always)]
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
    #[inline(always)]
    pub fn largest<E: Element>(&self, half: usize) -> f32 {
        let mut chains = [self.0[0][half], self.0[0][half + 2]];
        for step in 1..STEPS {
            for pair in [half, half + 2] {
                chains[step % 2] = math::max_pairs(chains[step % 2], self.0[step][pair]);
            }
        }
        let [low, high] = E::unpack(math::max_pairs(chains[0], chains[1]));
        math::max(low, high)
    }
}
