//! Loads blocks of a tile into a warp's registers.

use crate::pipeline::ring::Stage;
use crate::pipeline::tile::Tile;
use crate::ptx::{shared, warp};
use crate::sm90::mma;

/// The order in which the four 8 x 8 quarters of a 16 x 16 block are loaded.
#[derive(Clone, Copy)]
pub enum Order {
    /// The left two, and then the right.
    DownFirst,
    /// The upper two, and then the lower.
    AcrossFirst,
}

/// Loads the 16 x 16 block of a tile whose corner is `row`, `column`.
#[inline(always)]
pub fn block(
    tile: Tile,
    lane: u32,
    row: u32,
    column: u32,
    order: Order,
    transposed: bool,
) -> [u32; 4] {
    let (down, across) = match order {
        Order::DownFirst => (lane / 8 % 2, lane / 16),
        Order::AcrossFirst => (lane / 16, lane / 8 % 2),
    };
    let address = tile.swizzled(row + down * 8 + lane % 8, column + across * 8);
    // SAFETY: the block lies inside a tile that this warp holds.
    unsafe { mma::load_matrices(address, transposed) }
}

/// Frees a slot that this warp has read. TMA refills it by another path, and without the fence it
/// can overtake loads that are still queued.
#[inline(always)]
pub fn release(stage: Stage) {
    shared::fence_async_proxy();
    warp::sync();
    drop(stage);
}
