//! The MMAs over an e4m3 cache, which is dequantised in registers.
//!
//! QK is in the format's [type](fmha_abi::CacheFormat::operand), which may be f16 whatever Q is, and PV is in f16.
//! A lane loads four neighbouring columns where the tensor cores expect two pairs that lie apart. For K
//! it is enough that Q has the same order. For V, O is put right at the end.

use core::array::from_fn;
use core::hint::select_unpredictable as select;

use fmha_abi::{PANEL_BYTES, WarpLayout};

use super::{AfterLoads, Order, OwnKeys, WarpMma, ldmatrix};
use crate::arch::element::{Element, F16};
use crate::arch::math::{keep_rolled, max, opaque};
use crate::arch::mma_sync::mma;
use crate::arch::{e4m3, shared, warp};
use crate::attention::pack_gqa::ThreadLayout;
use crate::kernel::Kernel;
use crate::kv::format::widen_token;
use crate::kv::scale::into_f16_range;
use crate::kv::tiles::{KTile, QTile, Queries, VTile};
use crate::pipeline::Full;
use crate::tile::{Fragment, Packed, QUAD, STEP, STEP_BYTES, Shape, quad_reduce};

/// Steps of Q that fit in the registers as f32.
const WIDENED_AT_ONCE: usize = 20;

/// Q in registers.
pub struct E4m3Mma<const Q: usize> {
    q: Packed<Q>,
    /// For each row, what undoes the power of two that brought it into the range of f16.
    factors: [f32; 2],
}

fn pack<K: Kernel>(low: f32, high: f32) -> u32 {
    if K::CONFIG.operand() == F16::KIND {
        F16::pack(low, high)
    } else {
        K::Element::pack(low, high)
    }
}

/// The scale of the `nth` of a warp's `keys`.
fn scale_of<K: Kernel>(keys: OwnKeys, nth: u32) -> f32 {
    if K::CONFIG.scales_tokens() { warp::f32_from_lane(keys.scale, nth) } else { 1.0 }
}

/// Four columns of a step of Q, counted from the start of a `panel`, for row `r` of a `lane`.
fn load_four<K: Kernel>(q: &QTile<K>, lane: u32, r: usize, panel: u32, step: u32) -> [f32; 4] {
    let in_first = q.swizzled(lane / QUAD + r as u32 * 8, step * STEP_BYTES + lane % QUAD * 8);
    // SAFETY: both callers keep within the tile, which is borrowed.
    let pairs = unsafe { shared::load_f32x2(in_first + panel * Queries::<K>::PANEL_STRIDE) };
    let [[a, b], [c, d]] = pairs.map(|pair| K::Element::unpack(pair.to_bits()));
    [a, b, c, d]
}

/// What takes a row [`into_f16_range`], and back.
fn range_factors<K: Kernel>(q: &QTile<K>, r: usize) -> [f32; 2] {
    if K::CONFIG.element == K::CONFIG.operand() {
        return [1.0; 2];
    }
    // Unrolled, this would keep the whole row in registers for its second reading.
    let (lane, mut largest) = (warp::lane(), 0.0);
    for panel in 0..opaque(Queries::<K>::PANELS) {
        keep_rolled();
        for step in 0..PANEL_BYTES / STEP_BYTES {
            let [a, b, c, d] = load_four(q, lane, r, panel, step).map(f32::abs);
            largest = max(largest, max(max(a, b), max(c, d)));
        }
    }
    into_f16_range(quad_reduce(largest, max))
}

impl<K: Kernel, const Q: usize> WarpMma<K> for E4m3Mma<Q> {
    fn new(tile: Full<QTile<K>, AfterLoads>) -> Self {
        let (factors, mut q) =
            ([range_factors(&tile, 0), range_factors(&tile, 1)], Packed([[0; 4]; Q]));
        let (mut lane, zero) = (warp::lane(), opaque(factors[1][0].to_bits()) >> 31);
        for step in 0..Q {
            // Left alone, ptxas widens all of Q before it packs any, and spills. So the addresses of the
            // last steps seem to depend on the results of the first.
            if step == WIDENED_AT_ONCE {
                lane += q.0[..step].as_flattened().iter().fold(0, |all, word| all ^ word) & zero;
            }
            for r in 0..2 {
                let [a, b, c, d] =
                    load_four(&tile, lane, r, 0, step as u32).map(|value| value * factors[r][0]);
                (q.0[step][r], q.0[step][r + 2]) = (pack::<K>(a, b), pack::<K>(c, d));
            }
        }
        warp::sync();
        Self { q, factors: [factors[0][1], factors[1][1]] }
    }

