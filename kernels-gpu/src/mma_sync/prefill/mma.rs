//! A warp's two MMAs. Shared memory bounds them, so each operand of K or V serves all `M` fragments of rows.

use core::array;

use fmha_abi::WARP_ROWS;

use crate::arch::mma_sync::mma;
use crate::arch::warp;
use crate::attention::pack_gqa::ThreadLayout;
use crate::kernel::Kernel;
use crate::kv::tiles::{KTile, Keys, QTile, Queries, VTile, Values};
use crate::mma_sync::{Order, Reader};
use crate::tile::{Fragment, Packed, STEP, STEP_BYTES, Shape};

/// For the rows of one work tile.
pub struct Mma<K, const M: usize, const Q: usize> {
    /// Only as many steps are set as there are registers for.
    held: [Packed<Q>; M],
    q: Reader<Queries<K>>,
    k: Reader<Keys<K, 0>>,
    v: Reader<Values<K>>,
    first_row: u32,
    first_column: u32,
}

impl<K: Kernel, const M: usize, const Q: usize> Mma<K, M, Q> {
    const HELD: usize = K::CONFIG.q_steps_held as usize;

    /// Takes what it holds of `q`.
    pub fn new(q: &QTile<K>) -> Self {
        let mut mma = Self {
            held: array::from_fn(|_| Packed([[0; 4]; Q])),
            q: kept(Order::DownFirst),
            k: kept(Order::AcrossFirst),
            v: kept(Order::DownFirst),
            first_row: ThreadLayout::<K>::first_row() % K::CONFIG.rows,
            first_column: ThreadLayout::<K>::first_column(),
        };
        warp::sync();
        for depth in 0..Self::HELD {
            for m in 0..M {
                mma.held[m].0[depth] = mma.load_q(q, m, depth);
            }
        }
        mma
    }

    /// `Q K^T`.
    pub fn qk<const S: usize>(&self, q: &QTile<K>, k: &KTile<K>) -> [Fragment<S>; M] {
        let mut s = [Fragment::ZERO; M];
        warp::sync();
        for depth in 0..Q {
            let q: [_; M] = array::from_fn(|m| {
                if depth < Self::HELD { self.held[m].0[depth] } else { self.load_q(q, m, depth) }
            });
            for step in 0..S {
                let corner = [step as u32 * STEP, depth as u32 * STEP_BYTES];
                let k = self.k.load(k, corner, false);
                for m in 0..M {
                    mma(K::CONFIG.element, &mut s[m].0[step], q[m], k);
                }
            }
        }
        s
    }

    /// `O += P V`.
    pub fn pv<const O: usize, const S: usize>(
        &self,
        o: &mut [Fragment<O>; M],
        p: &[Packed<S>; M],
        v: &VTile<K>,
    ) {
        warp::sync();
        for depth in 0..S {
            for step in 0..O {
                let corner =
                    [depth as u32 * STEP, 2 * self.first_column + step as u32 * STEP_BYTES];
                let v = self.v.load(v, corner, true);
                for m in 0..M {
                    mma(K::CONFIG.element, &mut o[m].0[step], p[m].0[depth], v);
                }
            }
        }
    }

    fn load_q(&self, q: &QTile<K>, m: usize, depth: usize) -> [u32; 4] {
        let corner = [self.first_row + m as u32 * WARP_ROWS, depth as u32 * STEP_BYTES];
        self.q.load(q, corner, false)
    }
}

/// This lane's reader, which stays in its register.
fn kept<S: Shape>(order: Order) -> Reader<S> {
    let reader = Reader::<S>::new(warp::lane(), order);
    Reader(warp::keep(reader.0), reader.1)
}
