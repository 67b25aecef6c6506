//! The softmax role: scores come from tensor memory, and weights go back to it.

use core::f32::consts::LN_2;

use fmha_abi::{Family, PANEL_COLUMNS, Params};

use super::columns::{self, Columns, PACKED_STEP};
use super::tcgen05;
use crate::attention::fragment::{self, Fragment, STEP_COLUMNS};
use crate::attention::score::Scorer;
use crate::attention::skip::Skipper;
use crate::attention::softmax::{Factors, HEADROOM_EXPONENT, Mass, Softmax, rescale};
use crate::pipeline::ring::Vacancy;
use crate::ptx::{block, math, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

const PANEL_STEPS: usize = (PANEL_COLUMNS / STEP_COLUMNS) as usize;

/// Zeroes this warp's weights, if it only ever writes a part of them.
#[inline(always)]
pub fn clear_weights<V: Variant>(columns: &Columns) {
    if V::TILING.parts() > 1 {
        let weights = columns.base.column(columns.weights.peek_vacancy().address);
        for step in 0..V::TILING.keys / STEP_COLUMNS {
            // SAFETY: no product has started.
            unsafe { tcgen05::store_packed(weights.column(step * PACKED_STEP), [0; 4]) };
        }
        tcgen05::await_stores();
    }
}

/// This warp's masses over a piece. `KEY_STEPS` is its part of a tile.
#[inline(always)]
pub fn attend<V: Variant, const KEY_STEPS: usize>(
    p: &Params,
    piece: &Piece,
    columns: &mut Columns,
) -> [Mass; 2] {
    let own_step = fragment::part(V::TILING) * KEY_STEPS as u32;
    let (scorer, mut softmax, mut skipper) =
        (Scorer::new::<V>(p, piece), Softmax::START, Skipper::new::<V>(piece));
    let scale = scorer.pending_scale::<V>();
    // Rescaling takes the sums out of tensor memory and back. Decode's weights have no room to avoid it.
    let is_lazy = V::TILING.family != Family::Decode && p.lazy_maximum != 0;
    let slack = if is_lazy { HEADROOM_EXPONENT as f32 * LN_2 } else { 0.0 };

    for index in 0..piece.tile_count() {
        let first_key = piece.first_key(V::TILING, index) + own_step * STEP_COLUMNS;
        let mut tables = scorer.tables(first_key);
        let mut tile = take_scores::<KEY_STEPS>(columns, own_step);
        scorer.apply::<V, _>(&mut tile, first_key, &mut tables);
        if !skipper.keeps::<V, _>(p, &tile, scale) {
            hand_over::<V>(columns.weights.await_vacancy(), false);
            continue;
        }
        let (weights, factors) = softmax.step_with_slack::<V, _>(&tile, scale, slack);
        let packed = weights.pack::<V::Element>();

        let weights = columns.weights.await_vacancy();
        tcgen05::fence_after_sync();
        for step in 0..KEY_STEPS {
            let to = columns.base.column(weights.address + (own_step + step as u32) * PACKED_STEP);
            for slab in 0..V::TILING.slabs() {
                // SAFETY: the slot is empty.
                unsafe { tcgen05::store_packed(to.half(slab), packed.0[step]) };
            }
        }
        // The first tile's product replaces the sums.
        if index > 0 && factors.is_some() {
            rescale_sums::<V>(columns, factors);
        }
        tcgen05::await_stores();
        hand_over::<V>(weights, true);
    }
    skipper.report::<V>(p, piece);
    softmax.total::<V>()
}

/// Passes the slot of weights on, and says whether the tile was `kept`.
#[inline(always)]
fn hand_over<V: Variant>(weights: Vacancy, kept: bool) {
    if V::SPEC.skips && block::thread() == block::WARPGROUP {
        // SAFETY: the products warp read the last word before it freed the slot.
        unsafe { shared::store(columns::keeps_tile(), kept.into()) };
    }
    before_arrival();
    weights.filled.arrive_if(warp::elect());
}

/// Gives `take` the first column of each panel and this warp's sums there, after [`attend`].
#[inline(always)]
pub fn for_each_panel<V: Variant>(
    piece: &Piece,
    columns: &Columns,
    take: impl Fn(u32, Fragment<PANEL_STEPS>),
) {
    columns.weights.peek_vacancy();
    tcgen05::fence_after_sync();
    for panel in 0..math::opaque(V::TILING.value_dim / PANEL_COLUMNS) {
        math::keep_rolled();
        let column = panel * PANEL_COLUMNS;
        let sums = match piece.tile_count() {
            0 => Fragment::ZERO,
            // SAFETY: the last product is done, and the next waits for this warp's weights.
            _ => Fragment(unsafe { tcgen05::load(columns.sums(columns.own_tile, column)) }),
        };
        take(column, sums);
    }
}

/// Loads this warp's part of the next tile of scores, and frees its slot.
#[inline(always)]
fn take_scores<const KEY_STEPS: usize>(
    columns: &mut Columns,
    own_step: u32,
) -> Fragment<KEY_STEPS> {
    let scores = columns.scores.await_stage();
    tcgen05::fence_after_sync();
    // SAFETY: the product is done, and the slot is held.
    let tile =
        unsafe { tcgen05::load(columns.base.column(scores.address() + own_step * STEP_COLUMNS)) };
    before_arrival();
    Fragment(tile)
}

/// Rescales the sums in place, a panel at a time. The caller holds the empty slot of weights.
#[inline(always)]
fn rescale_sums<V: Variant>(columns: &Columns, factors: Factors) {
    for panel in 0..math::opaque(V::TILING.value_dim / PANEL_COLUMNS) {
        math::keep_rolled();
        let start = columns.sums(columns.own_tile, panel * PANEL_COLUMNS);
        // SAFETY: no product is running on the sums, and the caller awaits the stores.
        unsafe {
            let mut sums = Fragment::<PANEL_STEPS>(tcgen05::load(start));
            rescale(&mut sums, factors);
            for step in 0..PANEL_STEPS {
                tcgen05::store(start.column(step as u32 * STEP_COLUMNS), sums.0[step]);
            }
        }
    }
}

/// One lane arrives for the warp, so all must have finished and fenced.
#[inline(always)]
fn before_arrival() {
    tcgen05::fence_before_sync();
    warp::sync();
}
