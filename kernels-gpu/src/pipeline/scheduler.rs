//! The scheduler role: one warp that works out the block's pieces, one ahead, and loads their Q.

use fmha_abi::{DecodeParams, Tiling};

use super::pieces::Pieces;
use super::ring::Ring;
use super::tile::Tile;
use super::{gather, memory};
use crate::attention::rows::Rows;
use crate::merge::join;
use crate::ptx::{block, math, shared, warp};
use crate::schedule::Schedule;

/// Runs the scheduler.
///
/// Finding the first piece takes a microsecond or two, so it is done while the kernel before this
/// one may still be running, and sent out as a guess. That kernel may yet change the lengths: the
/// guess stands only if they are seen to be the same afterwards.
#[inline(always)]
pub fn schedule(p: &DecodeParams, tiling: Tiling) {
    let (mut pieces, mut queries) = (Pieces::new(), memory::query_ring(tiling));
    let mut guessing = true;
    'restart: loop {
        let mut schedule = Schedule::new(p, tiling);
        loop {
            let piece = schedule.next();
            if math::opaque(u32::from(guessing)) != 0 {
                guessing = false;
                pieces.send(piece);
                block::await_earlier_kernels();
                if !schedule.is_current() {
                    continue 'restart;
                }
            }
            pieces.send(piece);
            let Some(piece) = piece else { break 'restart };
            load_query(p, tiling, piece.rows, &mut queries);
            join::record(p, &piece);
        }
    }
    shared::await_copies();
}

/// Loads `rows` of Q, and zeros below them; again and again if the tile is taller than a block.
#[inline(always)]
fn load_query(p: &DecodeParams, tiling: Tiling, rows: Rows, queries: &mut Ring) {
    let vacancy = queries.await_vacancy();
    let tile = Tile { address: vacancy.address, rows: tiling.query_rows(), columns: tiling.dim };
    let at_once = tile.rows.min(warp::LANES);
    for group in 0..math::opaque(tile.rows / at_once) {
        let row = (group * at_once + warp::lane()) % tiling.rows;
        let source = if row < rows.count(p) { rows.get(p, row).address(&p.q) } else { 0 };
        // SAFETY: the slot is empty, and every source is a row of Q.
        unsafe { gather::rows(tile, group * at_once, at_once, source, p.k.dim) };
    }
    vacancy.publish();
}
