//! Prefill: one warpgroup schedules, loads and multiplies, and two for each tile of Q run its softmax.
//!
//! Two tiles of Q alternate, so that the tensor cores work for one during the other's softmax:
//!
//! ```text
//! products    QK a1  PV a0 │ QK b1  PV b0 │ QK a2  PV a1 │ QK b2  PV b1
//! softmax a   ── a0 ──┘    └──────── a1 ─────────┘       └─────── a2 ──
//! softmax b   ───────── b0 ─────────┘    └──────── b1 ─────────┘
//! ```

use fmha_abi::Params;

use super::columns::Columns;
use super::{products, softmax};
use crate::attention::output::write_rows;
use crate::attention::scales;
use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::prefill::{self, Readers};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::warp;
use crate::variant::Variant;

/// The kernel. With the sums in tensor memory, no role needs more than its even share of registers.
#[inline(always)]
pub fn run<V: Variant, const KEY_STEPS: usize>(p: &Params, maps: TensorMaps) {
    const { assert!(Columns::fit(V::TILING) && !V::SPEC.skips) };
    let warp = warp::index();
    Columns::allocate(V::TILING, warp);
    prefill::start::<V>(p, warp, Readers { queries: 1, keys: 1, values: 1 });
    match warp {
        0 => schedule_and_load_queries::<V>(p, maps),
        1 => prefill::load_keys::<V>(p, maps, |_, _| {}),
        2 => prefill::load_values::<V>(p, maps),
        3 => products::multiply::<V>(p),
        LOADERS.. => attend::<V, KEY_STEPS>(p, warp),
    }
}

#[inline(always)]
fn schedule_and_load_queries<V: Variant>(p: &Params, maps: TensorMaps) {
    let mut ring = memory::query_ring(p, V::TILING);
    prefill::schedule::<V>(
        p,
        #[inline(always)]
        |rows| prefill::load_query_tiles::<V>(p, maps, rows, &mut ring),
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
