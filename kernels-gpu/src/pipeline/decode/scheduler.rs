//! Decode's scheduler: one warp that works out the block's pieces, one ahead. It also loads their Q,
//! except in [`Family::Wide`].

use fmha_abi::{Family, Lengths, Params};

use crate::merge::join;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::Ring;
use crate::pipeline::{memory, query};
use crate::ptx::tma::TensorMap;
use crate::ptx::{block, math, shared};
use crate::schedule::{Piece, Queue, Shares, Validator};
use crate::variant::Variant;

/// Runs the scheduler.
#[inline(always)]
pub fn schedule<V: Variant>(p: &Params, q: TensorMap) {
    if V::TILING.sparse && p.queued != 0 {
        return hand_out_queue::<V>(p, q);
    }
    if p.queries.offsets | p.keys.offsets != 0 {
        return hand_out_shares::<V, 1>(p, q);
    }
    // Every instruction here delays the block's first load, and this copy sheds a third of them. It
    // also has the registers to keep more lengths.
    let unpacked = |lengths| Lengths { offsets: 0, ..lengths };
    hand_out_shares::<V, 4>(
        &Params { queries: unpacked(p.queries), keys: unpacked(p.keys), ..*p },
        q,
    )
}

/// Finding the first piece takes a microsecond or two, so it is done while the kernel before this
/// one may still be running, and sent out as a guess. That kernel may yet change the lengths: the
/// guess stands only if they are seen to be the same afterwards.
#[inline(always)]
fn hand_out_shares<V: Variant, const HELD: usize>(p: &Params, q: TensorMap) {
    let (mut pieces, mut queries) = (Pieces::new(V::TILING), memory::query_ring(p, V::TILING));
    let (validator, mut guessing) = (Validator::new(p, memory::scheduler_words()), true);
    'restart: loop {
        let mut schedule = Shares::<V, HELD>::new(p);
        loop {
            let verdict = validator.verdict();
            let mut sent = pieces.send(schedule.next(), verdict);
            if math::opaque(u32::from(guessing)) != 0 {
                guessing = false;
                block::await_earlier_kernels();
                if !schedule.is_current() {
                    continue 'restart;
                }
                sent = pieces.send_again(sent);
            }
            let (piece, true) = sent.read() else { break 'restart };
            load_queries::<V>(p, q, &piece, &mut queries);
            let piece = sent.piece();
            join::record(p, V::TILING, &piece);
            validator.check::<V>(&piece);
        }
    }
    validator.zero_padding();
    shared::await_copies();
}

/// For prefill. The queue is in the workspace, so there can be no guess.
#[inline(always)]
fn hand_out_queue<V: Variant>(p: &Params, q: TensorMap) {
    let (mut pieces, mut queries) = (Pieces::new(V::TILING), memory::query_ring(p, V::TILING));
    pieces.send(None, true);
    block::await_earlier_kernels();
    let (mut queue, validator) = (Queue::<V>::new(p), Validator::new(p, memory::scheduler_words()));
    loop {
        pieces.await_demand();
        let (verdict, piece) = (validator.verdict(), queue.next());
        let sent = pieces.send(piece, verdict);
        let Some(piece) = piece else { break };
        load_queries::<V>(p, q, &piece, &mut queries);
        validator.check::<V>(&sent.piece());
    }
    queue.leave();
    validator.zero_padding();
    shared::await_copies();
}

#[inline(always)]
fn load_queries<V: Variant>(p: &Params, q: TensorMap, piece: &Piece, ring: &mut Ring) {
    if V::TILING.family != Family::Wide {
        query::load::<V>(p, q, piece.rows, 0, ring);
    }
}
