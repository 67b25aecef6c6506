//! The warps that transpose V.
//!
//! Within each 16 keys they also put them in the order in which a quad holds its scores. A thread's
//! weights then make a left operand with no exchange between lanes.

use core::array;

use fmha_abi::{PANEL_COLUMNS, Params, Rings};

use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Ring, Shape};
use crate::pipeline::tile::{CHUNK_COLUMNS, ROW_BYTES, Tile};
use crate::ptx::{e4m3, math, shared, warp};
use crate::sm90::mma;

use crate::variant::Variant;

/// Each slows the consumer warp that shares its scheduler, and a warpgroup waits for its slowest.
pub const WARPS: u32 = 2;

/// Blocks of 16 keys by 32 columns that lie side by side in a panel.
const PANEL_BLOCKS: usize = (PANEL_COLUMNS / STEP_COLUMNS) as usize;

/// The width of such a block.
const BLOCK_BYTES: u32 = 2 * STEP_COLUMNS;

/// The transposed tile at `address`.
#[inline(always)]
pub fn transposed<V: Variant>(address: u32) -> Tile {
    Tile { address, rows: V::TILING.value_dim, columns: PANEL_COLUMNS }
}

/// Carries the transposed tiles, which lie behind those that were loaded.
#[inline(always)]
pub fn ring<V: Variant>(p: &Params) -> Ring {
    let Rings { query_slots, key_slots, value_slots: slots, .. } = p.rings;
    let offset =
        V::TILING.shared_bytes([query_slots, key_slots, 0]) + slots * V::TILING.value_bytes();
    let (address, slot_size) = (shared::base() + offset, V::TILING.transposed_bytes());
    Ring::new(Shape { barriers: memory::spare_barrier(0), address, slot_size, slots })
}

/// Runs warp number `share`.
#[inline(always)]
pub fn run<V: Variant>(p: &Params, share: u32) {
    let (mut loaded, mut ready) = (memory::value_ring(p, V::TILING), ring::<V>(p));
    let mut pieces = Pieces::new(V::TILING);
    while let (piece, true) = pieces.receive() {
        for _ in 0..piece.tile_count() {
            let (v, vacancy) = (loaded.await_stage(), ready.await_vacancy());
            transpose(V::values(v.address()), transposed::<V>(vacancy.address), share);
            // For the tensor cores, which read the one, and for TMA, which refills the other.
            shared::fence_async_proxy();
            vacancy.hand_over();
            drop(v);
        }
    }
}

/// Transposes a `share` of the steps of 16 keys.
#[inline(always)]
fn transpose(from: Tile, to: Tile, share: u32) {
    // Transposed as words, a quad has two neighbouring columns, which go to two matrices. The upper
    // quads swap theirs, so that the eight rows of a matrix fall into different banks.
    let lane = warp::lane();
    let selectors = if lane < warp::LANES / 2 { [0x6420, 0x7531] } else { [0x7531, 0x6420] };
    let split = |low, high| selectors.map(|selector| e4m3::permute(low, high, selector));
    let (matrix, quad) = (lane / 8, lane % 8);
    let own_row = matrix / 2 * 16 + quad * 2 + ((matrix % 2) ^ (quad / 4));
    // Under the swizzle, a step along a row is an exclusive or. LLVM would work each address out anew.
    let (mut step, end) = (share, from.rows / STEP_COLUMNS);
    let mut source =
        math::opaque(from.swizzled(step * STEP_COLUMNS + lane % 16, lane / 16 * CHUNK_COLUMNS));
    let target = math::opaque(to.swizzled(own_row, 0));
    // Two panels at once would take too many registers.
    let panels = if from.panels() > 1 { math::opaque(from.panels()) } else { 1 };
    while step < end {
        math::keep_rolled();
        let mut panel = 0;
        while panel < panels {
            math::keep_rolled();
            // SAFETY: the one slot is held, and the other is empty.
            unsafe {
                let blocks: [_; PANEL_BLOCKS] = array::from_fn(
                    #[inline(always)]
                    |index| {
                        mma::load_matrices(
                            (source ^ (index as u32 * BLOCK_BYTES)) + panel * from.panel_bytes(),
                            true,
                        )
                    },
                );
                for (index, &[a, b, c, d]) in (0..).zip(&blocks) {
                    let ([a, b], [c, d]) = (split(a, b), split(c, d));
                    let place = (target ^ (step * STEP_COLUMNS))
                        + (panel * PANEL_BLOCKS as u32 + index) * BLOCK_BYTES * ROW_BYTES;
                    mma::store_matrices(place, [a, b, c, d]);
                }
            }
            warp::sync();
            panel += 1;
        }
        (step, source) = (step + WARPS, source + WARPS * STEP_COLUMNS * ROW_BYTES);
    }
}
