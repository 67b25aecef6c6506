//! Joins the results of warps and blocks that shared a sequence's keys, within the same launch.
//!
//! There are two levels. The warps of a cluster share one piece, and join it through shared memory.
//! The pieces of a pass then meet in the workspace, where the last to arrive joins them. Both add in
//! a fixed order, so the result does not depend on who was first.

pub mod inbox;
mod partial;
mod workspace;

use fmha_abi::DecodeParams;

use self::inbox::Inbox;
use self::partial::{Layout, Partial};
use self::workspace::SlotRow;
use crate::attention::element::Element;
use crate::attention::fragment::{self, Fragment, QUAD};
use crate::attention::output::Output;
use crate::attention::schedule::{Piece, Place};
use crate::attention::softmax::Mass;
use crate::ptx::block;
use crate::variant::Variant;

/// Takes this block's result for a piece as far towards the output as it can go without waiting for
/// another cluster. The warpgroup calls this together.
#[inline(always)]
pub fn finish<V: Variant, const STEPS: usize>(
    p: &DecodeParams,
    piece: &Piece,
    inbox: &mut Inbox,
    sums: &Fragment<STEPS>,
    masses: [Mass; 2],
) {
    // A merge is bound by latency, so it keeps many loads in flight: a few rows have many parts,
    // and many rows have more quartets than there are threads.
    if V::TILING.parts() > 1 {
        join::<V, STEPS, 1, 4, 16>(p, piece, inbox, sums, masses);
    } else {
        join::<V, STEPS, 4, 2, 4>(p, piece, inbox, sums, masses);
    }
}

/// A thread joins `COUNT` quartets at a time, from `NEAR` parts in the inbox or `FAR` in the workspace.
#[inline(always)]
fn join<V: Variant, const STEPS: usize, const COUNT: usize, const NEAR: usize, const FAR: usize>(
    p: &DecodeParams,
    piece: &Piece,
    inbox: &mut Inbox,
    sums: &Fragment<STEPS>,
    masses: [Mass; 2],
) {
    let (place, rows, split) = (Place::of_block(p), piece.rows.count(p), piece.split);
    let senders = place.ranks() * V::TILING.parts();
    if V::TILING.parts() == 1 && senders == 1 {
        for half in 0..2 {
            let row = fragment::row(V::TILING, half);
            if row < rows {
                let partial = Partial::of_row(sums, masses, half);
                deliver::<V::Element, STEPS, _>(p, piece, row, fragment::place(), &partial);
            }
        }
    } else {
        inbox.exchange(V::TILING, place, rows, sums, masses);
        for_own_quartets::<STEPS, COUNT>(
            place,
            rows,
            #[inline(always)]
            |row, first| {
                let read =
                    #[inline(always)]
                    |sender| inbox.read::<STEPS, COUNT>(V::TILING, place, sender, row, first);
                deliver::<V::Element, STEPS, _>(
                    p,
                    piece,
                    row,
                    first,
                    &Partial::add_up::<NEAR>(senders, read),
                );
            },
        );
    }
    // After this, Q may be replaced, and the workspace slot is complete.
    block::sync_warpgroup();
    if split.count > 1 && workspace::arrives_last(p, place, split) {
        for_own_quartets::<STEPS, COUNT>(
            place,
            rows,
            #[inline(always)]
            |row, first| {
                let read =
                    #[inline(always)]
                    |index| SlotRow::<STEPS>::new(p, split.slot(&p.sharing, index), row).read::<COUNT>(first);
                write_output::<V::Element, _>(
                    p,
                    piece,
                    row,
                    first,
                    &Partial::add_up::<FAR>(split.count, read),
                );
            },
        );
    }
}

/// Writes a piece's result: to the output if the piece is its whole pass, and else to its slot.
#[inline(always)]
fn deliver<E: Element, const STEPS: usize, const COUNT: usize>(
    p: &DecodeParams,
    piece: &Piece,
    row: u32,
    first: u32,
    partial: &Partial<COUNT>,
) {
    if piece.split.count == 1 {
        write_output::<E, _>(p, piece, row, first, partial);
    } else {
        SlotRow::<STEPS>::new(p, piece.split.slot(&p.sharing, piece.split.index), row).write(first, partial);
    }
}

#[inline(always)]
fn write_output<E: Element, const COUNT: usize>(
    p: &DecodeParams,
    piece: &Piece,
    row: u32,
    first: u32,
    whole: &Partial<COUNT>,
) {
    let output = Output::<E>::new(p, piece.rows.get(p, row), whole.mass, first);
    for step in 0..COUNT {
        output.write(step as u32, whole.quartets[step]);
    }
}

/// Spreads over the warpgroup the rows that this block joins, as a row and the first of `COUNT`
/// quartets that lie a step apart.
#[inline(always)]
fn for_own_quartets<const STEPS: usize, const COUNT: usize>(
    place: Place,
    rows: u32,
    mut join: impl FnMut(u32, u32),
) {
    let per_row = Layout::<STEPS>::QUARTETS / COUNT as u32;
    let mut task = block::thread() % block::WARPGROUP;
    while task < place.own_rows(rows) * per_row {
        let (nth, within) = (task / per_row, task % per_row);
        join(nth * place.ranks() + place.rank, within / QUAD * QUAD * COUNT as u32 + within % QUAD);
        task += block::WARPGROUP;
    }
}
