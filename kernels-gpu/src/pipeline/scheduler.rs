//! Decode's scheduler: one warp that works out the block's pieces, one ahead, and loads their Q.

use fmha_abi::{Lengths, Params, Tiling};

use super::pieces::Pieces;
use super::{memory, query};
use crate::merge::join;
use crate::ptx::{block, math, shared};
use crate::schedule::Shares;

/// Runs the scheduler.
#[inline(always)]
pub fn schedule(p: &Params, tiling: Tiling) {
    if p.queries.offsets | p.keys.offsets != 0 {
        return hand_out(p, tiling);
    }
    // Every instruction here delays the block's first load, and this copy sheds a third of them.
    let unpacked = |lengths| Lengths { offsets: 0, ..lengths };
    hand_out(&Params { queries: unpacked(p.queries), keys: unpacked(p.keys), ..*p }, tiling)
}

/// Finding the first piece takes a microsecond or two, so it is done while the kernel before this
/// one may still be running, and sent out as a guess. That kernel may yet change the lengths: the
/// guess stands only if they are seen to be the same afterwards.
#[inline(always)]
fn hand_out(p: &Params, tiling: Tiling) {
    let (mut pieces, mut queries) = (Pieces::new(tiling), memory::query_ring(p, tiling));
    let mut guessing = true;
    'restart: loop {
        let mut schedule = Shares::new(p, tiling);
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
            query::load(p, tiling, piece.rows, 0, &mut queries);
            join::record(p, &piece);
        }
    }
    shared::await_copies();
}
