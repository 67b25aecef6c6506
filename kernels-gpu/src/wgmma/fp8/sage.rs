//! SageAttention's scales, which change from one block of tokens to the next.

use core::hint::select_unpredictable;

use fmha_abi::Scores;

use crate::arch::math::{fma, max, min, reciprocal};
use crate::arch::warp;
use crate::attention::bias::OnDemand;
use crate::attention::pack_gqa::ThreadRows;
use crate::attention::score_mod::ScoreMod;
use crate::attention::softmax::RowStats;
use crate::kernel::Kernel;
use crate::kv::sage::{key_scale, query_scale, score_offset};
use crate::kv::scale::Operand;
use crate::tile::{Fragment, STEP};

/// A block of V is taken to have a scale at most 2 to this power below the largest so far, so that O fits
/// in f32. That adds less than O's rounding does.
const SCALE_RANGE: u32 = 30;

/// The scale of V that O counts in. Changing it costs nothing beside the softmax's own factor.
///
/// Positive floats order as their bits do, and as integers they can stay in uniform registers.
#[derive(Clone, Copy)]
pub struct ValueScale {
    present: u32,
    least: u32,
}

impl ValueScale {
    /// Before the first tile, when O is zero.
    pub const START: Self = Self { present: f32::MIN_POSITIVE.to_bits(), least: 0 };

    /// The present scale.
    pub fn get(self) -> f32 {
        f32::from_bits(self.present)
    }

    /// Changes to the `scale` of a tile, which may be anything if no key is visible. Returns the factor for O.
    pub fn change(&mut self, scale: f32) -> f32 {
        let (old, new) = (self.get(), min(max(scale, f32::MIN_POSITIVE), f32::MAX));
        let new = warp::from_lane(new.to_bits(), 0);
        self.least = self.least.max(new.saturating_sub(SCALE_RANGE << 23));
        self.present = new.max(self.least);
        old * reciprocal(self.get())
    }
}

/// Starts loading the scales of the tile at `first_key`: K's for the step of this lane's number, and V's.
pub fn fetch<K: Kernel>(rows: ThreadRows<K>, first_key: u32) -> [f32; 2] {
    let key = first_key + warp::lane() % (K::CONFIG.keys / STEP) * STEP;
    // One load for each, with addresses that all lanes nearly share, keeps fewer registers than a choice.
    [key_scale(rows, Operand::K, key), key_scale(rows, Operand::V, first_key)]
}

fn row_scale<K: Kernel>(rows: ThreadRows<K>, r: usize) -> f32 {
    rows.params().scale * query_scale(rows.params(), rows.get(r))
}

fn row_offset<K: Kernel>(rows: ThreadRows<K>, r: usize) -> f32 {
    rows.params().scale * score_offset(rows.params(), rows.get(r))
}

/// The factor for each row that [`to_scores`] leaves for the softmax.
pub fn pending_scales<K: Kernel>(rows: ThreadRows<K>) -> [f32; 2] {
    if K::CONFIG.scores == Scores::Full {
        [1.0; 2]
    } else {
        [row_scale(rows, 0), row_scale(rows, 1)]
    }
}

/// Turns integer products into scores, all but for the mask rules.
pub fn to_scores<K: Kernel, const S: usize>(
    score_mod: &ScoreMod<K>,
    rows: ThreadRows<K>,
    s: &mut Fragment<S>,
    first_key: u32,
    fetched: f32,
) {
    for step in 0..S {
        let scale = warp::f32_from_lane(fetched, step as u32);
        s.0[step] = s.0[step].map(|bits| bits.to_bits() as i32 as f32 * scale);
    }
    if K::CONFIG.scores == Scores::Full {
        for r in 0..2 {
            let (scale, offset) = (row_scale(rows, r), row_offset(rows, r));
            s.update(r, |product, _| fma(product, scale, offset));
        }
        score_mod.modify(s, first_key, &mut OnDemand::new(rows, first_key, None));
    }
}

/// With plain scores, the mean's term is the same for a whole row and moves only its max.
pub fn restore_mean<K: Kernel>(rows: ThreadRows<K>, stats: &mut [RowStats; 2]) {
    if K::CONFIG.scores == Scores::Plain {
        for r in 0..2 {
            stats[r].max += select_unpredictable(stats[r].sum == 0.0, 0.0, row_offset(rows, r));
        }
    }
}
