//! Prefill: one warpgroup schedules and loads, and two or three take turns at the tensor cores.

mod consumer;
mod tables;
mod vote;

use fmha_abi::{CONSUMERS, Params};

use crate::pipeline::load::TensorMaps;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::prefill::{self, Readers};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::{block, warp};
use crate::schedule::Piece;
use crate::sm90::wgmma::Accumulator;
use crate::variant::Variant;

/// The kernel.
#[inline(always)]
pub fn run<V: Variant, const VALUE_STEPS: usize, const KEY_STEPS: usize>(
    p: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; VALUE_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let warp = warp::index();
    let consumers = V::TILING.groups() * CONSUMERS;
    prefill::start::<V>(
        p,
        warp,
        Readers { queries: CONSUMERS, keys: consumers, values: consumers },
    );
    if warp < LOADERS {
        release_registers::<V>();
        match warp {
            0 => prefill::schedule::<V>(p, |_| {}),
            1 => prefill::load_keys::<V>(p, maps, |_, _| {}),
            2 => prefill::load_values::<V>(p, maps),
            _ => load_queries::<V>(p, maps),
        }
    } else {
        claim_registers::<V>();
        consumer::run::<V, VALUE_STEPS, KEY_STEPS>(p, (warp - LOADERS) / CONSUMERS);
    }
}

#[inline(always)]
fn load_queries<V: Variant>(p: &Params, maps: TensorMaps) {
    let (mut pieces, mut ring) = (Pieces::new(V::TILING), memory::query_ring(p, V::TILING));
    while let (Piece { rows, .. }, true) = pieces.receive() {
        prefill::load_query_tiles::<V>(p, maps, rows, &mut ring);
    }
}

/// For the loaders. A block starts with 168 registers a thread if it has two consumers, and 128 if three.
#[inline(always)]
pub fn release_registers<V: Variant>() {
    match V::TILING.groups() {
        2 => block::release_registers::<40>(),
        _ => block::release_registers::<32>(),
    }
}

/// For the consumers.
#[inline(always)]
pub fn claim_registers<V: Variant>() {
    match V::TILING.groups() {
        2 => block::claim_registers::<232>(),
        _ => block::claim_registers::<160>(),
    }
}
