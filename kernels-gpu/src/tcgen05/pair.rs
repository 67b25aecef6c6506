//! MLA for 128 rows, on a pair of CTAs that share each MMA.
//!
//! O of 128 rows by 512 columns would fill the tensor memory of one SM. In a pair each has 64 of the rows, spread over
//! all its lanes, so none of its tensor cores idles:
//!
//! ```text
//!                     shared memory                       lanes 0 to 63       lanes 64 to 127
//! CTA 0   Q, P rows 0..64     K keys 0..32    V slab 0    S of keys 0..32,    S of keys 32..64,
//! CTA 1   Q, P rows 64..128   K keys 32..64   V slab 1    slab 0 of O         slab 1 of O
//! ```
//!
//! Both run the scheduler, and find the same work tiles. One warpgroup schedules, loads and issues the MMAs, and two
//! run the softmax. A fourth may [gather](producer::gather).

use super::decode::{FIRST_GATHERER, attend, multiply_all};
use super::softmax::SoftmaxWarp;
use super::tmem::Tmem;
use crate::arch::{cta, warp};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::producer::storage::SharedStorage;
use crate::producer::{self, by_half};
use crate::tile::STEP;

/// The steps in a softmax warp's half of a tile's keys.
const S_STEPS: usize = 2;

/// In a kernel that gathers, the four warpgroups start with 128 registers a thread.
const PRODUCER_REGISTERS: u32 = 120;
const GATHERER_REGISTERS: u32 = 104;
const SOFTMAX_REGISTERS: u32 = (4 * 128 - PRODUCER_REGISTERS - GATHERER_REGISTERS) / 2;

/// The kernel.
///
/// # Safety
/// It is the whole of a launch that follows its `KernelSpec`, in clusters of two.
pub unsafe fn run<K: Kernel, const Q: usize, const S: usize, const O: usize>(
    params: &Params,
    maps: TensorMaps,
) {
    const { assert!(K::CONFIG.keys == 2 * S_STEPS as u32 * STEP && !K::CONFIG.skips) };
    let (warp, storage) = (warp::index(), SharedStorage::<K>::new(params));
    // SAFETY: the combiner synchronises the CTA, and each warp then takes the ends that it was counted for.
    unsafe {
        by_half::init(storage, warp);
        Tmem::allocate(storage, warp);
        let combiner = Combiner::<K>::new(params, storage.combine(), warp);
        if warp < producer::WARPS {
            if K::CONFIG.gathers {
                cta::release_registers!(PRODUCER_REGISTERS);
            }
            if warp != by_half::SPARE_WARP {
                return by_half::run::<K>(params, maps, warp);
            }
            let mut pipes = (storage.k().consumer(), storage.v().consumer());
            multiply_all::<K>(params, |mma, work, q| mma.qk_a_tile_ahead(work, [q], &mut pipes));
        } else if K::CONFIG.gathers && warp >= FIRST_GATHERER {
            cta::release_registers!(GATHERER_REGISTERS);
            by_half::run_gatherer::<K>(params);
        } else {
            if K::CONFIG.gathers {
                cta::claim_registers!(SOFTMAX_REGISTERS);
            }
            let (softmax, is_lazy) =
                (SoftmaxWarp::new(Tmem::new(storage), warp), params.lazy_max != 0);
            attend::<K, S_STEPS>(params, storage.work_receiver(), softmax, combiner, is_lazy);
            Tmem::free(storage, warp);
        }
    }
}
