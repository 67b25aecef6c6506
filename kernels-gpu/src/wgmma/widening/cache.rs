//! The warps that widen K and V.

use core::array;
use core::marker::PhantomData;

use fmha_abi::PANEL_BYTES;

use crate::arch::{e4m3, math, shared, warp};
use crate::kernel::Kernel;
use crate::pipeline::{Consumer, Producer};
use crate::scheduler::WorkReceiver;
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// The vectors that a lane has on their way from shared memory.
const IN_FLIGHT: usize = 4;

/// The shape of a tile as it is loaded.
pub struct Bytes<K>(PhantomData<K>);

impl<K: Kernel> Shape for Bytes<K> {
    const ROWS: u32 = K::CONFIG.keys;
    const ROW_BYTES: u32 = K::CONFIG.loaded_row_bytes(K::CONFIG.head_dim);
}

/// Runs one such warp.
pub fn widen<K: Kernel, S: Shape>(
    mut work_tiles: WorkReceiver,
    mut from: Consumer<SharedTile<Bytes<K>>>,
    mut to: Producer<SharedTile<S>>,
) {
    while let (work, true) = work_tiles.receive() {
        for _ in 0..work.kv_tiles() {
            let (bytes, mut stage) = (from.wait(), to.acquire());
            widen_tile(&bytes, &mut stage);
            // For the tensor cores, which read the one, and for TMA, which refills the other.
            shared::fence_async_proxy();
            stage.commit();
        }
    }
}

/// One vector for each lane makes eight rows of a panel. Neighbouring lanes have the same columns of those rows,
/// which the swizzle puts in different banks.
fn widen_tile<F: Shape, T: Shape>(from: &SharedTile<F>, to: &mut SharedTile<T>) {
    let (lane, rows_at_once) = (warp::lane(), IN_FLIGHT as u32 / T::PANELS * 8);
    let corner = |nth: usize| (nth as u32 / T::PANELS * 8, nth as u32 % T::PANELS * PANEL_BYTES);
    // Under the swizzle, a step along a row is an exclusive or.
    let source = math::opaque(from.swizzled(lane % 8, lane / 8 * VECTOR_BYTES));
    let target = math::opaque(to.swizzled(lane % 8, lane / 8 * 2 * VECTOR_BYTES));
    let load = |first_row: u32, nth| {
        let (row, byte) = corner(nth);
        let within = byte / 2 % PANEL_BYTES;
        let own = (source ^ within) + first_row * F::PANEL_ROW_BYTES;
        // SAFETY: the place lies in `from`.
        unsafe { shared::load_u32x4(own + from.offset(row, byte / 2 - within)) }
    };
    let mut vectors: [_; IN_FLIGHT] = array::from_fn(|nth| load(0, nth));
    let mut first_row = 0;
    while first_row < math::opaque(T::ROWS) {
        math::keep_rolled();
        // Reading the last rows again is cheaper than a branch.
        let next_row = (first_row + rows_at_once).min(T::ROWS - rows_at_once);
        for nth in 0..IN_FLIGHT {
            let ((row, byte), [a, b, c, d]) = (corner(nth), vectors[nth].map(e4m3::to_f16));
            for (half, [[a, b], [c, d]]) in [(0, [a, b]), (VECTOR_BYTES, [c, d])] {
                let own = (target ^ half) + first_row * PANEL_BYTES;
                // SAFETY: the place lies in `to`, and is this lane's.
                unsafe { shared::store_u32x4(own + to.offset(row, byte), [a, b, c, d]) };
            }
            vectors[nth] = load(next_row, nth);
        }
        first_row += rows_at_once;
    }
}
