//! The warpgroup that widens an 8-bit cache for prefill. The load warps leave its tiles in the scratch.
//!
//! ```text
//! load warp ─ 8-bit K ─► two warps ─ 16-bit K ─┬─► consumers
//! load warp ─ 8-bit V ─► two warps ─ 16-bit V ─┘
//! ```
//!
//! Each slows the consumer warps that share its scheduler, and a warpgroup waits for its slowest. So there are four.

use core::array;
use core::hint::select_unpredictable;
use core::marker::PhantomData;

use fmha_abi::{PANEL_BYTES, Tensor, WARPGROUP_WARPS};

use super::storage::SharedStorage;
use crate::arch::{math, shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::format::widen_token;
use crate::pipeline::{Consumer, Pipeline, Producer};
use crate::scheduler::WorkReceiver;
use crate::tile::{Shape, SharedTile, VECTOR_BYTES};

/// The warps that share a tile.
const TILE_WARPS: u32 = WARPGROUP_WARPS / 2;

/// The vectors that a lane has on their way from shared memory.
const IN_FLIGHT: usize = 4;

/// The shape of a tile as it is loaded.
pub struct Bytes<K>(PhantomData<K>);

impl<K: Kernel> Shape for Bytes<K> {
    const ROWS: u32 = K::CONFIG.keys;
    const ROW_BYTES: u32 = K::CONFIG.loaded_row_bytes(K::CONFIG.head_dim);
}

/// Carries the tiles of an `operand` as they are loaded: 0 for K, and 1 for V.
pub fn loaded<K: Kernel>(
    storage: SharedStorage<K>,
    operand: u32,
) -> Pipeline<SharedTile<Bytes<K>>> {
    let (bytes, stride) = (K::CONFIG.scratch_bytes / 2, Bytes::<K>::BYTES);
    let stages = bytes / stride;
    // SAFETY: the scratch is kept for both, and so are these barriers.
    unsafe {
        Pipeline::new(
            storage.loaded_barrier(operand),
            storage.scratch() + operand * bytes,
            stride,
            stages,
        )
    }
}

/// Runs one of the warps.
///
/// # Safety
/// Each calls this once, after [`by_operand::init`](super::by_operand::init).
pub unsafe fn run<K: Kernel>(params: &Params, maps: TensorMaps, warp: u32) {
    let (storage, part) = (SharedStorage::<K>::new(params), warp % TILE_WARPS);
    // SAFETY: each warp takes the ends that it was counted for.
    unsafe {
        let work_tiles = storage.work_receiver();
        if warp % WARPGROUP_WARPS < TILE_WARPS {
            let pipes = (loaded(storage, 0).consumer(), storage.k().producer());
            widen::<K, _>(params, maps, work_tiles, pipes, params.k_side, part)
        } else {
            let pipes = (loaded(storage, 1).consumer(), storage.v().producer());
            widen::<K, _>(params, maps, work_tiles, pipes, params.v_side, part)
        }
    }
}

/// Widens a `part` of the rows of every tile. If each token has a scale, those are in `side`.
fn widen<K: Kernel, S: Shape>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    (mut from, mut to): (Consumer<SharedTile<Bytes<K>>>, Producer<SharedTile<S>>),
    side: Tensor,
    part: u32,
) {
    let own_rows = S::ROWS / TILE_WARPS;
    while let (work, true) = work_tiles.receive() {
        for n in 0..work.kv_tiles() {
            let scales =
                [0, warp::LANES].map(|first| match K::CONFIG.scales_tokens() && first < own_rows {
                    true => {
                        let row = part * own_rows + first + warp::lane();
                        work.load::<K>(params, maps, n).token_scales([side], row)[0]
                    }
                    false => 1.0,
                });
            let (bytes, mut stage) = (from.wait(), to.acquire());
            widen_rows::<K, _>(&bytes, &mut stage, part * own_rows, scales);
            // For the tensor cores, which read the one, and for TMA, which refills the other.
            shared::fence_async_proxy();
            stage.commit();
        }
    }
}

/// Widens this warp's rows, which start at `start`. Each lane has the `scales` of up to two.
///
/// One vector for each lane makes eight rows of a panel. Neighbouring lanes have the same columns of those rows,
/// which the swizzle puts in different banks.
fn widen_rows<K: Kernel, S: Shape>(
    from: &SharedTile<Bytes<K>>,
    to: &mut SharedTile<S>,
    start: u32,
    scales: [f32; 2],
) {
    let (lane, rows, rows_at_once) =
        (warp::lane(), S::ROWS / TILE_WARPS, IN_FLIGHT as u32 / S::PANELS * 8);
    let corner = |nth: usize| (nth as u32 / S::PANELS * 8, nth as u32 % S::PANELS * PANEL_BYTES);
    // Under the swizzle, a step along a row is an exclusive or.
    let source = math::opaque(from.swizzled(start + lane % 8, lane / 8 * VECTOR_BYTES));
    let target = math::opaque(to.swizzled(start + lane % 8, lane / 8 * 2 * VECTOR_BYTES));
    let load = |first_row: u32, nth| {
        let (row, byte) = corner(nth);
        let within = byte / 2 % PANEL_BYTES;
        let own = (source ^ within) + first_row * Bytes::<K>::PANEL_ROW_BYTES;
        // SAFETY: the place lies in `from`.
        unsafe { shared::load_u32x4(own + from.offset(row, byte / 2 - within)) }
    };
    let widener = |first_row: u32| {
        let held = select_unpredictable(first_row < warp::LANES, scales[0], scales[1]);
        let scale = match K::CONFIG.scales_tokens() {
            true => warp::f32_from_lane(held, (first_row + lane % 8) % warp::LANES),
            false => 1.0,
        };
        move |bytes| widen_token::<K>(bytes, scale)
    };
    let mut vectors: [_; IN_FLIGHT] = array::from_fn(|nth| load(0, nth));
    let mut first_row = 0;
    while first_row < math::opaque(rows) {
        math::keep_rolled();
        // Reading the last rows again is cheaper than a branch.
        let next_row = (first_row + rows_at_once).min(rows - rows_at_once);
        for nth in 0..IN_FLIGHT {
            let (row, byte) = corner(nth);
            let [a, b, c, d] = vectors[nth].map(widener(first_row + row));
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
