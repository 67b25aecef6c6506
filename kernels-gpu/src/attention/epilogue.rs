//! From O and the row stats to the output and the LSE. This is the only place where the sink comes in.

use core::hint::select_unpredictable;
use core::ops::Range;

use fmha_abi::Tensor;

use super::pack_gqa::{Row, RowBlock, ThreadLayout};
use super::softmax::RowStats;
use crate::arch::element::Element;
use crate::arch::{global, math, warp};
use crate::kernel::{Kernel, Params};
use crate::tile::{self, Fragment, QUAD, STEP};

/// The most that rounding to 16 bits, and to e4m3, raises P by, with room for O's own rounding.
const HALF_ROUNDING: f32 = 1.0 / 1024.0;
const E4M3_ROUNDING: f32 = 1.0 / 12.0;

/// Writes a fragment whose rows have seen all their keys, 16 bytes from each lane at a time. Its corner is
/// so many rows below the warp's first, and at that column.
pub fn write_rows<K: Kernel, const STEPS: usize>(
    params: &Params,
    rows: RowBlock,
    [first_row, first_column]: [u32; 2],
    o: &Fragment<STEPS>,
    stats: [RowStats; 2],
) {
    for r in 0..2 {
        let (index, column) =
            (first_row + ThreadLayout::<K>::row(r), first_column + tile::quad_lane() * 8);
        let (row, exists) = (rows.get(params, index), index < rows.count());
        let room = math::opaque(if exists { params.value_dim.saturating_sub(column) } else { 0 });
        let (factor, stats) = stats[r].finish::<K::Element>(row.sink::<K::Element>(params));
        let factor = normaliser::<K, _>(o, r, factor);
        let address = row.address(&params.out) + u64::from(column) * 2;
        let pack = |low: f32, high: f32| K::Element::pack(low * factor, high * factor);
        for step in (0..STEPS).step_by(2) {
            // Columns past the last step are not stored.
            let ([a, b, c, d], [e, f, g, h]) =
                (o.get(r, step), o.get(r, (step + 1).min(STEPS - 1)));
            let vector = tile::quad_transpose([pack(a, b), pack(c, d), pack(e, f), pack(g, h)]);
            let offset = step as u32 * STEP;
            // SAFETY: the row exists and has these columns.
            unsafe {
                global::store_u32x4_if(offset < room, address + u64::from(offset) * 2, vector)
            };
        }
        write_stats(params, row, stats, exists & (column == 0));
    }
}

/// What takes row `r` of O to the output's type: `factor`, or a little less [if need be](without_overshoot).
pub fn normaliser<K: Kernel, const STEPS: usize>(
    o: &Fragment<STEPS>,
    r: usize,
    factor: f32,
) -> f32 {
    // Several chains would take more registers than are free beside O.
    let largest = (0..STEPS).fold(0.0, |top, step| largest_magnitude(top, &o.get(r, step)));
    let rounding = if K::CONFIG.has_8_bit_mma { E4M3_ROUNDING } else { HALF_ROUNDING };
    without_overshoot::<K::Element>(factor, largest, rounding)
}

/// Writes a part of one row that has seen all its keys: what lane `first % 4` of a quad holds, in the
/// steps from `first / 4` on.
pub fn write_part<E: Element, const STEPS: usize>(
    params: &Params,
    row: Row,
    first: u32,
    o: &[[f32; 4]; STEPS],
    stats: RowStats,
) {
    let largest = largest_magnitude(0.0, o.as_flattened());
    let (factor, stats) = stats.finish::<E>(row.sink::<E>(params));
    write_stats(params, row, stats, first == 0);
    let factor = without_overshoot::<E>(factor, largest, HALF_ROUNDING);
    let column = first / QUAD * STEP + first % QUAD * 2;
    let address = row.address(&params.out) + u64::from(column) * 2;
    for step in 0..STEPS {
        for index in [0, 2] {
            let offset = tile::column_offset(step as u32, index);
            let pair = E::pack(o[step][index] * factor, o[step][index + 1] * factor);
            if (offset as i32) < params.value_dim as i32 - column as i32 {
                // SAFETY: the row exists and has this column.
                unsafe { global::store_u32(address + u64::from(offset) * 2, pair) };
            }
        }
    }
}

/// [`normaliser`] for some `values` of a row.
pub fn part_normaliser<E: Element>(values: &[f32], factor: f32) -> f32 {
    without_overshoot::<E>(factor, largest_magnitude(0.0, values), HALF_ROUNDING)
}

fn largest_magnitude(least: f32, values: &[f32]) -> f32 {
    values.iter().fold(least, |top, &value| math::max_magnitude(top, value))
}

/// One of a row's threads, the `leader`, writes its LSE.
fn write_stats(params: &Params, row: Row, stats: RowStats, leader: bool) {
    if params.has_statistics != 0 {
        let offset = row.address(&Tensor { address: 0, ..params.lse });
        // With no keys the logarithm is -inf, and with bad input NaN.
        let max = if stats.sum > 0.0 { stats.max } else { stats.lse() };
        for (address, value) in
            [(params.lse.address, stats.lse()), (params.row_max, max), (params.row_sum, stats.sum)]
        {
            let is_wanted = math::opaque_address(address) != 0;
            // SAFETY: the leader's row exists.
            unsafe { global::store_f32_if(leader & is_wanted, address + offset, value) };
        }
    }
}

/// P is rounded for its MMA, and the row sum is not, so an output can pass V's largest value by that
/// `rounding`. This lowers the factor where it would take O's `largest` just past what f16 holds.
/// Saturating would also hide a true overflow.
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
///
/// # Safety
/// The output has those tokens.
pub unsafe fn fill(params: &Params, tokens: Range<u32>, filler: Filler) {
    const LANE_COLUMNS: u32 = 8;
    const ROW_LANES: u32 = 8;
    let (pair, stats) = match filler {
        Filler::Zero => (0, RowStats::EMPTY),
        // These bits are NaN in both types.
        Filler::Nan => (0x7fff_7fff, RowStats::EMPTY.or_nan(false)),
    };
    for token in tokens {
        let mut head = warp::lane() / ROW_LANES;
        while head < params.kv_heads * params.group.get() {
            math::keep_rolled();
            // SAFETY: the caller's promise.
            let row = unsafe { Row::packed(token, head) };
            let mut column = warp::lane() % ROW_LANES * LANE_COLUMNS;
            write_stats(params, row, stats, column == 0);
            while column < params.value_dim {
                math::keep_rolled();
                let address = row.address(&params.out) + u64::from(column) * 2;
                // SAFETY: the row exists and has these columns.
                unsafe { global::store_u32x4_if(true, address, [pair; 4]) };
                column += ROW_LANES * LANE_COLUMNS;
            }
            head += warp::LANES / ROW_LANES;
        }
        warp::sync();
    }
}
