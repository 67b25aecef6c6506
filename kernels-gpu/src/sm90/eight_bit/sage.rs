//! SageAttention's scales, which change from one block of tokens to the next.

use core::hint::select_unpredictable;

use fmha_abi::Scores;

use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::attention::rows::OwnRows;
use crate::attention::sage::{query_scale, score_offset};
use crate::attention::scales::of_token;
use crate::attention::score::Scorer;
use crate::attention::softmax::Mass;
use crate::ptx::math::{fma, max, min, reciprocal};
use crate::ptx::warp;
use crate::variant::Variant;

/// A block of V is taken to have a scale at most 2 to this power below the largest so far, so that the
/// sums fit in f32. That adds less than their rounding does.
const SCALE_RANGE: u32 = 30;

/// The scale of V that the sums count in. Changing it costs nothing beside the softmax's own factor.
///
/// Positive floats order as their bits do, and as integers they can stay in uniform registers.
#[derive(Clone, Copy)]
pub struct Unit {
    present: u32,
    least: u32,
}

impl Unit {
    /// Before the first tile, when the sums are zero.
    pub const START: Self = Self { present: f32::MIN_POSITIVE.to_bits(), least: 0 };

    /// The present scale.
    #[inline(always)]
    pub fn scale(self) -> f32 {
        f32::from_bits(self.present)
    }

    /// Changes to the `scale` of a tile, which may be anything if no key is visible. Returns the factor
    /// for the sums.
    #[inline(always)]
    pub fn change(&mut self, scale: f32) -> f32 {
        let (old, new) = (
            self.scale(),
            warp::from_lane(min(max(scale, f32::MIN_POSITIVE), f32::MAX).to_bits(), 0),
        );
        self.least = self.least.max(new.saturating_sub(SCALE_RANGE << 23));
        self.present = new.max(self.least);
        old * reciprocal(self.scale())
    }
}

/// Starts loading the scales of the tile at `first_key`: K's for the step of this lane's number, and V's.
#[inline(always)]
pub fn fetch(own: OwnRows, first_key: u32) -> [f32; 2] {
    let (p, lane) = (own.p, warp::lane());
    let key = first_key + lane % (own.tiling.keys / STEP_COLUMNS) * STEP_COLUMNS;
    let at = |key| [own.rows.sequence, key, own.rows.kv_head];
    // One load for each, with addresses that all lanes nearly share, keeps fewer registers than a choice.
    [
        of_token(&p.k_scale, key < own.keys, at(key)),
        of_token(&p.v_scale, first_key < own.keys, at(first_key)),
    ]
}

#[inline(always)]
fn row_scale(own: OwnRows, half: usize) -> f32 {
    own.p.scale * query_scale(own.p, own.get(half))
}

#[inline(always)]
fn offset(own: OwnRows, half: usize) -> f32 {
    own.p.scale * score_offset(own.p, own.get(half))
}

/// The factor for each row that [`score`] leaves for the softmax.
#[inline(always)]
pub fn pending_scales<V: Variant>(own: OwnRows) -> [f32; 2] {
    if V::SCORES == Scores::Full { [1.0; 2] } else { [row_scale(own, 0), row_scale(own, 1)] }
}

/// Turns integer products into scores, as far as the rules.
#[inline(always)]
pub fn score<V: Variant, const STEPS: usize>(
    scorer: &Scorer,
    own: OwnRows,
    tile: &mut Fragment<STEPS>,
    first_key: u32,
    fetched: f32,
) {
    for step in 0..STEPS {
        let scale = warp::f32_from_lane(fetched, step as u32);
        tile.0[step] = tile.0[step].map(|bits| bits.to_bits() as i32 as f32 * scale);
    }
    if V::SCORES == Scores::Full {
        for half in 0..2 {
            let (scale, offset) = (row_scale(own, half), offset(own, half));
            tile.update(half, |product, _| fma(product, scale, offset));
        }
        scorer.apply_options::<V, _>(tile, first_key, &mut scorer.tables(first_key));
    }
}

/// With plain scores, the mean's term is the same for a whole row and moves only its maximum.
#[inline(always)]
pub fn restore_mean<V: Variant>(own: OwnRows, masses: &mut [Mass; 2]) {
    if V::SCORES == Scores::Plain {
        for half in 0..2 {
            masses[half].max +=
                select_unpredictable(masses[half].sum == 0.0, 0.0, offset(own, half));
        }
    }
}
