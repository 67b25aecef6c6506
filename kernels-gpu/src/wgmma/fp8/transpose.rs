//! The warps that transpose V.
//!
//! Within each 16 keys they also put them in the order in which a quad holds its scores. A thread's P then
//! makes a left operand with no exchange between lanes.

use core::array;
use core::marker::PhantomData;

use fmha_abi::PANEL_BYTES;

use crate::arch::{e4m3, math, mma_sync, shared, warp};
use crate::kernel::Kernel;
use crate::kv::tiles::{VTile, Values};
use crate::pipeline::{Consumer, Producer};
use crate::scheduler::WorkReceiver;
use crate::tile::{STEP, STEP_BYTES, Shape, SharedTile, VECTOR_BYTES};

/// Each slows the consumer warp that shares its scheduler, and a warpgroup waits for its slowest.
pub const WARPS: u32 = 2;

/// Operands of 16 keys by 32 columns that lie side by side in a panel.
const PANEL_OPERANDS: usize = (PANEL_BYTES / STEP_BYTES) as usize;

/// V with a row for each column.
pub type TransposedTile<K> = SharedTile<Transposed<K>>;

/// Its shape.
pub struct Transposed<K>(PhantomData<K>);

impl<K: Kernel> Shape for Transposed<K> {
    const ROWS: u32 = K::CONFIG.value_dim;
    const ROW_BYTES: u32 = PANEL_BYTES;
}

/// Runs warp number `part`.
pub fn run<K: Kernel>(
    mut work_tiles: WorkReceiver,
    mut from: Consumer<VTile<K>>,
    mut to: Producer<TransposedTile<K>>,
    part: u32,
) {
    while let (work, true) = work_tiles.receive() {
        for _ in 0..work.kv_tiles() {
            let (v, mut stage) = (from.wait(), to.acquire());
            transpose(&v, &mut stage, part);
            // For the tensor cores, which read the one, and for TMA, which refills the other.
            shared::fence_async_proxy();
            stage.commit();
        }
    }
}

/// Transposes a `part` of the steps of 16 keys.
fn transpose<K: Kernel>(from: &VTile<K>, to: &mut TransposedTile<K>, part: u32) {
    // Transposed as 16-bit values, a quad has two neighbouring columns, which go to two matrices. The upper
    // quads swap theirs, so that the eight rows of a matrix fall into different banks.
    let lane = warp::lane();
    let selectors = if lane < warp::LANES / 2 { [0x6420, 0x7531] } else { [0x7531, 0x6420] };
    let split = |low, high| selectors.map(|selector| e4m3::permute(low, high, selector));
    let (matrix, quad) = (lane / 8, lane % 8);
    let own_row = matrix / 2 * 16 + quad * 2 + ((matrix % 2) ^ (quad / 4));
    // Under the swizzle, a step along a row is an exclusive or. LLVM would work each address out anew.
    let mut step = part;
    let mut source = math::opaque(from.swizzled(step * STEP + lane % 16, lane / 16 * VECTOR_BYTES));
    let target = math::opaque(to.swizzled(own_row, 0));
    // Two panels at once would take too many registers.
    let panels = if Values::<K>::PANELS > 1 { math::opaque(Values::<K>::PANELS) } else { 1 };
    while step < Values::<K>::ROWS / STEP {
        math::keep_rolled();
        let mut panel = 0;
        while panel < panels {
            math::keep_rolled();
            let operands: [_; PANEL_OPERANDS] = array::from_fn(|index| {
                let place =
                    (source ^ (index as u32 * STEP_BYTES)) + panel * Values::<K>::PANEL_STRIDE;
                // SAFETY: the place lies in `from`.
                unsafe { mma_sync::ldmatrix(place, true) }
            });
            for (index, &[a, b, c, d]) in (0..).zip(&operands) {
                let ([a, b], [c, d]) = (split(a, b), split(c, d));
                let first_row = (panel * PANEL_OPERANDS as u32 + index) * STEP_BYTES;
                // SAFETY: the place lies in `to`, and the other warp has other steps.
                unsafe {
                    mma_sync::stmatrix(
                        (target ^ (step * STEP)) + first_row * PANEL_BYTES,
                        [a, b, c, d],
                    )
                };
            }
            warp::sync();
            panel += 1;
        }
        (step, source) = (step + WARPS, source + WARPS * STEP * PANEL_BYTES);
    }
}
