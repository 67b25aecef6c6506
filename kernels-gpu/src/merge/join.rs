//! A kernel of its own that joins the pieces of every pass.
//!
//! When a few passes with many rows are spread over the whole GPU, the last block to arrive would
//! have hundreds of kilobytes to read alone. A second launch spreads that over all SMs.

use fmha_abi::{Params, SMALL_THREADS, Tiling};

use super::partial::Layout;
use super::workspace;
use crate::attention::element::Element;
use crate::attention::rows::Rows;
use crate::attention::sparse;
use crate::ptx::{block, global, warp};
use crate::schedule::{Piece, Split};

/// Tells the join kernel, if one follows, how the pass of `piece` was cut.
#[inline(always)]
pub fn record(p: &Params, tiling: Tiling, piece: &Piece) {
    if p.split_table != 0 && piece.split.index == 0 && warp::lane() == 0 {
        let entry = entry(p, piece.rows.number(p, sparse::is_by_token(p, tiling)));
        // SAFETY: the table has an entry for every pass.
        unsafe {
            global::store_u32(entry, piece.split.count);
            global::store_u32(entry + 4, piece.split.counter);
        }
    }
}

#[inline(always)]
fn entry(p: &Params, pass: u32) -> u64 {
    p.split_table + u64::from(pass) * u64::from(fmha_abi::SPLIT_ENTRY_BYTES)
}

/// The kernel, after a decode kernel with tiles `dim` wide. Each thread has `quartets` of one row: one
/// where few rows have many pieces, and else four.
#[inline(always)]
pub fn run<E: Element>(p: &Params, dim: u32, quartets: u32) {
    match quartets {
        1 => join::<E, 1, 16>(p, Layout { dim }),
        _ => join::<E, 4, 4>(p, Layout { dim }),
    }
}

#[inline(always)]
fn join<E: Element, const COUNT: usize, const BATCH: usize>(p: &Params, layout: Layout) {
    let (row, quartet) = layout.task::<COUNT>(block::index() * SMALL_THREADS + block::thread());
    let (pass, row) = p.block_rows.div_rem(row);
    let rows = Rows::from_number(p, pass);
    block::let_next_kernel_start();
    block::await_earlier_kernels();
    if rows.sequence >= p.batch || row >= rows.count() {
        return;
    }
    // SAFETY: the decode kernel wrote an entry for every pass.
    let (count, counter) =
        unsafe { (global::load_u32(entry(p, pass)), global::load_u32(entry(p, pass) + 4)) };
    if count > 1 {
        let split = Split::within_slots(&p.sharing, count, counter);
        let whole = workspace::add_up::<COUNT, BATCH>(p, layout, split, row, quartet);
        whole.write_output::<E>(p, rows.get(p, row), quartet);
    }
}
