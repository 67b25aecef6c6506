//! The frame of a decode kernel that has one consumer warpgroup, with O in its registers.

use fmha_abi::{Config, WARPGROUP_WARPS};

use super::storage::SharedStorage;
use super::{WARPS, interleaved};
use crate::arch::{cta, warp};
use crate::attention::pack_gqa::ThreadLayout;
use crate::attention::softmax::RowStats;
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::tiles::{KvTile, QTile};
use crate::pipeline::{Consumer, Release};
use crate::scheduler::WorkTile;
use crate::tile::Fragment;

/// With two CTAs on an SM, the warpgroups share 256 registers for each pair of threads.
const fn producer_registers(config: Config) -> u32 {
    if config.scales_tokens() { 80 } else { 88 }
}

/// A consumer's ends of the pipelines.
pub struct Pipes<K, R> {
    /// One tile for each work tile.
    pub q: Consumer<QTile<K>, R>,
    /// K and then V, for each KV tile.
    pub kv: Consumer<KvTile<K>, R>,
}

/// The kernel, in which `attend` computes this warp's O and row stats for a work tile.
///
/// # Safety
/// Every thread calls this once, and `R` waits for the way in which `attend` reads.
pub unsafe fn run<K: Kernel, R: Release, const O: usize>(
    params: &Params,
    maps: TensorMaps,
    attend: impl Fn(&Params, TensorMaps, &WorkTile, &mut Pipes<K, R>) -> (Fragment<O>, [RowStats; 2]),
) {
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the combiner synchronises the CTA.
    unsafe { interleaved::init(storage, warp, WARPGROUP_WARPS, WARPGROUP_WARPS) };
    let mut combiner = Combiner::<K>::new(params, storage.combine(), warp);

    if warp < WARPS {
        if K::CONFIG.ctas_per_sm > 1 {
            cta::release_registers!(producer_registers(K::CONFIG));
        }
        // SAFETY: this is one of its warps.
        return unsafe { interleaved::run::<K>(params, maps, warp) };
    }
    if K::CONFIG.ctas_per_sm > 1 {
        cta::claim_registers!(256 - producer_registers(K::CONFIG));
    }
    // SAFETY: this is one of the four warps that were counted.
    let (mut pipes, work_tiles) = unsafe {
        (Pipes { q: storage.q().consumer(), kv: storage.kv().consumer() }, storage.work_receiver())
    };
    let mut work_tiles = work_tiles.after_previous_kernel();
    while let (work, true) = work_tiles.receive() {
        combiner.begin(&work);
        let (o, stats) = attend(params, maps, &work, &mut pipes);
        combiner.add(&work, ThreadLayout::<K>::first_column(), o, work_tiles.validated(stats));
        combiner.finish(&work);
    }
}
