//! The scale of each block of tokens, which takes its largest magnitude to the largest of the type.

use super::head::{Head, Role};
use super::mean;
use super::tile::{self, LANE_ROWS, ROW_LANES};
use crate::arch::math::max;
use crate::arch::{cta, global, shared, warp};

/// A warp has 2 to this power tokens. No block of K or V is smaller.
const WARP_LOG2: u32 = (warp::LANES / ROW_LANES * LANE_ROWS as u32).ilog2();
/// Below this the reciprocal of a scale could overflow, and the block counts as zeros.
const LEAST_MAGNITUDE: f32 = 1e-35;
/// The scale of such a block: below any that it is likely to meet, yet far from underflow in a product.
const SCALE_OF_ZEROS: f32 = 1.0 / (1u64 << 32) as f32;

/// The scale of each of this lane's rows, from the `largest` magnitudes that each lane has found. The
/// whole block calls this.
pub fn agree(head: &Head, [a, b, c, d]: [f32; LANE_ROWS]) -> [f32; LANE_ROWS] {
    let log2 = head.tensor.block_log2;
    let limit = if head.role == Role::Values { 448.0 } else { 127.0 };
    let scale = |largest: f32| {
        if largest < LEAST_MAGNITUDE { SCALE_OF_ZEROS } else { largest * (1.0 / limit) }
    };
    let (upper, lower) = (max(a, b), max(c, d));
    if head.role != Role::Queries || log2 >= WARP_LOG2 {
        return [scale(across_warps(max(upper, lower), 1 << (log2 - WARP_LOG2))); LANE_ROWS];
    }
    let mut rows = match log2 {
        0 => [a, b, c, d],
        1 => [upper, upper, lower, lower],
        _ => [max(upper, lower); LANE_ROWS],
    };
    if log2 == 3 {
        rows = [max(rows[0], warp::from_partner(rows[0], ROW_LANES)); LANE_ROWS];
    }
    for row in &mut rows {
        *row = scale(tile::across_row(*row, max));
    }
    rows
}

/// The largest `magnitude` in each group of so many `warps`, or in the CTA if it has fewer.
fn across_warps(magnitude: f32, warps: u32) -> f32 {
    // The bits of magnitudes have the same order as their values.
    let mut bits = warp::max(magnitude.to_bits());
    if warps > 1 {
        let place = |warp: u32| shared::base() + mean::SHARED_BYTES + warp * 4;
        let (own, last) = (warp::index(), fmha_abi::QUANTISE_THREADS / warp::LANES - 1);
        // SAFETY: each warp has a word, in which its lanes agree, and barriers part writes from reads.
        unsafe {
            cta::sync();
            shared::store(place(own), bits);
            cta::sync();
            bits = warp::max(shared::load(place(own ^ (warp::lane() & (warps - 1) & last))));
        }
    }
    f32::from_bits(bits)
}

/// Stores the scale of each block that starts in the tile at `first`.
pub fn store(head: &Head, first: u32, scales: [f32; LANE_ROWS]) {
    let log2 = head.tensor.block_log2;
    let (token, scale) = tile::deal(first, scales);
    let block = token >> log2;
    let chosen = (block << log2 == token) & (token < head.span.count);
    let to = head.tensor.scales.at(head.sequence, block, head.index);
    // SAFETY: every block within the bounds has a scale.
    unsafe { global::store_f32_if(chosen, to, scale) };
}
