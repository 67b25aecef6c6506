//! The online softmax.
//!
//! Finding a tile's row max takes a third of the time, and soon changes little. So a *lazy* step first tries
//! the max that it has, and looks at the row sum, which is needed anyway, to see whether P grew too large.

use core::f32::consts::{LN_2, LOG2_E};
use core::hint::{cold_path, select_unpredictable};
use core::marker::PhantomData;

use fmha_abi::{HEADROOM_EXPONENT, Scores};

use crate::arch::element::{Element, F16};
use crate::arch::math::{exp2, fma, log2, max, max_magnitude, min, reciprocal};
use crate::arch::warp;
use crate::kernel::{Kernel, Params};
use crate::tile::{Fragment, Packed, quad_reduce};

/// Up to this row max, [`fused_exponent`] errs by less than half of what rounding P to f16 does.
const FUSED_RANGE: f32 = 2048.0;

/// A tile's own max counts as at most this far below its row's, so that O fits in f32.
const DEEPEST_MAX: f32 = 20.0;

/// The most that rounding to either 16-bit type changes P by, relative to it.
const P_ROUNDING: f32 = 1.0 / 256.0;

/// The factor that makes scores of each of a thread's two rows.
pub type Scales = [f32; 2];

/// For what are scores already.
pub const UNSCALED: Scales = [1.0; 2];

/// The row max and row sum of the keys seen so far.
#[derive(Clone, Copy)]
pub struct RowStats {
    /// The largest score, or near it.
    pub max: f32,
    /// The sum of P, which is relative to `max`.
    pub sum: f32,
}

impl RowStats {
    /// No keys. The max is finite so that a hidden key's P is exp(-inf) and not NaN.
    pub const EMPTY: Self = Self { max: f32::MIN, sum: 0.0 };

    /// Raises the max to at least `score`. Returns the factor for O.
    pub fn raise(&mut self, score: f32) -> f32 {
        self.rebase(max(self.max, score))
    }

    /// Makes P relative to `max` from now on. Returns the factor for O.
    fn rebase(&mut self, max: f32) -> f32 {
        let old = core::mem::replace(&mut self.max, max);
        let factor = self.relative(old);
        self.sum *= factor;
        factor
    }

    /// `exp(score - max)`.
    pub fn relative(self, score: f32) -> f32 {
        exp2((score - self.max) * LOG2_E)
    }

    /// The same, with NaN for all that follows from it unless the input `is_valid`.
    pub fn or_nan(self, is_valid: bool) -> Self {
        Self { sum: select_unpredictable(is_valid, self.sum, f32::NAN), ..self }
    }

    /// Adds the sink. Returns the factor from O to the output, and the stats with P as one at the max.
    pub fn finish<E: Element>(mut self, sink: f32) -> (f32, Self) {
        let (factor, exponent) = (self.raise(sink), E::KIND.p_exponent());
        self.sum += exp2(exact_exponent(sink, self.max, exponent));
        (factor * self.inverse(), Self { sum: self.sum / (1 << exponent) as f32, ..self })
    }

    /// `1 / sum`, or zero when there are no keys.
    pub fn inverse(self) -> f32 {
        if self.sum == 0.0 { 0.0 } else { reciprocal(self.sum) }
    }

    /// The natural logarithm of the sum of exponentials.
    pub fn lse(self) -> f32 {
        fma(log2(self.sum), LN_2, self.max)
    }
}

/// If any row max in the warp was raised, each row's factor for O.
#[derive(Clone, Copy)]
#[must_use = "O is still relative to the old row max"]
pub struct Rescale(pub Option<[f32; 2]>);

impl Rescale {
    /// Brings O to the new row max.
    pub fn apply<const STEPS: usize>(self, o: &mut Fragment<STEPS>) {
        if let Some(factors) = self.0 {
            for r in 0..2 {
                o.update(r, |value, _| value * factors[r]);
            }
        }
    }
}

