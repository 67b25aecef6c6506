//! From q.k to a score: scale, soft cap, ALiBi and mask.

use core::f32::consts::LOG2_E;
use core::hint::cold_path;

use fmha_abi::{DecodeParams, Tiling};

use super::fragment::{self, Fragment, STEP_COLUMNS};
use super::visible::{self, Visible};
use crate::ptx::math::{exp2, fma, reciprocal};
use crate::schedule::Piece;

/// What a thread must know to score its two rows.
pub struct Scorer<'a> {
    p: &'a DecodeParams,
    rows: [RowRules; 2],
}

struct RowRules {
    position: i32,
    slope: f32,
    visible: Visible,
}

impl<'a> Scorer<'a> {
    /// For the rows of a piece.
    #[inline(always)]
    pub fn new(p: &'a DecodeParams, tiling: Tiling, piece: &Piece) -> Self {
        let keys = piece.sequence.keys;
        let rules = |half| {
            let row = piece.rows.get(p, fragment::row(tiling, half));
            let position = visible::position(&p.rules, row.token, p.q_len, keys);
            let visible = Visible::from_position(&p.rules, position, keys);
            RowRules { position, slope: row.lookup(&p.slopes, 0.0), visible }
        };
        Self { p, rows: [rules(0), rules(1)] }
    }

    /// Whether both rows see all `count` keys from `first_key` on.
    #[inline(always)]
    pub fn sees_all(&self, first_key: u32, count: u32) -> bool {
        self.rows[0].visible.covers(first_key, count)
            & self.rows[1].visible.covers(first_key, count)
    }

    /// Turns the products with the tile at `first_key` into scores, -inf where a key is hidden.
    #[inline(always)]
    pub fn apply<const STEPS: usize>(&self, tile: &mut Fragment<STEPS>, first_key: u32) {
        let p = self.p;
        for half in 0..2 {
            tile.update(half, |product, _| product * p.scale);
        }
        if p.softcap != 0.0 {
            cold_path();
            soft_cap(tile, p.softcap);
        }
        let own_key = first_key + fragment::first_column(fragment::place());
        if p.slopes.address != 0 {
            cold_path();
            for (half, row) in self.rows.iter().enumerate() {
                let lead = (row.position - own_key as i32) as f32;
                tile.update(half, |score, offset| {
                    fma(-row.slope, (lead - offset as f32).abs(), score)
                });
            }
        }
        if !self.sees_all(first_key, STEPS as u32 * STEP_COLUMNS) {
            cold_path();
            for (half, row) in self.rows.iter().enumerate() {
                let words = [0, 1, 2, 3].map(|word| row.visible.bits(own_key + word * 32));
                tile.update(half, |score, offset| {
                    let seen = words[offset as usize / 32] & (1 << (offset % 32)) != 0;
                    if seen { score } else { f32::NEG_INFINITY }
                });
            }
        }
    }
}

/// Replaces each score by `cap * tanh(score / cap)`. The hardware's tanh keeps 11 bits, which a cap
/// of 50 would turn into weights that are 2% off, so this builds its own from an exponential.
#[inline(always)]
fn soft_cap<const STEPS: usize>(tile: &mut Fragment<STEPS>, cap: f32) {
    // The exponential form is off by about 2e-7 of the cap. Up to this cap, that does not show.
    const SMALL_CAP: f32 = 256.0;
    let inverse = reciprocal(cap);
    let capped =
        |score: f32| fma(-2.0, reciprocal(1.0 + exp2(score * (inverse * 2.0 * LOG2_E))), 1.0) * cap;
    if cap <= SMALL_CAP {
        for half in 0..2 {
            tile.update(half, |score, _| capped(score));
        }
        return;
    }
    for half in 0..2 {
        tile.update(half, |score, _| {
            // Near zero, the Taylor series has no such error.
            let square = (score * inverse) * (score * inverse);
            let series =
                fma(square, fma(square, fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0), 1.0);
            if square < 0.04 { score * series } else { capped(score) }
        });
    }
}
