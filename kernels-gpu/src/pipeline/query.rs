//! The Q tile. The consumer loads it itself, while the ring fills.

use fmha_abi::{DecodeParams, Tiling};

use super::gather;
use super::memory::{self, WARPS};
use super::tile::Tile;
use crate::attention::rows::Rows;
use crate::ptx::{block, shared, warp};

/// Loads `rows` of Q, and zeros below them. The warpgroup calls this together.
///
/// # Safety
/// The tensor cores have finished with the last Q tile.
#[inline(always)]
pub unsafe fn load(p: &DecodeParams, tiling: Tiling, rows: Rows) -> Tile {
    let warp_rows = tiling.rows / WARPS;
    let tile = Tile { address: memory::query(), rows: tiling.rows, columns: tiling.dim };
    let first_row = block::thread() / warp::LANES % WARPS * warp_rows;
    let row = first_row + warp::lane();
    let source = if row < rows.count(p) { rows.get(p, row).address(&p.q) } else { 0 };
    // SAFETY: each warp writes its own rows, from rows of Q that exist.
    unsafe { gather::rows(tile, first_row, warp_rows, source, p.k.dim) };
    shared::await_copies();
    if tiling.parts() == 1 {
        shared::fence_for_async_readers();
    }
    block::sync_warpgroup();
    tile
}