/// From a kernel's P to the P that every kernel with its output type has in partial results.
pub fn to_common_exponent<K: Kernel>() -> f32 {
    (1 << K::CONFIG.element.p_exponent()) as f32 / (1 << K::CONFIG.p_exponent) as f32
}

/// Rounds P for the kernel's 16-bit MMA.
pub fn to_operand<K: Kernel, const N: usize>(p: &Fragment<N>) -> Packed<N> {
    if K::CONFIG.operand() == F16::KIND { p.pack::<F16>() } else { p.pack::<K::Element>() }
}

/// A tile's P under the row max as it was.
struct LazyP<const STEPS: usize> {
    p: Packed<STEPS>,
    sums: [f32; 2],
    is_in_range: bool,
}

/// The running state of a thread's two rows. Each lane of a quad sums its own columns.
///
/// Each step takes `s * scales` as its scores: plain ones are cheapest scaled here.
pub struct Softmax<K>([RowStats; 2], PhantomData<K>);

impl<K: Kernel> Softmax<K> {
    /// Before the first tile.
    pub const START: Self = Self([RowStats::EMPTY; 2], PhantomData);
    const EXPONENT: u32 = K::CONFIG.p_exponent;

    /// A tile's P.
    pub fn step<const N: usize>(
        &mut self,
        s: &Fragment<N>,
        scales: Scales,
    ) -> (Fragment<N>, Rescale) {
        self.step_under(s.max(scales), s, scales, 0.0)
    }

    /// The same where `s` may be a part of a tile, and a row's quad has its largest score among their `tile_max`.
    /// The row max stays while no score is more than `slack` above it. That spares rescaling O, and keeps no
    /// second copy of S.
    pub fn step_under<const N: usize>(
        &mut self,
        tile_max: [f32; 2],
        s: &Fragment<N>,
        scales: Scales,
        slack: f32,
    ) -> (Fragment<N>, Rescale) {
        let rescale = self.raise(tile_max, slack);
        (self.exponentiate(s, scales), rescale)
    }

    /// [`Self::step`], but it keeps the row max unless P might then be too large. It rescales `o` itself,
    /// which spares the usual case a second branch.
    pub fn lazy_step<const N: usize, const O: usize>(
        &mut self,
        params: &Params,
        s: &Fragment<N>,
        scales: Scales,
        o: &mut Fragment<O>,
    ) -> Packed<N> {
        if params.lazy_max != 0
            && let LazyP { p, sums, is_in_range: true } = self.lazy_p(s, scales, true)
        {
            // Added before the branch, the sums make ptxas bunch the exponentials up.
            self.add(sums);
            return p;
        }
        cold_path();
        self.rescaling_step(s, scales, o)
    }

    /// The same for `M` fragments of rows, with one branch for all. The first tile has no max to keep.
    #[cfg(feature = "sm80")]
    pub fn lazy_steps<const M: usize, const N: usize, const O: usize>(
        each: &mut [Self; M],
        params: &Params,
        is_first: bool,
        s: &[Fragment<N>; M],
        scales: Scales,
        o: &mut [Fragment<O>; M],
    ) -> [Packed<N>; M] {
        use core::array::from_fn;
        if !is_first & (params.lazy_max != 0) {
            let lazy: [_; M] = from_fn(|m| each[m].lazy_p(&s[m], scales, true));
            if (0..M).fold(true, |all, m| all & lazy[m].is_in_range) {
                return from_fn(|m| {
                    each[m].add(lazy[m].sums);
                    Packed(lazy[m].p.0)
                });
            }
        }
        cold_path();
        from_fn(|m| each[m].rescaling_step(&s[m], scales, &mut o[m]))
    }

    /// The first half of a lazy step, and whether that was all. If it was not, or is not `allowed` in
    /// every lane, nothing has changed and a [`Self::step`] must follow.
    pub fn try_lazy_step<const N: usize>(
        &mut self,
        s: &Fragment<N>,
        scales: Scales,
        allowed: bool,
    ) -> (Packed<N>, bool) {
        let LazyP { p, sums, is_in_range } = self.lazy_p(s, scales, allowed);
        self.add(if is_in_range { sums } else { [0.0; 2] });
        (p, is_in_range)
    }

