//! The MMAs over a 16-bit cache.

use fmha_abi::WARP_ROWS;

use super::{AfterLoads, Order, OwnKeys, WarpMma, ldmatrix};
use crate::arch::mma_sync::mma;
use crate::attention::pack_gqa::ThreadLayout;
use crate::kernel::Kernel;
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::pipeline::Full;
use crate::tile::{Fragment, STEP, STEP_BYTES};

/// Q stays in its stage, and is read again for each tile.
pub struct HalfMma<K>(Full<QTile<K>, AfterLoads>);

impl<K: Kernel> WarpMma<K> for HalfMma<K> {
    fn new(q: Full<QTile<K>, AfterLoads>) -> Self {
        Self(q)
    }

    fn qk<const S: usize>(
        &self,
        k: &KTile<K>,
        lane: u32,
        OwnKeys { first, .. }: OwnKeys,
    ) -> Fragment<S> {
        // Two accumulators halve the chain of MMAs that wait for each other. With 64 rows a warp has all of
        // a tile's keys, and so chains enough.
        let has_two = K::CONFIG.rows == WARP_ROWS;
        let (mut even, mut odd) = (Fragment::<S>::ZERO, Fragment::<S>::ZERO);
        let own_rows = ThreadLayout::<K>::first_row() % K::CONFIG.rows;
        for depth in 0..K::CONFIG.head_dim / STEP {
            let q =
                ldmatrix(&self.0, lane, [own_rows, depth * STEP_BYTES], Order::DownFirst, false);
            let s = if has_two && depth % 2 == 1 { &mut odd } else { &mut even };
            for step in 0..S {
                let corner = [first + step as u32 * STEP, depth * STEP_BYTES];
                mma(
                    K::CONFIG.element,
                    &mut s.0[step],
                    q,
                    ldmatrix(k, lane, corner, Order::AcrossFirst, false),
                );
            }
        }
        if has_two { even.plus(&odd) } else { even }
    }

    fn pv<const O: usize, const S: usize>(
        o: &mut Fragment<O>,
        p: &Fragment<S>,
        v: &VTile<K>,
        lane: u32,
        OwnKeys { first, .. }: OwnKeys,
    ) {
        let (p, own_columns) = (p.pack::<K::Element>(), ThreadLayout::<K>::first_column());
        for depth in 0..S {
            for step in 0..O {
                let (key, column) = (first + depth as u32 * STEP, own_columns + step as u32 * STEP);
                let v = if K::CONFIG.v_transposed {
                    ldmatrix(v, lane, [column, 2 * key], Order::AcrossFirst, false)
                } else {
                    ldmatrix(v, lane, [key, 2 * column], Order::DownFirst, true)
                };
                mma(K::CONFIG.element, &mut o.0[step], p.0[depth], v);
            }
        }
    }

    fn in_order<const O: usize>(o: Fragment<O>) -> Fragment<O> {
        o
    }
}
