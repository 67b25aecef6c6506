//! Prefill: one warpgroup schedules, loads and issues the MMAs, and two for each tile of Q run its softmax.
//!
//! Two tiles of Q play ping-pong, so that the tensor cores work for one during the other's softmax:
//!
//! ```text
//! MMA warp    QK a1  PV a0 │ QK b1  PV b0 │ QK a2  PV a1 │ QK b2  PV b1
//! softmax a   ── a0 ──┘    └──────── a1 ─────────┘       └─────── a2 ──
//! softmax b   ───────── b0 ─────────┘    └──────── b1 ─────────┘
//! ```

use super::mma::{KvPipes, MmaWarp, Operands};
use super::softmax::SoftmaxWarp;
use super::tmem::Tmem;
use crate::arch::{cta, warp};
use crate::combine::queue::deliver;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::tiles::QTile;
use crate::producer;
use crate::producer::by_operand::{self, Readers};
use crate::producer::storage::SharedStorage;
use crate::scheduler::{SCHEDULER_WARP, WorkReceiver};

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    const { assert!(!K::CONFIG.skips) };
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // With two tiles of Q, the five warpgroups start with 96 registers a thread. The narrowest head has
    // the fewest descriptors to keep, and so can leave more to the softmax.
    let shape = (K::CONFIG.q_tiles(), K::CONFIG.head_dim);
    // SAFETY: `init` synchronises the CTA, and each warp then takes the ends that it was counted for.
    unsafe {
        Tmem::allocate(storage, warp);
        by_operand::init::<K>(params, warp, Readers { q: 1, k: 1, v: 1 });
        if warp >= producer::WARPS {
            match shape {
                (2, ..=64) => cta::claim_registers::<112>(),
                (2, _) => cta::claim_registers::<104>(),
                _ => {}
            }
            attend::<K, S>(
                params,
                storage.work_receiver(),
                SoftmaxWarp::new(Tmem::new(storage), warp),
            );
            return Tmem::free(storage, warp);
        }
        match shape {
            (2, ..=64) => cta::release_registers::<32>(),
            (2, _) => cta::release_registers::<64>(),
            _ => {}
        }
        match warp {
            SCHEDULER_WARP => by_operand::schedule::<K>(params),
            1 => {
                let (mut q, k) = (storage.q().producer(), storage.k().producer());
                by_operand::load_k::<K, _>(params, maps, storage.work_receiver(), k, |work, n| {
                    if n == 0 {
                        by_operand::load_q_tiles(params, maps, work, &mut q);
                    }
                });
            }
            2 => by_operand::load_v::<K, _>(
                params,
                maps,
                storage.work_receiver(),
                storage.v().producer(),
            ),
            _ => {
                let (q, kv) =
                    (storage.q().consumer(), (storage.k().consumer(), storage.v().consumer()));
                multiply(MmaWarp::new(params, Tmem::new(storage)), storage.work_receiver(), q, kv);
            }
        }
    }
}

fn multiply<K: Kernel>(
    mut mma: MmaWarp<K>,
    mut work_tiles: WorkReceiver,
    mut q: Operands<K, QTile<K>>,
    mut kv: impl KvPipes<K>,
) {
    while let (work, true) = work_tiles.receive() {
        match K::CONFIG.q_tiles() {
            1 => mma.qk_a_tile_ahead(&work, [q.wait()], &mut kv),
            _ => mma.qk_a_tile_ahead(&work, [q.wait(), q.wait()], &mut kv),
        }
    }
}

fn attend<K: Kernel, const S: usize>(
    params: &Params,
    mut work_tiles: WorkReceiver,
    mut softmax: SoftmaxWarp<K>,
) {
    while let (work, true) = work_tiles.receive() {
        let stats = work_tiles.validated(softmax.attend::<S>(params, &work, params.lazy_max != 0));
        softmax.for_each_part(&work, |column, mut o| {
            deliver::<K, _>(params, work.rows(), work.partial(), [0, column], &mut o, stats);
        });
    }
}
