//! Prefill on the 8-bit tensor cores, for e4m3 queries and for SageAttention.
//!
//! It is [`super::prefill`] with two differences. These tensor cores cannot transpose, so two warps do that to
//! V, and one loads everything. And they keep few bits of a sum, so each tile's PV starts from zero and is
//! added to O in f32.

mod consumer;
mod sage;
mod transpose;

use fmha_abi::{Stages, WARPGROUP_WARPS};

use self::consumer::Pipes;
use super::prefill::{claim_registers, release_registers};
use crate::arch::wgmma::Accumulator;
use crate::arch::{shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::pipeline::Pipeline;
use crate::producer;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::scheduler::SCHEDULER_WARP;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) where
    [[f32; 8]; S]: Accumulator,
{
    let (warp, storage, groups) =
        (warp::index(), SharedStorage::<K>::new(params), K::CONFIG.consumer_groups);
    let readers = Readers { q: WARPGROUP_WARPS, k: groups * WARPGROUP_WARPS, v: transpose::WARPS };
    // SAFETY: the transposed tiles lie in V's scratch, behind those that were loaded. Each warp takes the
    // ends that it is counted for, and those that read by `ldmatrix` fence before they release.
    unsafe {
        let transposed = || {
            let (stages, stride) = (storage.stages(), K::CONFIG.v_scratch_bytes);
            let offset =
                K::CONFIG.shared_bytes(Stages { v: 0, ..stages }) + stages.v * K::CONFIG.v_bytes();
            Pipeline::new(storage.spare_barrier(0), shared::base() + offset, stride, stages.v)
        };
        if warp == producer::WARPS {
            transposed().init(transpose::WARPS, groups * WARPGROUP_WARPS);
        }
        by_operand::init::<K>(params, warp, readers);
        if warp >= producer::WARPS {
            claim_registers::<K>();
            let group = (warp - producer::WARPS) / WARPGROUP_WARPS;
            let pipes = Pipes {
                work_tiles: storage.work_receiver(),
                q: storage.q().in_turns(group, groups).consumer(),
                k: storage.k().consumer(),
                v: transposed().consumer(),
            };
            return consumer::run::<K, S, O>(params, pipes, group);
        }
        release_registers::<K>();
        match warp {
            SCHEDULER_WARP => by_operand::schedule::<K>(params),
            2 => {
                let pipes =
                    (storage.q().producer(), storage.k().producer(), storage.v().producer());
                by_operand::load_all(params, maps, storage.work_receiver(), pipes);
            }
            _ => {
                let (from, to) = (storage.v().consumer(), transposed().producer());
                transpose::run::<K>(storage.work_receiver(), from, to, warp % transpose::WARPS);
            }
        }
    }
}
