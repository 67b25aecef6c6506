//! From `q.k` to a score: the scale, the score modifiers and the mask.

use core::hint::cold_path;

use fmha_abi::Scores;

use super::bias::{BiasAndMask, apply_tail_mask};
use super::mask::{ColumnKeys, KeySet, mask, mask_outside, range_ends};
use super::pack_gqa::ThreadRows;
use super::softcap;
use super::softmax::{Scales, UNSCALED};
use crate::arch::math::fma;
use crate::arch::{global, warp};
use crate::kernel::Kernel;
use crate::tile::{self, Fragment, STEP};

/// What a thread must know to score its two rows. What few tiles need is worked out anew for them,
/// which keeps it out of the registers.
pub struct ScoreMod<'a, K> {
    rows: ThreadRows<'a, K>,
    /// Columns that every row sees.
    unmasked: KeySet,
    scale: f32,
}

impl<'a, K: Kernel> ScoreMod<'a, K> {
    /// For `rows` that all see the `unmasked` columns, with this factor on `q.k`.
    pub fn new(rows: ThreadRows<'a, K>, unmasked: KeySet, scale: f32) -> Self {
        Self { rows, unmasked, scale }
    }

    /// The same for the rows of the warp's fragment number `index`.
    #[cfg(feature = "sm80")]
    pub fn of_fragment(&self, index: usize) -> Self {
        Self { rows: self.rows.of_fragment(index), ..*self }
    }

    /// The factor on `q.k`.
    pub fn scales(&self) -> Scales {
        [self.scale; 2]
    }

    /// The factor that [`Self::apply`] leaves for the softmax, where it joins a multiply-add.
    pub fn pending_scales(&self) -> Scales {
        if K::CONFIG.scores == Scores::Full { UNSCALED } else { self.scales() }
    }

    /// Whether the mask rules let every row see all `count` keys from `first_key` on.
    pub fn is_unmasked(&self, first_key: u32, count: u32) -> bool {
        self.unmasked.covers(first_key, count)
    }

    /// Whether [`Self::apply`] would do nothing to the tile at `first_key`.
    #[cfg(feature = "sm80")]
    pub fn leaves_alone(&self, first_key: u32) -> bool {
        K::CONFIG.scores == Scores::Plain && self.is_unmasked(first_key, K::CONFIG.keys)
    }

    /// Whether [`Self::apply`] would only scale the tile at `first_key`.
    pub fn only_scales(&self, first_key: u32, inputs: &impl BiasAndMask) -> bool {
        inputs.column_keys().is_none_or(ColumnKeys::has_no_gap)
            & (self.rows.params().has_score_mods == 0)
            & self.is_unmasked(first_key, K::CONFIG.keys)
    }

    /// Turns `Q K^T` for the tile at `first_key` into scores, -inf where a key is hidden.
    pub fn apply<const STEPS: usize>(
        &self,
        s: &mut Fragment<STEPS>,
        first_key: u32,
        inputs: &mut impl BiasAndMask,
    ) {
        if K::CONFIG.scores == Scores::Full {
            *s = s.map(|_, product| product * self.scale);
            if self.rows.params().has_score_mods != 0 {
                cold_path();
                self.modify(s, first_key, inputs);
            }
        } else if K::CONFIG.scores == Scores::Capped {
            softcap::apply_unscaled(s, &self.rows.params().cap_series);
        }
        self.mask(s, first_key, inputs.column_keys());
    }

    /// The middle part of [`Self::apply`]: every score modifier, in order.
    pub fn modify<const STEPS: usize>(
        &self,
        s: &mut Fragment<STEPS>,
        first_key: u32,
        inputs: &mut impl BiasAndMask,
    ) {
        let params = self.rows.params();
        if params.device_scale != 0 {
            // SAFETY: the host checked that it is one f32.
            let scale = f32::from_bits(unsafe { global::load_u32_cached(params.device_scale) });
            *s = s.map(|_, score| score * scale);
        }
        if params.softcap != 0.0 {
            softcap::apply(s, params.softcap);
        }
        if params.bias.tensor.address != 0 {
            inputs.add_bias(s);
        }
        if params.slopes.address != 0 {
            self.add_alibi(s, first_key, inputs.column_keys());
        }
        if params.mask.address != 0 {
            mask(s, |r, word| inputs.mask_word(r, word));
        }
        if params.tail_mask.keys != 0 {
            apply_tail_mask(self.rows, s, first_key);
        }
    }

    /// Its last part: hides what the mask rules or a list hide.
    pub fn mask<const STEPS: usize>(
        &self,
        s: &mut Fragment<STEPS>,
        first_key: u32,
        keys: Option<ColumnKeys>,
    ) {
        if let Some(keys) = keys
            && keys.is_listed()
        {
            keys.mask(s);
        } else if !self.is_unmasked(first_key, STEPS as u32 * STEP) {
            cold_path();
            let rows = self.rows;
            let position = |r| rows.position(rows.get(r));
            let (params, sequence) = (rows.params(), rows.block().sequence());
            let ends = range_ends::<K, 2>(params, sequence, || [position(0), position(1)]);
            let seen = |r: usize| KeySet::columns::<K>(params, position(r), ends[r], rows.keys());
            mask_outside(s, first_key, [seen(0), seen(1)]);
        }
    }

    fn add_alibi<const STEPS: usize>(
        &self,
        s: &mut Fragment<STEPS>,
        first_key: u32,
        keys: Option<ColumnKeys>,
    ) {
        let own_key = first_key + tile::first_column();
        for r in 0..2 {
            let row = self.rows.get(r);
            let (slope, position) = (row.slope(self.rows.params()), self.rows.position(row));
            let lead = (position - own_key as i32) as f32;
            // A branch for each row keeps ptxas from running out of registers with all keys at once.
            if keys.is_some() && !warp::any(slope != 0.0) {
                continue;
            }
            s.update(r, |score, offset| {
                let distance = match keys {
                    None => lead - offset as f32,
                    Some(keys) => (position - keys.key(offset) as i32) as f32,
                };
                fma(-slope, distance.abs(), score)
            });
        }
    }
}
