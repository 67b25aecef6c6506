//! From weighted sums to the output and the LSE.

use core::hint::select_unpredictable;
use core::marker::PhantomData;
use core::ops::Range;

use fmha_abi::{Family, Params, Tensor};

use super::element::Element;
use super::fragment::{self, Fragment, QUAD, STEP_COLUMNS};
use super::rows::{Row, Rows};
use super::softmax::Mass;
use crate::ptx::{global, math, warp};
use crate::variant::Variant;

/// The most that rounding to 16 bits, and to e4m3, raises a weight by, with room for the sums' own rounding.
const HALF_ROUNDING: f32 = 1.0 / 1024.0;
const E4M3_ROUNDING: f32 = 1.0 / 12.0;

/// A thread's part of an output row whose keys have all been seen.
pub struct Output<E> {
    address: u64,
    /// Columns from `address` to the end of the row. Past the end it is negative.
    room: i32,
    factor: f32,
    element: PhantomData<E>,
}

impl<E: Element> Output<E> {
    /// Closes the row, for a thread that writes from `quartet` on, and whose sums are at most `largest`.
    #[inline(always)]
    pub fn new(p: &Params, row: Row, mass: Mass, quartet: u32, largest: f32) -> Self {
        let factor = close::<E>(p, row, mass, quartet == 0);
        let factor = without_overshoot::<E>(factor, largest, HALF_ROUNDING);
        let column = quartet / QUAD * STEP_COLUMNS + fragment::first_column(quartet % QUAD);
        let address = row.address(&p.out) + u64::from(column) * 2;
        Self { address, room: p.value_dim as i32 - column as i32, factor, element: PhantomData }
    }

    /// Writes the quartet that lies `step` steps on.
    #[inline(always)]
    pub fn write(&self, step: u32, sums: [f32; 4]) {
        for index in [0, 2] {
            let offset = fragment::offset(step, index);
            let pair = E::pack(sums[index] * self.factor, sums[index + 1] * self.factor);
            if (offset as i32) < self.room {
                // SAFETY: the row exists and has this column.
                unsafe { global::store_u32(self.address + u64::from(offset) * 2, pair) };
            }
        }
    }
}

/// Writes columns of a warp's rows, which have seen all their keys, 16 bytes from each lane at a time.
#[inline(always)]
pub fn write_rows<V: Variant, const STEPS: usize>(
    p: &Params,
    rows: Rows,
    first_column: u32,
    sums: &Fragment<STEPS>,
    masses: [Mass; 2],
) {
    for half in 0..2 {
        let index = fragment::row(V::TILING, half);
        let column = first_column + fragment::place() * 8;
        let (row, exists) = (rows.get(p, index), index < rows.count());
        let room = math::opaque(if exists { p.value_dim.saturating_sub(column) } else { 0 });
        let factor = close::<V::Element>(p, row, masses[half], exists & (column == 0));
        // Several chains would take more registers than are free beside the sums.
        let largest = (0..STEPS).fold(0.0, |top, step| {
            sums.quartet(half, step).iter().fold(top, |top, sum| math::max(top, sum.abs()))
        });
        let rounding =
            if V::TILING.family == Family::EightBit { E4M3_ROUNDING } else { HALF_ROUNDING };
        let factor = without_overshoot::<V::Element>(factor, largest, rounding);
        let address = row.address(&p.out) + u64::from(column) * 2;
        let pack = |low: f32, high: f32| V::Element::pack(low * factor, high * factor);
        for step in (0..STEPS).step_by(2) {
            let ([a, b, c, d], [e, f, g, h]) =
                (sums.quartet(half, step), sums.quartet(half, step + 1));
            let chunk = fragment::transpose_quad([pack(a, b), pack(c, d), pack(e, f), pack(g, h)]);
            let offset = step as u32 * STEP_COLUMNS;
            // SAFETY: the row exists and has these columns.
            unsafe {
                global::store_u32x4_if(offset < room, address + u64::from(offset) * 2, chunk)
            };
        }
    }
}

/// Ends a row's softmax, and gives the factor from its sums to its output. One of its threads, the
/// `leader`, writes the statistics. This is the only place where the sink comes in.
#[inline(always)]
fn close<E: Element>(p: &Params, row: Row, mass: Mass, leader: bool) -> f32 {
    let (factor, mass) = mass.close::<E>(row.lookup(&p.sinks, f32::NEG_INFINITY));
    write_statistics(p, row, mass, leader);
    factor
}

#[inline(always)]
fn write_statistics(p: &Params, row: Row, mass: Mass, leader: bool) {
    if leader & (p.has_statistics != 0) {
        let offset = row.address(&Tensor { address: 0, ..p.lse });
        // With no keys the logarithm is -inf, and with bad input NaN.
        let max = if mass.sum > 0.0 { mass.max } else { mass.lse() };
        for (address, value) in
            [(p.lse.address, mass.lse()), (p.row_max, max), (p.row_sum, mass.sum)]
        {
            if math::opaque_address(address) != 0 {
                // SAFETY: the row exists.
                unsafe { global::store_u32(address + offset, value.to_bits()) };
            }
        }
    }
}

/// Weights are rounded for the product with V, and their sum is not, so an output can pass V's largest
/// value by that `rounding`. This lowers the factor where it would take the `largest` sum just past what
/// f16 holds. Saturating would also hide a true overflow.
#[inline(always)]
fn without_overshoot<E: Element>(factor: f32, largest: f32, rounding: f32) -> f32 {
    const F16_MAX: f32 = 65504.0;
    if E::KIND != fmha_abi::Element::F16 {
        return factor;
    }
    let ratio = largest * factor * (1.0 / F16_MAX);
    let overshoots = (ratio > 1.0) & (ratio <= 1.0 + rounding);
    select_unpredictable(overshoots, factor * math::reciprocal(ratio), factor)
}

/// What goes in rows that no attention is computed for.
#[derive(Clone, Copy)]
pub enum Filler {
    /// The result of a row that sees no key.
    Zero,
    /// The result of bad input.
    Nan,
}

/// Has a warp fill all heads of some packed `tokens`.
#[inline(always)]
pub fn fill(p: &Params, tokens: Range<u32>, filler: Filler) {
    const LANE_COLUMNS: u32 = 8;
    const ROW_LANES: u32 = 8;
    let (pair, mass) = match filler {
        Filler::Zero => (0, Mass::NONE),
        // These bits are NaN in both types.
        Filler::Nan => (0x7fff_7fff, Mass::NONE.or_nan(false)),
    };
    let heads = p.kv_heads * p.group.get();
    for token in tokens {
        let mut head = warp::lane() / ROW_LANES;
        while head < heads {
            math::keep_rolled();
            let (row, mut column) =
                (Row::packed(token, head), warp::lane() % ROW_LANES * LANE_COLUMNS);
            write_statistics(p, row, mass, column == 0);
            while column < p.value_dim {
                math::keep_rolled();
                let address = row.address(&p.out) + u64::from(column) * 2;
                // SAFETY: the row exists and has these columns.
                unsafe { global::store_u32x4_if(true, address, [pair; 4]) };
                column += ROW_LANES * LANE_COLUMNS;
            }
            head += warp::LANES / ROW_LANES;
        }
        warp::sync();
    }
}
