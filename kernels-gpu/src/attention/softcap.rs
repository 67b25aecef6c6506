//! The soft cap, `cap * tanh(score / cap)`.
//!
//! The hardware's tanh keeps 11 bits, which a cap of 50 would turn into probabilities that are 2% off.

use core::f32::consts::LOG2_E;
use core::hint::{cold_path, select_unpredictable};

use fmha_abi::{CapSeries, SMALL_SOFTCAP};

use crate::arch::math::{exp2, fma, max_magnitude, opaque, reciprocal};
use crate::arch::warp;
use crate::tile::Fragment;

/// Caps each `q.k`, up to a factor that the softmax's scale has.
///
/// The unit that does exponentials bounds the softmax already. Most scores are well below the cap, and a
/// polynomial leaves it alone for those. Each result depends on its own score only.
pub fn apply_unscaled<const STEPS: usize>(s: &mut Fragment<STEPS>, series: &CapSeries) {
    let CapSeries { range, terms: [k, p, q], amplitude, to_exponent } = *series;
    let near = |x: f32| {
        let u = fma(x, x, k);
        -x * fma(u, fma(u, u, p), q)
    };
    let far = |x: f32| tanh(x * to_exponent) * amplitude;
    // A branch for each row keeps ptxas from running out of registers with all scores at once.
    let is_near = [0, 1].map(|r| !warp::any(s.reduce(r, max_magnitude) > range));
    for r in 0..2 {
        if is_near[r] {
            s.update(r, |x, _| near(x));
        } else {
            cold_path();
            s.update(r, |x, _| select_unpredictable(x.abs() <= range, near(x), far(x)));
        }
    }
}

/// Caps each score, for any `cap`.
pub fn apply<const STEPS: usize>(s: &mut Fragment<STEPS>, cap: f32) {
    let inverse = reciprocal(cap);
    let capped = |score: f32| tanh(score * (inverse * 2.0 * LOG2_E)) * cap;
    // A branch for each row keeps ptxas from running out of registers with all scores at once.
    for r in 0..2 {
        if f32::from_bits(opaque(cap.to_bits())) <= SMALL_SOFTCAP {
            s.update(r, |score, _| capped(score));
            continue;
        }
        s.update(r, |score, _| {
            // The Taylor series errs in proportion to the score, and not to the cap.
            let square = (score * inverse) * (score * inverse);
            let series =
                fma(square, fma(square, fma(square, -17.0 / 315.0, 2.0 / 15.0), -1.0 / 3.0), 1.0);
            select_unpredictable(square < 0.04, score * series, capped(score))
        });
    }
}

/// `tanh(x)` to within 2e-7, from the `exponent` `2 * x * log2(e)`.
fn tanh(exponent: f32) -> f32 {
    fma(-2.0, reciprocal(1.0 + exp2(exponent)), 1.0)
}