    /// Each row's largest score, from the `p` of the last step. Its rounding can make that 0.008 too low.
    pub fn max_scores<const N: usize>(&self, p: &Packed<N>) -> [f32; 2] {
        let score = |r: usize| {
            let p = p.max::<K::Element>(r) / (1 << Self::EXPONENT) as f32;
            // It may have been rounded up. A P of one is the max's own, and exact.
            let at_most = min(p, max(p * (1.0 - P_ROUNDING), 1.0));
            fma(log2(at_most), LN_2, self.0[r].max)
        };
        [score(0), score(1)]
    }

    /// The first half of a step whose P will be rounded to e4m3, which has a small range. P is made
    /// relative to the tile's own max, so the factors for O may be above one. `true_max` follows the
    /// row max, and a [`Self::rebase`] to it comes after the last tile.
    pub fn rebase_to_tile<const N: usize>(
        &mut self,
        s: &Fragment<N>,
        scales: Scales,
        true_max: &mut [f32; 2],
    ) -> [f32; 2] {
        let mut factors = [0.0; 2];
        for r in 0..2 {
            let tile_max = quad_reduce(s.reduce(r, max), max) * scales[r];
            true_max[r] = max(true_max[r], tile_max);
            factors[r] = self.0[r].rebase(max(tile_max, true_max[r] - DEEPEST_MAX));
        }
        factors
    }

    /// Makes P relative to `max`. Returns each row's factor for O.
    pub fn rebase(&mut self, max: [f32; 2]) -> [f32; 2] {
        [self.0[0].rebase(max[0]), self.0[1].rebase(max[1])]
    }

    /// The second half of any step.
    pub fn exponentiate<const N: usize>(&mut self, s: &Fragment<N>, scales: Scales) -> Fragment<N> {
        let (s, exponent) = self.exponents(s, scales);
        let (p, sums) = map_and_sum(&s, |r, product| exp2(exponent(r, product)));
        self.add(sums);
        p
    }

    /// The same in two parts. This one gives the logarithm of P, to base 2.
    #[cfg(feature = "wgmma")]
    pub fn logarithms<const N: usize>(&self, s: &Fragment<N>, scales: Scales) -> Fragment<N> {
        let (s, exponent) = self.exponents(s, scales);
        s.map(exponent)
    }

    /// This one turns that into P.
    #[cfg(feature = "wgmma")]
    pub fn exponentiate_in_place<const N: usize>(&mut self, s: &mut Fragment<N>) {
        s.0.as_flattened_mut().iter_mut().for_each(crate::arch::math::exp2_in_place);
        self.add(map_and_sum(s, |_, p| p).1);
    }

    /// Products, and what turns one of row `r` into the logarithm of its P.
    fn exponents<const N: usize>(
        &self,
        s: &Fragment<N>,
        mut scales: Scales,
    ) -> (Fragment<N>, impl Fn(usize, f32) -> f32 + use<K, N>) {
        let (mut s, mut maxima) = (Fragment(s.0), self.0.map(|row| row.max));
        let is_fused = K::CONFIG.scores != Scores::Full;
        if is_fused && warp::any(self.is_past_fused_range()) {
            cold_path();
            s = s.map(|r, product| product * scales[r] - maxima[r]);
            (scales, maxima) = (UNSCALED, [0.0; 2]);
        }
        (s, move |r: usize, product| match is_fused {
            true => fused_exponent(product, scales[r], maxima[r], Self::EXPONENT),
            false => exact_exponent(product * scales[r], maxima[r], Self::EXPONENT),
        })
    }

    /// The max of each row.
    #[cfg(feature = "wgmma")]
    pub fn maxima(&self) -> [f32; 2] {
        self.0.map(|row| row.max)
    }

