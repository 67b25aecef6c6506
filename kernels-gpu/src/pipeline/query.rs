//! The Q tile. The consumer loads it itself, while the ring fills.

use fmha_abi::{BLOCK_ROWS, DecodeParams, Tiling};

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
    const WARP_ROWS: u32 = BLOCK_ROWS / WARPS;
    let tile = Tile { address: memory::query(), rows: BLOCK_ROWS, columns: tiling.dim };
    let first_row = block::thread() / warp::LANES % WARPS * WARP_ROWS;
    let row = first_row + warp::lane();
    let source = if row < rows.count(p) { rows.get(p, row).address(&p.q) } else { 0 };
    // SAFETY: each warp writes its own rows, from rows of Q that exist.
    unsafe { gather::rows(tile, first_row, WARP_ROWS, source, p.k.dim) };
    shared::await_copies();
    shared::fence_for_async_readers();
    block::sync_warpgroup();
    tile
}
