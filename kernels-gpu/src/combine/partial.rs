//! Partial results: a row of O over some of its keys, and its stats.

use core::array;
use core::hint::select_unpredictable;

use crate::arch::element::Element;
use crate::arch::math::{fma, max};
use crate::arch::warp;
use crate::attention::epilogue;
use crate::attention::pack_gqa::Row;
use crate::attention::softmax::RowStats;
use crate::kernel::Params;
use crate::tile::{Fragment, QUAD, VECTOR_BYTES};

/// How a partial row is stored. Each vector is what one lane holds of one step, in the order of the steps
/// and then of the lanes. The stats follow.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// Columns in a row.
    pub dim: u32,
    /// Whether the workspace has it [in 16 bits](fmha_abi::is_kept_normalised).
    pub is_normalised: bool,
}

impl Layout {
    /// Cuts rows into tasks of `N` vectors a step apart. Gives the row and first vector of one.
    pub fn task<const N: usize>(self, number: u32) -> (u32, u32) {
        let per_row = (self.dim / 4 / N as u32).max(1);
        let within = number % per_row;
        (number / per_row, within / QUAD * QUAD * N as u32 + within % QUAD)
    }

    /// The offset of the vector that lies `step` steps past vector `first`.
    pub fn vector(self, first: u32, step: usize) -> [u32; 2] {
        // The two stay apart so that the second can be an instruction's constant.
        [first * VECTOR_BYTES, step as u32 * QUAD * VECTOR_BYTES]
    }

    /// The offset of the stats.
    pub fn stats(self) -> u32 {
        self.dim * 4
    }
}

/// What a thread holds of a partial row.
#[derive(Clone, Copy)]
pub(super) struct Partial<const N: usize> {
    /// Vectors of O that lie a step apart.
    pub o: [[f32; 4]; N],
    /// Those of the whole row.
    pub stats: RowStats,
}

impl<const N: usize> Partial<N> {
    const EMPTY: Self = Self { o: [[0.0; 4]; N], stats: RowStats::EMPTY };

    /// One of a thread's two rows, as the tensor cores left it.
    pub fn of_row(o: &Fragment<N>, stats: [RowStats; 2], r: usize) -> Self {
        Self { o: array::from_fn(|step| o.get(r, step)), stats: stats[r] }
    }

    /// Writes the vectors from `first` on of a `row` that has seen all its keys.
    pub fn write_output<E: Element>(&self, params: &Params, row: Row, first: u32) {
        epilogue::write_part::<E, N>(params, row, first, &self.o, self.stats);
    }

    /// Its O over its sum, rounded.
    pub fn normalised<E: Element>(&self) -> [[u32; 2]; N] {
        let factor = epilogue::part_normaliser::<E>(self.o.as_flattened(), self.stats.inverse());
        self.o
            .map(|[a, b, c, d]| [E::pack(a * factor, b * factor), E::pack(c * factor, d * factor)])
    }

    /// Combines `count` parts, which `read` fetches by their number, `BATCH` at a time.
    pub fn combine<const BATCH: usize>(count: u32, read: impl Fn(u32) -> Self) -> Self {
        Self::add_up::<BATCH>(count, read, |_| 1.0)
    }

    /// Combines it with that of the lane at this `distance`. The whole warp calls this together.
    pub fn with_partner(self, distance: u32) -> Self {
        let fetch = |value| warp::from_partner(value, distance);
        let stats = RowStats { max: fetch(self.stats.max), sum: fetch(self.stats.sum) };
        let both = [self, Self { o: self.o.map(|vector| vector.map(fetch)), stats }];
        Self::combine::<2>(2, |index| both[index as usize])
    }

    /// The same for parts whose O has been divided by their sum.
    pub fn combine_normalised<const BATCH: usize>(count: u32, read: impl Fn(u32) -> Self) -> Self {
        Self::add_up::<BATCH>(count, read, |stats| stats.sum)
    }

    fn add_up<const BATCH: usize>(
        count: u32,
        read: impl Fn(u32) -> Self,
        weight: impl Fn(RowStats) -> f32,
    ) -> Self {
        let (mut total, mut first) = (Self::EMPTY, 0);
        while first < count {
            // Reading the last part again is cheaper than a branch. It then gets no weight.
            let mut parts = [Self::EMPTY; BATCH];
            for index in 0..BATCH {
                parts[index] = read((first + index as u32).min(count - 1));
            }
            let factor = total
                .stats
                .raise(parts.iter().fold(f32::MIN, |top, part| max(top, part.stats.max)));
            for value in total.o.as_flattened_mut() {
                *value *= factor;
            }
            for (index, part) in (first..).zip(&parts) {
                let factor =
                    select_unpredictable(index < count, total.stats.relative(part.stats.max), 0.0);
                total.stats.sum = fma(part.stats.sum, factor, total.stats.sum);
                for (value, &more) in
                    total.o.as_flattened_mut().iter_mut().zip(part.o.as_flattened())
                {
                    *value = fma(more, factor * weight(part.stats), *value);
                }
            }
            first += BATCH as u32;
        }
        total
    }
}