    fn qk<const S: usize>(&self, k: &KTile<K>, lane: u32, keys: OwnKeys) -> Fragment<S> {
        let scales: [_; S] = from_fn(|step| {
            [0, 8].map(|half| scale_of::<K>(keys, step as u32 * STEP + half + lane / QUAD))
        });
        // Two accumulators halve the longest chains of MMAs. A warp that also holds O lacks the registers.
        let (has_two, mut s) =
            (K::CONFIG.warp_layout == WarpLayout::SplitColumns, [Fragment::ZERO; 2]);
        for pair in 0..Q / 2 {
            for step in 0..S {
                let corner = [keys.first + step as u32 * STEP, pair as u32 * STEP_BYTES];
                let words = ldmatrix(k, lane, corner, Order::AcrossFirst, false);
                for side in 0..2 {
                    let ([a, b], [c, d]) = (
                        widen_token::<K>(words[side], scales[step][0]),
                        widen_token::<K>(words[side + 2], scales[step][1]),
                    );
                    let s = &mut s[if has_two { side } else { 0 }].0[step];
                    mma(K::CONFIG.operand(), s, self.q.0[2 * pair + side], [a, b, c, d]);
                }
            }
        }
        let [even, odd] = s;
        if has_two { even.plus(&odd) } else { even }.map(|r, product| product * self.factors[r])
    }

    fn pv<const O: usize, const S: usize>(
        o: &mut Fragment<O>,
        p: &Fragment<S>,
        v: &VTile<K>,
        lane: u32,
        keys: OwnKeys,
    ) {
        // A word arrives as two keys by two columns, and each column needs its keys together.
        let by_column = |word| e4m3::to_f16(e4m3::permute(word, 0, 0x3120));
        let p = p.pack::<F16>();
        for depth in 0..S {
            for pair in 0..O / 2 {
                let byte = ThreadLayout::<K>::first_column() + pair as u32 * STEP_BYTES;
                let values = ldmatrix(
                    v,
                    lane,
                    [keys.first + depth as u32 * STEP, byte],
                    Order::DownFirst,
                    true,
                );
                for side in 0..2 {
                    let ([a, c], [b, d]) =
                        (by_column(values[2 * side]), by_column(values[2 * side + 1]));
                    mma(F16::KIND, &mut o.0[2 * pair + side], p.0[depth], [a, b, c, d]);
                }
            }
        }
    }

    /// Lane `t` of a quad has columns `4t`, `4t + 2`, `4t + 1` and `4t + 3` of each step.
    fn in_order<const O: usize>(o: Fragment<O>) -> Fragment<O> {
        let (lane, mut ordered) = (warp::lane(), Fragment::ZERO);
        let (is_odd, is_upper) = (lane % 2 == 1, lane % QUAD >= 2);
        let giver = lane - lane % QUAD + lane % QUAD / 2 + lane % 2 * 2;
        // Two rounds, in each of which every lane gives one value and takes one.
        let trade = |left: f32, right: f32| {
            let first = warp::f32_from_lane(select(is_upper, right, left), giver);
            let second = warp::f32_from_lane(select(is_upper, left, right), giver ^ 2);
            [select(is_odd, second, first), select(is_odd, first, second)]
        };
        for r in 0..2 {
            for step in 0..O {
                let [a, b, c, d] = o.get(r, step);
                let ([even_low, even_high], [odd_low, odd_high]) = (trade(a, b), trade(c, d));
                ordered.set(r, step, [even_low, odd_low, even_high, odd_high]);
            }
        }
        ordered
    }
}
