//! The two matrix products of attention, on wgmma. Each returns when its result is in.

use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, Packed, STEP_COLUMNS};
use crate::pipeline::ring::Stage;
use crate::pipeline::tile::Tile;
use crate::ptx::math;
use crate::ptx::wgmma::{self, Accumulator, Descriptor};

#[inline(always)]
fn descriptor(tile: Tile, row: u32, column: u32) -> Descriptor {
    Descriptor::new(tile.address, tile.panel_bytes()).offset(tile.offset(row, column))
}

/// `q * k^T`.
#[inline(always)]
pub fn query_key<E: Element, const KEY_STEPS: usize>(q: Tile, k: Stage) -> Fragment<KEY_STEPS>
where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let keys =
        Tile { address: k.address, rows: KEY_STEPS as u32 * STEP_COLUMNS, columns: q.columns };
    let q = Tile { address: math::opaque(q.address), ..q };
    let mut products = Fragment::ZERO;
    wgmma::pin(products.0.as_flattened_mut());
    wgmma::fence();
    // SAFETY: fenced above and awaited below; `k` holds its slot until the function ends.
    unsafe {
        products.0.multiply_shared::<0>(E::KIND, descriptor(q, 0, 0), descriptor(keys, 0, 0));
        for step in 1..q.columns / STEP_COLUMNS {
            let column = step * STEP_COLUMNS;
            products.0.multiply_shared::<1>(
                E::KIND,
                descriptor(q, 0, column),
                descriptor(keys, 0, column),
            );
        }
    }
    wgmma::commit();
    wgmma::wait();
    wgmma::pin(products.0.as_flattened_mut());
    products
}

/// `sums += weights * v`.
#[inline(always)]
pub fn add_values<E: Element, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    sums: &mut Fragment<DIM_STEPS>,
    mut weights: Packed<KEY_STEPS>,
    v: Stage,
    transposed: bool,
) where
    [[f32; 8]; DIM_STEPS]: Accumulator,
{
    let (keys, dim) = (KEY_STEPS as u32 * STEP_COLUMNS, DIM_STEPS as u32 * STEP_COLUMNS);
    wgmma::pin(sums.0.as_flattened_mut());
    wgmma::pin_packed(weights.0.as_flattened_mut());
    wgmma::fence();
    for step in 0..KEY_STEPS {
        let (weights, key) = (weights.0[step], step as u32 * STEP_COLUMNS);
        // SAFETY: fenced above and awaited below; `v` holds its slot until the function ends.
        unsafe {
            if transposed {
                let values = Tile { address: v.address, rows: dim, columns: keys };
                sums.0.multiply_registers::<0>(E::KIND, weights, descriptor(values, 0, key));
            } else {
                let values = Tile { address: v.address, rows: keys, columns: dim };
                sums.0.multiply_registers::<1>(E::KIND, weights, descriptor(values, key, 0));
            }
        }
    }
    wgmma::commit();
    wgmma::wait();
    wgmma::pin(sums.0.as_flattened_mut());
}