    /// Takes over the `maxima` of a softmax that has gone on from this one's.
    #[cfg(feature = "wgmma")]
    pub fn follow(&mut self, maxima: [f32; 2]) -> Rescale {
        let is_raised = warp::any((maxima[0] > self.0[0].max) | (maxima[1] > self.0[1].max));
        if is_raised { Rescale(Some(self.rebase(maxima))) } else { Rescale(None) }
    }

    /// Makes both rows NaN unless the input `is_valid`.
    pub fn or_nan(self, is_valid: bool) -> Self {
        Self(self.0.map(|stats| stats.or_nan(is_valid)), PhantomData)
    }

    /// The stats of each whole row, at the [common exponent](to_common_exponent).
    pub fn finish(mut self) -> [RowStats; 2] {
        for stats in &mut self.0 {
            stats.sum = quad_reduce(stats.sum, |a, b| a + b) * to_common_exponent::<K>();
        }
        self.0
    }

    /// A [`Self::step`] that also packs P and rescales `o`.
    pub fn rescaling_step<const N: usize, const O: usize>(
        &mut self,
        s: &Fragment<N>,
        scales: Scales,
        o: &mut Fragment<O>,
    ) -> Packed<N> {
        let (p, rescale) = self.step(s, scales);
        let p = to_operand::<K, N>(&p);
        rescale.apply(o);
        p
    }

    /// S must stay for a second try, so P is packed at once.
    fn lazy_p<const N: usize>(&self, s: &Fragment<N>, scales: Scales, allowed: bool) -> LazyP<N> {
        let (p, sums) = map_and_sum(s, |r, product| {
            exp2(fused_exponent(product, scales[r], self.0[r].max, Self::EXPONENT))
        });
        let p = to_operand::<K, N>(&p);
        let limit = (1 << (Self::EXPONENT + HEADROOM_EXPONENT)) as f32;
        let is_in_range =
            !warp::any(!allowed | self.is_past_fused_range() | (max(sums[0], sums[1]) > limit));
        LazyP { p, sums, is_in_range }
    }

    /// So is a row that has seen no key yet.
    fn is_past_fused_range(&self) -> bool {
        max_magnitude(self.0[0].max, self.0[1].max) > FUSED_RANGE
    }

    fn raise(&mut self, tile_max: [f32; 2], slack: f32) -> Rescale {
        // Beside a large score, the slack itself would be rounded away.
        let is_too_low = |r: usize| match slack {
            0.0 => tile_max[r] > self.0[r].max,
            _ => tile_max[r] - self.0[r].max > slack,
        };
        if !warp::any(is_too_low(0) | is_too_low(1)) {
            return Rescale(None);
        }
        let tile_max = [quad_reduce(tile_max[0], max), quad_reduce(tile_max[1], max)];
        Rescale(Some([self.0[0].raise(tile_max[0]), self.0[1].raise(tile_max[1])]))
    }

    fn add(&mut self, sums: [f32; 2]) {
        self.0[0].sum += sums[0];
        self.0[1].sum += sums[1];
    }
}

/// The logarithm of a P that is `2^at_max` at the `max`. It subtracts before it multiplies, and so is right for any score.
fn exact_exponent(score: f32, max: f32, at_max: u32) -> f32 {
    fma(score - max, LOG2_E, at_max as f32)
}

/// The same in one instruction, for the score `product * scale` under a max within [`FUSED_RANGE`]. It multiplies
/// before it subtracts, so its error grows with the max.
fn fused_exponent(product: f32, scale: f32, max: f32, at_max: u32) -> f32 {
    fma(product, scale * LOG2_E, fma(max, -LOG2_E, at_max as f32))
}

/// Each `exp(r, score)`, and this thread's sum of them for each row.
fn map_and_sum<const N: usize>(
    s: &Fragment<N>,
    exp: impl Fn(usize, f32) -> f32,
) -> (Fragment<N>, [f32; 2]) {
    // One chain for each row makes ptxas add between the exponentials. Adding to -0 is free.
    let mut sums = [-0.0; 2];
    let p = s.map(|r, score| {
        let p = exp(r, score);
        sums[r] += p;
        p
    });
    (p, sums)
}
