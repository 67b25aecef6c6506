//! Prefill on the 8-bit tensor cores, for e4m3 queries and for SageAttention.
//!
//! It is [`super::prefill`] with two differences. These tensor cores cannot transpose, so two warps do that to
//! V, and one loads everything. And they keep few bits of a sum, so each tile's product with V starts
//! from zero and is added up in f32.

mod consumer;
mod sage;
mod transpose;

use fmha_abi::{CONSUMERS, Params};

use super::prefill::{claim_registers, release_registers};
use crate::pipeline::load::TensorMaps;
use crate::pipeline::prefill::{self, Readers};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::warp;
use crate::sm90::wgmma::Accumulator;
use crate::variant::Variant;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let warp = warp::index();
    let consumers = V::TILING.groups() * CONSUMERS;
    if warp == LOADERS {
        transpose::ring::<V>(p).init(transpose::WARPS, consumers);
    }
    let readers = Readers { queries: CONSUMERS, keys: consumers, values: transpose::WARPS };
    prefill::start::<V>(p, warp, readers);
    if warp >= LOADERS {
        claim_registers::<V>();
        return consumer::run::<V, VALUE_STEPS, KEY_STEPS>(p, (warp - LOADERS) / CONSUMERS);
    }
    release_registers::<V>();
    match warp {
        0 => prefill::schedule::<V>(p, |_| {}),
        1 => load::<V>(p, maps),
        _ => transpose::run::<V>(p, warp % transpose::WARPS),
    }
}

#[inline(always)]
fn load<V: Variant>(p: &Params, maps: TensorMaps) {
    let (mut queries, mut values) =
        (memory::query_ring(p, V::TILING), memory::value_ring(p, V::TILING));
    prefill::load_keys::<V>(
        p,
        maps,
        #[inline(always)]
        |piece, index| {
            prefill::load_value_tile::<V>(p, maps, piece, index, &mut values);
            // The slots for Q are the last to come free.
            if index == 0 {
                prefill::load_query_tiles::<V>(p, maps, piece.rows, &mut queries);
            }
        },
    );
}
