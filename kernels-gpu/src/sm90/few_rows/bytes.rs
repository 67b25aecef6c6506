//! The products with an e4m3 cache, which is widened in registers.
//!
//! One instruction widens a pair to f16, and four to bf16. So the products are in f16 whatever Q is.
//! A lane loads four neighbouring columns where the tensor cores expect two pairs that lie apart. For K
//! it is enough that Q has the same order. For V, the sums are put right at the end.

use core::hint::select_unpredictable;

use fmha_abi::{Element as Kind, PANEL_COLUMNS};

use super::Products;
use super::matrices::{Order, block, release};
use crate::attention::element::{Element, F16};
use crate::attention::fragment::{self, Fragment, Packed, QUAD, STEP_COLUMNS, across_quad};
use crate::pipeline::ring::Stage;
use crate::pipeline::tile::Tile;
use crate::ptx::math::{keep_rolled, max, opaque};
use crate::ptx::{e4m3, shared, warp};
use crate::sm90::mma;
use crate::variant::Variant;

/// Q in f16, in registers.
pub struct Bytes<const DIM_STEPS: usize> {
    q: Packed<DIM_STEPS>,
    /// For each row, what undoes the power of two that brought it into the range of f16.
    factors: [f32; 2],
}

/// This thread's four columns of a step of Q.
#[inline(always)]
fn load_four<V: Variant>(q: Tile, half: usize, step: u32) -> [f32; 4] {
    let column = step * STEP_COLUMNS + fragment::place() * 4;
    // SAFETY: the slot is held.
    let pairs = unsafe { shared::load_f32x2(q.swizzled(fragment::row(V::TILING, half), column)) };
    let [[a, b], [c, d]] = pairs.map(|pair| V::Element::unpack(pair.to_bits()));
    [a, b, c, d]
}

/// The power of two that takes a row's largest value to just under 2^15, and its inverse.
#[inline(always)]
fn range_factors<V: Variant>(q: Tile, half: usize) -> [f32; 2] {
    const TOP_EXPONENT: u32 = 14;
    if V::Element::KIND == Kind::F16 {
        return [1.0; 2];
    }
    // Unrolled, this would keep the whole row in registers for its second reading.
    let mut largest = 0.0;
    for panel in 0..opaque(q.panels()) {
        keep_rolled();
        let panel = Tile { address: q.address + panel * q.panel_bytes(), ..q };
        for step in 0..PANEL_COLUMNS / STEP_COLUMNS {
            let [a, b, c, d] = load_four::<V>(panel, half, step).map(f32::abs);
            largest = max(largest, max(max(a, b), max(c, d)));
        }
    }
    let exponent = (across_quad(largest, max).to_bits() >> 23).max(TOP_EXPONENT + 1);
    [2 * 127 + TOP_EXPONENT - exponent, exponent - TOP_EXPONENT]
        .map(|biased| f32::from_bits(biased << 23))
}

impl<V: Variant, const DIM_STEPS: usize> Products<V> for Bytes<DIM_STEPS> {
    #[inline(always)]
    fn new(stage: Stage) -> Self {
        let (tile, mut q) = (V::queries(stage.address()), Packed([[0; 4]; DIM_STEPS]));
        let factors = [range_factors::<V>(tile, 0), range_factors::<V>(tile, 1)];
        for step in 0..DIM_STEPS {
            for half in 0..2 {
                let four = load_four::<V>(tile, half, step as u32);
                let [a, b, c, d] = four.map(|value| value * factors[half][0]);
                (q.0[step][half], q.0[step][half + 2]) = (F16::pack(a, b), F16::pack(c, d));
            }
            // Keeps ptxas from starting all loads at once.
            warp::sync();
        }
        release(stage);
        Self { q, factors: [factors[0][1], factors[1][1]] }
    }

    #[inline(always)]
    fn query_key<const KEY_STEPS: usize>(
        &self,
        k: Tile,
        lane: u32,
        first: u32,
    ) -> Fragment<KEY_STEPS> {
        // Two sets of sums halve the longest chains of products. Other kernels lack the registers.
        let (has_two, mut products) = (V::TILING.splits_columns(), [Fragment::ZERO; 2]);
        for pair in 0..DIM_STEPS / 2 {
            for step in 0..KEY_STEPS {
                let (row, word) = (first + step as u32 * STEP_COLUMNS, pair as u32 * STEP_COLUMNS);
                let keys = block(k, lane, row, word, Order::AcrossFirst, false);
                for side in 0..2 {
                    let ([a, b], [c, d]) = (e4m3::to_f16(keys[side]), e4m3::to_f16(keys[side + 2]));
                    let queries = self.q.0[2 * pair + side];
                    let sums = &mut products[if has_two { side } else { 0 }].0[step];
                    mma::multiply(Kind::F16, sums, queries, [a, b, c, d]);
                }
            }
        }
        let [even, odd] = products;
        let products = if has_two { even.plus(&odd) } else { even };
        products.map(|half, product| product * self.factors[half])
    }

    #[inline(always)]
    fn add_values<const STEPS: usize, const KEY_STEPS: usize>(
        sums: &mut Fragment<STEPS>,
        weights: &Fragment<KEY_STEPS>,
        v: Tile,
        lane: u32,
        first: u32,
    ) {
        // A word arrives as two keys by two columns, and each column needs its keys together.
        let by_column = |word| e4m3::to_f16(e4m3::permute(word, 0, 0x3120));
        let weights = weights.pack::<F16>();
        for step in 0..KEY_STEPS {
            for pair in 0..STEPS / 2 {
                let key = first + step as u32 * STEP_COLUMNS;
                let word = fragment::own_columns(V::TILING) / 2 + pair as u32 * STEP_COLUMNS;
                let values = block(v, lane, key, word, Order::DownFirst, true);
                for side in 0..2 {
                    let ([a, c], [b, d]) =
                        (by_column(values[2 * side]), by_column(values[2 * side + 1]));
                    mma::multiply(
                        Kind::F16,
                        &mut sums.0[2 * pair + side],
                        weights.0[step],
                        [a, b, c, d],
                    );
                }
            }
        }
    }

    /// The lane at place `t` has columns `4t`, `4t + 2`, `4t + 1` and `4t + 3` of each step.
    #[inline(always)]
    fn in_order<const STEPS: usize>(sums: Fragment<STEPS>) -> Fragment<STEPS> {
        let (lane, mut ordered) = (warp::lane(), Fragment::ZERO);
        let (is_odd, is_upper) = (lane % 2 == 1, lane % QUAD >= 2);
        let giver = lane - lane % QUAD + lane % QUAD / 2 + lane % 2 * 2;
        // Two rounds, in each of which every lane gives one value and takes one.
        let trade = #[inline(always)]
        |left: f32, right: f32| {
            let first = warp::f32_from_lane(select_unpredictable(is_upper, right, left), giver);
            let second =
                warp::f32_from_lane(select_unpredictable(is_upper, left, right), giver ^ 2);
            [
                select_unpredictable(is_odd, second, first),
                select_unpredictable(is_odd, first, second),
            ]
        };
        for half in 0..2 {
            for step in 0..STEPS {
                let [a, b, c, d] = sums.quartet(half, step);
                let ([even_low, even_high], [odd_low, odd_high]) = (trade(a, b), trade(c, d));
                ordered.set_quartet(half, step, [even_low, odd_low, even_high, odd_high]);
            }
        }
        ordered
    }
}
