//! Prefill over an e4m3 cache. It is [`super::prefill`] with one more step on each tile's way.
//!
//! ```text
//!           ┌─ e4m3 K ─► widening warp ─ f16 K ─┐
//! load warp ┼─ e4m3 V ─► widening warp ─ f16 V ─┼─► consumers
//!           └─────────────── Q ─────────────────┘
//! ```
//!
//! One instruction turns a pair into f16, and bf16 would take four. So the MMAs are in f16 whatever Q is.

mod cache;
mod query;

use fmha_abi::WARPGROUP_WARPS;

use self::cache::{Bytes, widen};
use super::prefill::consumer::{self, Pipes};
use crate::arch::wgmma::Accumulator;
use crate::arch::{cta, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::scheduler::SCHEDULER_WARP;
use crate::tile::Shape;

/// The three warpgroups start with 168 registers a thread.
const PRODUCER_REGISTERS: u32 = 56;
const CONSUMER_REGISTERS: u32 = (3 * 168 - PRODUCER_REGISTERS) / 2;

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
    // SAFETY: the scratch has the loaded stages of K, and then those of V. Each warp takes the ends that it is
    // counted for, and a tile of Q has one warpgroup to read it.
    unsafe {
        let loaded = |operand: u32| {
            let (bytes, stride) = (K::CONFIG.scratch_bytes / 2, Bytes::<K>::BYTES);
            let barriers = storage.spare_barrier(operand * 2 * (bytes / stride));
            Pipeline::new(barriers, storage.scratch() + operand * bytes, stride, bytes / stride)
        };
        if warp < 2 {
            loaded(warp).init(1, 1);
        }
        by_operand::init::<K>(
            params,
            warp,
            Readers { q: WARPGROUP_WARPS, k: consumers, v: consumers },
        );
        if warp >= producer::WARPS {
            cta::claim_registers::<CONSUMER_REGISTERS>();
            let group = (warp - producer::WARPS) / WARPGROUP_WARPS;
            let pipes = Pipes::new(storage, group);
            return consumer::run::<K, S, O, _>(params, pipes, group, |q| query::to_f16(q, group));
        }
        cta::release_registers::<PRODUCER_REGISTERS>();
        match warp {
            SCHEDULER_WARP => by_operand::schedule::<K>(params),
            0 => {
                widen::<K, _>(storage.work_receiver(), loaded(0).consumer(), storage.k().producer())
            }
            1 => {
                widen::<K, _>(storage.work_receiver(), loaded(1).consumer(), storage.v().producer())
            }
            _ => {
                let pipes = (storage.q().producer(), loaded(0).producer(), loaded(1).producer());
                by_operand::load_all(params, maps, storage.work_receiver(), pipes);
            }
        }
    }
}
