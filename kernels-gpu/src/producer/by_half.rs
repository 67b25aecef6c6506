//! The loaders of a CTA that shares its MMAs with another.
//!
//! Such an MMA takes half of its right operand from each CTA, cut along the columns of the result. So each holds
//! half of K's keys, and one slab of V. Those differ even where V lies in K, and both are loaded.

use fmha_abi::{LOAD_WARPS, WARPGROUP_WARPS};

use super::gather::{self, Request, Together};
use super::interleaved;
use super::storage::SharedStorage;
use crate::arch::tma::CachePolicy;
use crate::arch::{cluster, pdl, shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::format::{Row, load_and_dequantise, with_format};
use crate::kv::load::{self, TileLoad};
use crate::kv::tiles::slab_start;
use crate::pipeline::{Empty, Full, Producer};
use crate::scheduler::{SCHEDULER_WARP, WorkReceiver};
use crate::tile::{Shape, SharedTile};

/// The warp that is left to the family. It reads the work tiles, and releases every stage of Q, K and V.
pub const SPARE_WARP: u32 = 2;

/// Sets up the pipelines.
///
/// # Safety
/// Every warp calls this once, and then the CTA synchronises.
pub unsafe fn init<K: Kernel>(storage: SharedStorage<K>, warp: u32) {
    // One warp looks rows up in the place of the two that would load them.
    let (load_warps, fillers) =
        if K::CONFIG.gathers { (LOAD_WARPS - 1, WARPGROUP_WARPS) } else { (LOAD_WARPS, 1) };
    // SAFETY: one warp has each pipeline.
    unsafe {
        match warp {
            0 => storage.work().init(1, load_warps + K::CONFIG.consumer_groups * WARPGROUP_WARPS),
            1 => storage.q().init(1, 1),
            2 => storage.k().init(fillers, 1),
            5 => storage.v().init(fillers, 1),
            6 if K::CONFIG.gathers => gather::requests(storage).init(1, fillers),
            _ => {}
        }
    }
}

/// Runs one of the other three warps of the first warpgroup.
///
/// # Safety
/// Each calls this once, after [`init`].
pub unsafe fn run<K: Kernel>(params: &Params, maps: TensorMaps, warp: u32) {
    let (storage, rank) = (SharedStorage::<K>::new(params), cluster::rank_in_pair());
    // SAFETY: each warp takes the ends that `init` counted it for.
    unsafe {
        match warp {
            SCHEDULER_WARP => interleaved::schedule::<K>(params, maps),
            0 if K::CONFIG.gathers => {
                let requests = gather::requests(storage).producer();
                gather::look_up::<K>(params, maps, storage.work_receiver(), requests)
            }
            _ if K::CONFIG.gathers => {}
            0 => {
                let pipe = storage.k().producer();
                load_all::<K, _>(params, maps, storage.work_receiver(), pipe, |keys| {
                    keys.half(rank)
                })
            }
            _ => {
                let pipe = storage.v().producer();
                load_all::<K, _>(params, maps, storage.work_receiver(), pipe, |keys| {
                    if params.values_in_keys != 0 { keys } else { keys.values(maps) }.slab(rank)
                })
            }
        }
    }
}

/// Loads one `part` of every KV tile.
fn load_all<K: Kernel, S: Shape>(
    params: &Params,
    maps: TensorMaps,
    work_tiles: WorkReceiver,
    mut pipe: Producer<SharedTile<S>>,
    part: impl Fn(TileLoad<K>) -> TileLoad<K>,
) {
    load::prefetch_maps(params, maps);
    let mut work_tiles = work_tiles.after_previous_kernel();
    // What is read as K may be read again as V, a tile later.
    let policy = match params.values_in_keys | params.persistent {
        0 => CachePolicy::evict_first(),
        _ => CachePolicy::evict_normal(),
    };
    while let (work, true) = work_tiles.receive() {
        for n in 0..work.kv_tiles() {
            part(work.load::<K>(params, maps, n)).start(&mut pipe, policy);
        }
    }
    pdl::launch_dependents();
    shared::wait_copies();
}

/// Runs a warp of the warpgroup that [gathers](gather) both halves.
///
/// # Safety
/// Each of its warps calls this once, after [`init`].
pub unsafe fn run_gatherer<K: Kernel>(params: &Params) {
    let (storage, rank) = (SharedStorage::<K>::new(params), cluster::rank_in_pair());
    // SAFETY: the caller's promise.
    let (mut requests, mut k, mut v) = unsafe {
        (gather::requests(storage).consumer(), storage.k().producer(), storage.v().producer())
    };
    // Where V lies in K one request serves both, and otherwise theirs alternate.
    let (serves_both, mut is_v) = (params.values_in_keys != 0, false);
    pdl::wait();
    loop {
        let request: Full<Request> = requests.wait();
        if !warp::any(request.row_bytes() != 0) {
            return shared::wait_copies();
        }
        if !is_v {
            fill::<K, _>(params, &request, [rank * K::CONFIG.keys / 2, 0], k.acquire());
        }
        if is_v | serves_both {
            fill::<K, _>(params, &request, [0, slab_start(rank) / 2], v.acquire());
        }
        is_v = !(is_v | serves_both);
    }
}

/// Fills this warp's rows of a `stage` with the part of a tile that starts at that row and column.
fn fill<K: Kernel, S: Shape>(
    params: &Params,
    request: &Request,
    [first_row, first_column]: [u32; 2],
    mut stage: Empty<SharedTile<S>>,
) {
    let row = Row { bytes: request.row_bytes(), first_column, blocks: params.blocks };
    let source = |row| request.addresses(first_row + row);
    // SAFETY: the lookup warp sends only rows of the pool, and each warp writes what is its own.
    unsafe {
        with_format!(
            params.cache_format,
            [Half, TwoParts if K::CONFIG.takes_two_parts(), BlockScaled, E4m3],
            F => load_and_dequantise::<F, Together<K>, S>(&mut stage, row, source)
        );
    }
    stage.commit_copies(K::CONFIG.gather);
}
