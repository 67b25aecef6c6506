//! Joins the results of blocks that shared a sequence's keys, within the same launch.
//!
//! There are two levels. The blocks of a cluster share one piece, and join it through shared memory.
//! The pieces of a pass then meet in the workspace, where the last to arrive joins them. Both add in
//! the order of the keys, so the result does not depend on who was first.

pub mod inbox;
mod partial;
mod workspace;

use fmha_abi::DecodeParams;

use self::inbox::Inbox;
use self::partial::{Layout, add_up};
use self::workspace::SlotRow;
use crate::attention::element::Element;
use crate::attention::fragment::{self, Fragment};
use crate::attention::output::Output;
use crate::attention::schedule::{Piece, Place};
use crate::attention::softmax::Mass;
use crate::ptx::block;

/// Takes this block's result for a piece as far towards the output as it can go without waiting for
/// another cluster. The warpgroup calls this together.
#[inline(always)]
pub fn finish<E: Element, const STEPS: usize>(
    p: &DecodeParams,
    piece: &Piece,
    inbox: &mut Inbox,
    sums: &Fragment<STEPS>,
    masses: [Mass; 2],
) {
    let (place, rows, split) = (Place::of_block(p), piece.rows.count(p), piece.split);
    if place.ranks() == 1 {
        for half in 0..2 {
            if fragment::row(half) < rows {
                let quartets = core::array::from_fn(|step| sums.quartet(half, step));
                let (row, first) = (fragment::row(half), fragment::place());
                deliver::<E, STEPS, STEPS>(p, piece, row, first, quartets, masses[half]);
            }
        }
    } else {
        inbox.exchange(place, rows, sums, masses);
        for_own_quartets::<STEPS>(place, rows, |row, quartet| {
            let (sums, mass) =
                add_up(place.ranks(), |rank| inbox.read::<STEPS>(place, rank, row, quartet));
            deliver::<E, STEPS, 1>(p, piece, row, quartet, [sums], mass);
        });
    }
    if place.ranks() > 1 || split.count > 1 {
        // The inbox has been read, so Q may take its place; and the slot is complete.
        block::sync_warpgroup();
    }
    if split.count > 1 && workspace::arrives_last(p, place, split) {
        for_own_quartets::<STEPS>(place, rows, |row, quartet| {
            let read = |index| SlotRow::<STEPS>::new(p, split.slot(index), row).read(quartet);
            let (sums, mass) = add_up(split.count, read);
            Output::<E>::new(p, piece.rows.get(p, row), mass, quartet).write(0, sums);
        });
    }
}

/// Writes a piece's quartets of one row, a step apart from `first` on: to the output if the piece
/// is its whole pass, and else to its workspace slot.
#[inline(always)]
fn deliver<E: Element, const STEPS: usize, const COUNT: usize>(
    p: &DecodeParams,
    piece: &Piece,
    row: u32,
    first: u32,
    quartets: [[f32; 4]; COUNT],
    mass: Mass,
) {
    if piece.split.count == 1 {
        let output = Output::<E>::new(p, piece.rows.get(p, row), mass, first);
        for step in 0..COUNT {
            output.write(step as u32, quartets[step]);
        }
    } else {
        SlotRow::<STEPS>::new(p, piece.split.slot(piece.split.index), row)
            .write(first, quartets, mass);
    }
}

/// Spreads over the warpgroup every quartet of the rows that this block joins.
#[inline(always)]
fn for_own_quartets<const STEPS: usize>(place: Place, rows: u32, mut join: impl FnMut(u32, u32)) {
    let mut task = block::thread() % block::WARPGROUP;
    while task < place.own_rows(rows) * Layout::<STEPS>::QUARTETS {
        let (nth, quartet) = (task / Layout::<STEPS>::QUARTETS, task % Layout::<STEPS>::QUARTETS);
        join(nth * place.ranks() + place.rank, quartet);
        task += block::WARPGROUP;
    }
}
