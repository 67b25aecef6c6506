//! The products with a 16-bit cache.

use super::Products;
use super::matrices::{Order, block};
use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::pipeline::ring::Stage;
use crate::pipeline::tile::Tile;
use crate::sm90::mma;
use crate::variant::Variant;

/// Q stays in its slot, and is read again for each tile.
pub struct Words(Stage);

impl<V: Variant> Products<V> for Words {
    #[inline(always)]
    fn new(q: Stage) -> Self {
        Self(q)
    }

    #[inline(always)]
    fn query_key<const KEY_STEPS: usize>(
        &self,
        k: Tile,
        lane: u32,
        first: u32,
    ) -> Fragment<KEY_STEPS> {
        let q = V::queries(self.0.address());
        // Two sets of sums halve the chain of products that wait for each other.
        let (mut even, mut odd) = (Fragment::<KEY_STEPS>::ZERO, Fragment::<KEY_STEPS>::ZERO);
        for dim_step in 0..V::TILING.dim / STEP_COLUMNS {
            let column = dim_step * STEP_COLUMNS;
            let queries = block(q, lane, 0, column, Order::DownFirst, false);
            let products = if dim_step % 2 == 0 { &mut even } else { &mut odd };
            for step in 0..KEY_STEPS {
                let row = first + step as u32 * STEP_COLUMNS;
                let keys = block(k, lane, row, column, Order::AcrossFirst, false);
                mma::multiply(V::Element::KIND, &mut products.0[step], queries, keys);
            }
        }
        even.plus(&odd)
    }

    #[inline(always)]
    fn add_values<const STEPS: usize, const KEY_STEPS: usize>(
        sums: &mut Fragment<STEPS>,
        weights: &Fragment<KEY_STEPS>,
        v: Tile,
        lane: u32,
        first: u32,
    ) {
        let weights = weights.pack::<V::Element>();
        for step in 0..KEY_STEPS {
            for dim_step in 0..STEPS {
                let (key, column) =
                    (first + step as u32 * STEP_COLUMNS, dim_step as u32 * STEP_COLUMNS);
                let values = if V::V_TRANSPOSED {
                    block(v, lane, column, key, Order::AcrossFirst, false)
                } else {
                    block(v, lane, key, column, Order::DownFirst, true)
                };
                mma::multiply(V::Element::KIND, &mut sums.0[dim_step], weights.0[step], values);
            }
        }
    }

    #[inline(always)]
    fn in_order<const STEPS: usize>(sums: Fragment<STEPS>) -> Fragment<STEPS> {
        sums
    }
}
