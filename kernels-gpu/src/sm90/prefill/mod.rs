//! Prefill: one warpgroup schedules and loads, and two or three take turns at the tensor cores.

mod consumer;
mod loaders;
mod tables;

use fmha_abi::{CONSUMERS, PRODUCERS, Params};

use crate::pipeline::load::TensorMaps;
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
    let (warp, groups) = (warp::index(), V::TILING.groups());
    match warp {
        0 => memory::piece_ring(V::TILING).init(1, PRODUCERS + groups * CONSUMERS),
        1 => memory::query_ring(p, V::TILING).init(1, CONSUMERS),
        2 => memory::key_ring(p, V::TILING).init(1, groups * CONSUMERS),
        3 => memory::value_ring(p, V::TILING).init(1, groups * CONSUMERS),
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

    // A block starts with 168 registers a thread if it has two consumers, and with 128 if three.
    if warp < LOADERS {
        match groups {
            2 => block::release_registers::<40>(),
            _ => block::release_registers::<32>(),
        }
        loaders::run::<V>(p, maps, warp);
    } else {
        match groups {
            2 => block::claim_registers::<232>(),
            _ => block::claim_registers::<160>(),
        }
        consumer::run::<V, VALUE_STEPS, KEY_STEPS>(p, (warp - LOADERS) / CONSUMERS);
    }
}
