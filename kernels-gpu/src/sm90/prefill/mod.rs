//! Prefill: one warpgroup schedules and loads, and two or three take turns at the tensor cores.

mod consumer;
pub mod loaders;
mod tables;

use fmha_abi::{CONSUMERS, PRODUCERS, Params};

use crate::pipeline::load::TensorMaps;
use crate::pipeline::ring::{Ring, Stage};
use crate::pipeline::{LOADERS, memory};
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{block, global, mbarrier, warp};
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
    start::<V>(p, warp, V::TILING.groups() * CONSUMERS);
    if warp < LOADERS {
        release_registers::<V>();
        loaders::run::<V>(p, maps, warp);
    } else {
        claim_registers::<V>();
        consumer::run::<V, VALUE_STEPS, KEY_STEPS>(p, (warp - LOADERS) / CONSUMERS);
    }
}

/// Sets up the rings, V's for so many warps that read it, and waits until memory may be used.
#[inline(always)]
pub fn start<V: Variant>(p: &Params, warp: u32, value_readers: u32) {
    let consumers = V::TILING.groups() * CONSUMERS;
    match warp {
        0 => memory::piece_ring(V::TILING).init(1, PRODUCERS + consumers),
        1 => memory::query_ring(p, V::TILING).init(1, CONSUMERS),
        2 => memory::key_ring(p, V::TILING).init(1, consumers),
        3 => memory::value_ring(p, V::TILING).init(1, value_readers),
        _ => {}
    }
    mbarrier::publish_init();
    block::sync();
    if p.side_by_side == 0 {
        block::await_earlier_kernels();
    } else {
        // Decode has done that wait, and only then let this kernel start.
        global::acquire();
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

/// Waits for this consumer's next Q, and steps over those of the others.
#[inline(always)]
pub fn await_queries<V: Variant>(queries: &mut Ring) -> Stage {
    let q = queries.await_stage();
    queries.skip(V::TILING.groups() - 1);
    q
}
