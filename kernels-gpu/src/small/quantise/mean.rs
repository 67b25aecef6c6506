//! The mean of a head's live keys.
//!
//! Share `n` is made of the tiles whose number leaves `n` when divided by [`MEAN_SHARES`], and all sums
//! have a fixed order. So the bits depend on nothing but the sequence itself.

use fmha_abi::{MEAN_SHARES, PANEL_COLUMNS, QUANTISE_THREADS, QUANTISE_TOKENS, QuantiseParams};

use super::head::{Head, Role};
use super::live;
use super::tile::{self, LANE_COLUMNS, LANE_ROWS, ROW_LANES, Tile};
use crate::attention::element::Element;
use crate::ptx::{block, global, math, narrow, shared, warp};

/// The work of block `index` of the summers.
#[inline(always)]
pub fn sum_share<E: Element, const PANELS: usize>(p: &QuantiseParams, index: u32) {
    let head = Head::new(p, Role::Keys, &p.k, &p.summers, index);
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
        number += MEAN_SHARES;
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
    block::sync();
    let (column, mut share) = (block::thread(), 0.0);
    for warp in 0..QUANTISE_THREADS / warp::LANES {
        // SAFETY: the rows are written.
        share += f32::from_bits(unsafe { shared::load(place(warp, column % width)) });
    }
    let to = p.shares.at(head.sequence, head.part, head.index) + u64::from(column) * 4;
    // SAFETY: each summer has a row of `dim` floats.
    unsafe { narrow::store_f32_if(column < p.k.dim, to, share) };
}

/// Adds up the shares at the start of shared memory, with zeros past the last column. The whole
/// block calls this.
#[inline(always)]
pub fn gather(head: &Head) {
    let (p, column) = (head.p, block::thread());
    let written = head.keys.tiles(QUANTISE_TOKENS).count;
    let mut mean = 0.0;
    if (column < p.k.dim) & (written != 0) {
        let first = p.shares.at(head.sequence, 0, head.kv_head()) + u64::from(column) * 4;
        let mut shares = [0; MEAN_SHARES as usize];
        for (number, share) in (0u32..).zip(&mut shares) {
            let address = first + u64::from(number.min(written - 1)) * p.shares.row;
            // SAFETY: the launch before has written this share.
            *share = unsafe { global::load_u32(address) };
        }
        for (number, &share) in (0..).zip(&shares) {
            mean += if number < written { f32::from_bits(share) } else { 0.0 };
        }
    }
    // SAFETY: a word for each thread, which nothing has used.
    unsafe { shared::store(shared::base() + column * 4, mean.to_bits()) };
    block::sync();
}

/// The bytes of shared memory that [`gather`] fills.
pub const SHARED_BYTES: u32 = QUANTISE_THREADS * 4;

/// This lane's columns of the gathered mean.
#[inline(always)]
pub fn columns(panel: usize) -> [f32; LANE_COLUMNS] {
    let from = shared::base() + tile::column(panel) * 4;
    // SAFETY: nothing writes there after `gather`.
    let ([a, b, c, d], [e, f, g, h]) =
        unsafe { (shared::load_f32x4(from), shared::load_f32x4(from + 16)) };
    [a, b, c, d, e, f, g, h]
}
