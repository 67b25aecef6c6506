//! Decode and wide heads: one warpgroup schedules and loads, one runs the softmax, and a warp of a third multiplies.

use fmha_abi::{CONSUMERS, Params};

use super::columns::Columns;
use super::{products, softmax};
use crate::merge::Merger;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::{LOADERS, decode};
use crate::ptx::{block, warp};
use crate::variant::Variant;

const PRODUCTS_WARP: u32 = LOADERS + CONSUMERS;

/// The three warpgroups start with 168 registers a thread, and the softmax needs more.
const OTHER_REGISTERS: u32 = 128;
const SOFTMAX_REGISTERS: u32 = 3 * 168 - 2 * OTHER_REGISTERS;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant, const KEY_STEPS: usize>(p: &Params, maps: TensorMaps) {
    const { assert!(Columns::fit(V::TILING)) };
    let warp = warp::index();
    decode::init(p, V::TILING, warp, CONSUMERS + 1, 1);
    Columns::allocate(V::TILING, warp);
    let mut merger = Merger::new(p, V::TILING);
    if !(LOADERS..PRODUCTS_WARP).contains(&warp) {
        block::release_registers::<OTHER_REGISTERS>();
        if warp < LOADERS {
            decode::load::<V>(p, maps, warp);
        } else if warp == PRODUCTS_WARP {
            products::multiply::<V>(p);
        }
        return;
    }

    block::claim_registers::<SOFTMAX_REGISTERS>();
    let mut columns = Columns::of_softmax(V::TILING, warp);
    softmax::clear_weights::<V>(&columns);
    let mut pieces = Pieces::of_consumer(V::TILING);
    while let (piece, true) = pieces.receive() {
        merger.begin(&piece);
        let masses = pieces.validated(softmax::attend::<V, KEY_STEPS>(p, &piece, &mut columns));
        softmax::for_each_panel::<V>(
            &piece,
            &columns,
            #[inline(always)]
            |column, sums| merger.take::<V, _>(&piece, column, sums, masses),
        );
        merger.finish::<V>(&piece);
    }
    Columns::free(V::TILING, warp);
}
