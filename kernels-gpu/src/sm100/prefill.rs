//! Prefill: one warpgroup schedules, loads and multiplies, and two for each tile of Q run its softmax.
//!
//! Two tiles of Q alternate, so that the tensor cores work for one during the other's softmax:
//!
//! ```text
//! products    QK a1  PV a0 │ QK b1  PV b0 │ QK a2  PV a1 │ QK b2  PV b1
//! softmax a   ── a0 ──┘    └──────── a1 ─────────┘       └─────── a2 ──
//! softmax b   ───────── b0 ─────────┘    └──────── b1 ─────────┘
//! ```

use fmha_abi::{Params, Rules};

use super::columns::Columns;
use super::{products, softmax};
use crate::attention::output::write_rows;
use crate::attention::scales;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::prefill::{self, Readers};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::{block, math, warp};
use crate::variant::Variant;

/// With two tiles of Q, the five warpgroups start with 96 registers a thread.
const LOADER_REGISTERS: u32 = 64;
const SOFTMAX_REGISTERS: u32 = 104;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant, const KEY_STEPS: usize>(p: &Params, maps: TensorMaps) {
    const { assert!(Columns::fit(V::TILING) && !V::SPEC.skips) };
    let warp = warp::index();
    Columns::allocate(V::TILING, warp);
    prefill::start::<V>(p, warp, Readers { queries: 1, keys: 1, values: 1 });
    if warp >= LOADERS {
        if V::TILING.query_tiles() == 2 {
            block::claim_registers::<SOFTMAX_REGISTERS>();
        }
        // Or LLVM tests this once for all roles, and the answer spills.
        let rules = Rules { bottom_right: math::opaque(p.rules.bottom_right), ..p.rules };
        return attend::<V, KEY_STEPS>(&Params { rules, ..*p }, warp);
    }
    if V::TILING.query_tiles() == 2 {
        block::release_registers::<LOADER_REGISTERS>();
    }
    match warp {
        0 => prefill::schedule::<V>(p, |_| {}),
        1 => load_keys_and_queries::<V>(p, maps),
        2 => prefill::load_values::<V>(p, maps),
        _ => products::multiply::<V>(p),
    }
}

#[inline(always)]
fn load_keys_and_queries<V: Variant>(p: &Params, maps: TensorMaps) {
    let mut ring = memory::query_ring(p, V::TILING);
    prefill::load_keys::<V>(
        p,
        maps,
        #[inline(always)]
        |piece, index| {
            if index == 0 {
                prefill::load_query_tiles::<V>(p, maps, piece.rows, &mut ring);
            }
        },
    );
}

#[inline(always)]
fn attend<V: Variant, const KEY_STEPS: usize>(p: &Params, warp: u32) {
    let mut columns = Columns::of_softmax(V::TILING, warp);
    let mut pieces = Pieces::of_consumer(V::TILING);
    while let (piece, true) = pieces.receive() {
        let masses = pieces.validated(softmax::attend::<V, KEY_STEPS>(p, &piece, &mut columns));
        softmax::for_each_panel::<V>(
            &piece,
            &columns,
            #[inline(always)]
            |column, mut sums| {
                scales::settle::<V, _>(p, piece.rows, &mut sums);
                write_rows::<V, _>(p, piece.rows, column, &sums, masses);
            },
        );
    }
    Columns::free(V::TILING, warp);
}
