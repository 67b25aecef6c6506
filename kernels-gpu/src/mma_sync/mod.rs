//! Kernels on `mma.sync`: a single warp multiplies 16 rows, on operands that it has loaded into registers.

pub mod decode;
mod e4m3;
mod half;
pub mod mla;

use crate::arch::mbarrier::Barrier;
use crate::arch::{mma_sync, shared, warp};
use crate::kernel::Kernel;
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::pipeline::{AtOnce, Full, Release};
use crate::tile::{Fragment, Shape, SharedTile, VECTOR_BYTES};

/// A warp's two MMAs, for one format of the cache.
trait WarpMma<K: Kernel> {
    /// For the rows of a work tile.
    fn new(q: Full<QTile<K>, AfterLoads>) -> Self;

    /// `Q K^T`, over the keys from `first` on.
    fn qk<const S: usize>(&self, k: &KTile<K>, lane: u32, first: u32) -> Fragment<S>;

    /// `O += P V`, likewise, over this warp's columns in an order of its own.
    fn pv<const O: usize, const S: usize>(
        o: &mut Fragment<O>,
        p: &Fragment<S>,
        v: &VTile<K>,
        lane: u32,
        first: u32,
    );

    /// Puts O's columns in the usual order.
    fn in_order<const O: usize>(o: Fragment<O>) -> Fragment<O>;
}

/// TMA refills a stage by another path than `ldmatrix` reads it. Without the fence, it can overtake loads
/// that are still queued.
pub struct AfterLoads;

impl Release for AfterLoads {
    fn arrive_if(empty: Barrier, chosen: bool) {
        shared::fence_async_proxy();
        warp::sync();
        AtOnce::arrive_if(empty, chosen);
    }
}

/// The order in which the four 8 x 8 quarters of a 16 x 16 operand are loaded.
#[derive(Clone, Copy)]
enum Order {
    /// The left two, and then the right.
    DownFirst,
    /// The upper two, and then the lower.
    AcrossFirst,
}

/// Loads the operand of 16 rows by 32 bytes whose `corner` is that row and byte of a tile.
fn ldmatrix<S: Shape>(
    tile: &SharedTile<S>,
    lane: u32,
    corner: [u32; 2],
    order: Order,
    transposed: bool,
) -> [u32; 4] {
    let (down, across) = match order {
        Order::DownFirst => (lane / 8 % 2, lane / 16),
        Order::AcrossFirst => (lane / 16, lane / 8 % 2),
    };
    let [row, byte] = corner;
    assert!(row < S::ROWS && byte < S::ROW_BYTES);
    let address = tile.swizzled(row + down * 8 + lane % 8, byte + across * VECTOR_BYTES);
    // SAFETY: corners are multiples of the operand's size, so it lies in the tile, which is borrowed.
    unsafe { mma_sync::ldmatrix(address, transposed) }
}
