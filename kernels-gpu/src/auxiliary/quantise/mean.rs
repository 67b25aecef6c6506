//! The mean of a head's live keys.
//!
//! Part `n` is made of the tiles whose number leaves `n` when divided by [`MEAN_PARTS`], and all sums
//! have a fixed order. So the bits depend on nothing but the sequence itself.

use fmha_abi::{MEAN_PARTS, QUANTISE_THREADS, QUANTISE_TOKENS, QuantiseParams};

use super::head::{Head, Role};
use super::live;
use super::tile::{self, LANE_COLUMNS, LANE_ROWS, PANEL_COLUMNS, ROW_LANES, Tile};
use crate::arch::element::Element;
use crate::arch::{cta, global, math, shared, warp};

/// The work of CTA `index` of those that sum.
pub fn sum_part<E: Element, const PANELS: usize>(params: &QuantiseParams, index: u32) {
    let head = Head::new(params, Role::Keys, &params.k, &params.summing, index);
    let (tiles, mut number) = (head.keys.tiles(QUANTISE_TOKENS), head.part);
    if number >= tiles.count {
        return;
    }
    // Each key is weighed as it is added, so that no sum overflows.
    let weight = math::reciprocal(live::count(&head).max(1) as f32);
    let mut sums = [[0.0; LANE_COLUMNS]; PANELS];
    while number < tiles.count {
        math::keep_rolled();
        let tile = Tile::<PANELS>::load::<true>(&head, tiles.position(number) * QUANTISE_TOKENS);
        for row in 0..LANE_ROWS {
            for panel in 0..PANELS {
                let values = tile.values::<E>(row, panel);
                for at in 0..LANE_COLUMNS {
                    sums[panel][at] = math::fma(values[at], weight, sums[panel][at]);
                }
            }
        }
        number += MEAN_PARTS;
    }

    let width = PANELS as u32 * PANEL_COLUMNS;
    let place = |warp: u32, column: u32| shared::base() + (warp * width + column) * 4;
    for sum in sums.as_flattened_mut() {
        *sum += warp::from_partner(*sum, ROW_LANES);
        *sum += warp::from_partner(*sum, 2 * ROW_LANES);
    }
    let own_warp = warp::index();
    if warp::lane() < ROW_LANES {
        for (panel, &[a, b, c, d, e, f, g, h]) in sums.iter().enumerate() {
            let to = place(own_warp, tile::column(panel));
            // SAFETY: each warp has a row of shared memory.
            unsafe {
                shared::store_f32x4(to, [a, b, c, d]);
                shared::store_f32x4(to + 16, [e, f, g, h]);
            }
        }
    }
    cta::sync();
    let (column, mut part) = (cta::thread(), 0.0);
    for warp in 0..QUANTISE_THREADS / warp::LANES {
        // SAFETY: the rows are written.
        part += f32::from_bits(unsafe { shared::load(place(warp, column % width)) });
    }
    let to = params.mean_parts.at(head.sequence, head.part, head.index) + u64::from(column) * 4;
    // SAFETY: each such CTA has a row of `dim` floats.
    unsafe { global::store_f32_if(column < params.k.dim, to, part) };
}

/// Adds up the parts at the start of shared memory, with zeros past the last column. The whole
/// CTA calls this.
pub fn gather(head: &Head) {
    let (params, column) = (head.params, cta::thread());
    let written = head.keys.tiles(QUANTISE_TOKENS).count;
    let mut mean = 0.0;
    if (column < params.k.dim) & (written != 0) {
        let first = params.mean_parts.at(head.sequence, 0, head.kv_head()) + u64::from(column) * 4;
        let mut parts = [0; MEAN_PARTS as usize];
        for (number, part) in (0u32..).zip(&mut parts) {
            let address = first + u64::from(number.min(written - 1)) * params.mean_parts.row;
            // SAFETY: the launch before has written this part.
            *part = unsafe { global::load_u32(address) };
        }
        for (number, &part) in (0..).zip(&parts) {
            mean += if number < written { f32::from_bits(part) } else { 0.0 };
        }
    }
    // SAFETY: a word for each thread, which nothing has used.
    unsafe { shared::store(shared::base() + column * 4, mean.to_bits()) };
    cta::sync();
}

/// The bytes of shared memory that [`gather`] fills.
pub const SHARED_BYTES: u32 = QUANTISE_THREADS * 4;

/// This lane's columns of the gathered mean.
pub fn columns(panel: usize) -> [f32; LANE_COLUMNS] {
    let from = shared::base() + tile::column(panel) * 4;
    // SAFETY: nothing writes there after `gather`.
    let ([a, b, c, d], [e, f, g, h]) =
        unsafe { (shared::load_f32x4(from), shared::load_f32x4(from + 16)) };
    [a, b, c, d, e, f, g, h]
}
