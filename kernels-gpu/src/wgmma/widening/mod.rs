//! Prefill over an 8-bit cache. It is [`super::prefill`] with a warpgroup that [widens](crate::producer::widen) each tile.
//!
//! One instruction turns a pair of e4m3 into f16, and bf16 would take four. So unless each token has a scale, the MMAs
//! are in f16 whatever Q is.

use fmha_abi::{Chip, ChipSpec, SharedLayout, WARPGROUP_WARPS};

use super::prefill::consumer::{self, Pipes};
use super::prefill::produce;
use crate::arch::wgmma::Accumulator;
use crate::arch::{cta, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::f16_query;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::producer::{self, widen};

/// The four warpgroups start with 128 registers a thread.
const PRODUCER_REGISTERS: u32 = 40;
const WIDENER_REGISTERS: u32 = 56;
const CONSUMER_REGISTERS: u32 = (4 * 128 - PRODUCER_REGISTERS - WIDENER_REGISTERS) / 2;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; S]: Accumulator,
    [[f32; 8]; O]: Accumulator,
{
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    let consumers = K::CONFIG.consumer_groups * WARPGROUP_WARPS;
    let readers = Readers { q: WARPGROUP_WARPS, k: consumers, v: consumers };
    // SAFETY: each warp takes the ends that it is counted for, and a tile of Q has one warpgroup to read it.
    unsafe {
        by_operand::init::<K>(params, warp, readers);
        if warp < producer::WARPS {
            cta::release_registers!(PRODUCER_REGISTERS);
            produce::<K>(
                params,
                maps,
                warp,
                (widen::loaded(storage, 0), widen::loaded(storage, 1)),
            );
        } else if warp < producer::WARPS + consumers {
            cta::claim_registers!(CONSUMER_REGISTERS);
            let group = (warp - producer::WARPS) / WARPGROUP_WARPS;
            let pipes = Pipes::new(SharedStorage::new(&with_known_stages::<K>(params)), group);
            consumer::run::<K, S, O, _>(params, pipes, group, |q| {
                let rescale = f16_query::to_operand(q);
                cta::sync_own_warpgroup(group);
                rescale
            });
        } else {
            cta::release_registers!(WIDENER_REGISTERS);
            widen::run::<K>(params, maps, warp);
        }
    }
}

/// Where shared memory has no room for more than the fewest stages, the host has chosen those. The consumers then
/// need no registers for their numbers.
fn with_known_stages<K: Kernel>(params: &Params) -> Params {
    let (config, least) = (K::CONFIG, K::CONFIG.min_stages);
    let room =
        ChipSpec::of(Chip::Sm90).shared_bytes - config.shared_bytes(least) - config.scratch_bytes;
    let is_full = room < config.q_bytes().min(config.k_bytes());
    let stages = if is_full { least } else { params.shared.stages };
    // SAFETY: they are the same parameters.
    unsafe {
        Params::new(fmha_abi::Params {
            shared: SharedLayout { stages, ..params.shared },
            ..**params
        })
    }
}
