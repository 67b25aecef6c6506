//! The loaders of a CTA that shares its MMAs with another.
//!
//! Such an MMA takes half of its right operand from each CTA, cut along the columns of the result. So each holds
//! half of K's keys, and one slab of V. Those differ even where V lies in K, and both are loaded.

use core::marker::PhantomData;

use fmha_abi::{WARP_ROWS, WARPGROUP_WARPS};

use super::gather::{self, Request, Together};
use super::interleaved;
use super::storage::SharedStorage;
use crate::arch::tma::CachePolicy;
use crate::arch::{cluster, pdl, shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::format::{CacheFormat, Row, Streamed, with_format};
use crate::kv::gather::own_piece;
use crate::kv::load::{self, TileLoad};
use crate::kv::tiles::{KTile, Keys, VTile, Values, slab_start};
use crate::pipeline::{Full, Producer};
use crate::scheduler::{SCHEDULER_WARP, WorkReceiver};
use crate::tile::{Shape, SharedTile};

/// The warp that is left to the family. It reads the work tiles, and releases every stage of Q, K and V.
pub const SPARE_WARP: u32 = 2;

/// Sets up the pipelines.
///
/// # Safety
/// Every warp calls this once, and then the CTA synchronises.
pub unsafe fn init<K: Kernel>(storage: SharedStorage<K>, warp: u32) {
    let [load_warps, fillers] = interleaved::loading_warps::<K>();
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
        if !warp::any(request.row(params, 0).bytes != 0) {
            return shared::wait_copies();
        }
        let (has_k, has_v) = (!is_v, is_v | serves_both);
        with_format!(
            params.cache_format,
            [Half, TwoParts if K::CONFIG.takes_two_parts(), BlockScaled, E4m3],
            F => {
                if has_k {
                    fill_k::<F, K>(params, &request, rank, &mut k);
                }
                if has_v {
                    fill_v::<F, K>(params, &request, rank, &mut v);
                }
            }
        );
        is_v = !has_v;
    }
}

/// One slab of a CTA's half of K, which is how two warps share 16 of its rows.
struct HalfSlab<K, const SLAB: u32>(PhantomData<K>);

impl<K: Kernel, const SLAB: u32> Shape for HalfSlab<K, SLAB> {
    const ROWS: u32 = Keys::<K, 0>::ROWS;
    const ROW_BYTES: u32 =
        if SLAB == 0 { slab_start(1) } else { Keys::<K, 0>::ROW_BYTES - slab_start(1) };
}

/// Fills this warp's part of the next half of K.
fn fill_k<F: CacheFormat, K: Kernel>(
    params: &Params,
    request: &Request,
    rank: u32,
    pipe: &mut Producer<KTile<K>>,
) {
    let (own, first_key) = (warp::index() % WARPGROUP_WARPS, rank * Keys::<K, 0>::ROWS);
    let (first_row, row) = (own % 2 * WARP_ROWS, |slab| request.row(params, slab));
    // SAFETY: the four warps have different parts.
    unsafe {
        match own / 2 {
            _ if !F::HAS_8_BITS => copy::<F, K, _>(request, first_key, row(0), pipe),
            0 => {
                stream::<F, K, HalfSlab<K, 0>, _>(request, first_key, row(0), [first_row, 0], pipe)
            }
            _ => {
                let corner = [first_row, slab_start(1)];
                stream::<F, K, HalfSlab<K, 1>, _>(request, first_key, row(1), corner, pipe)
            }
        }
    }
}

/// Fills this warp's rows of the next slab of V.
fn fill_v<F: CacheFormat, K: Kernel>(
    params: &Params,
    request: &Request,
    rank: u32,
    pipe: &mut Producer<VTile<K>>,
) {
    let (first_row, row) = (warp::index() % WARPGROUP_WARPS * WARP_ROWS, request.row(params, rank));
    match F::HAS_8_BITS {
        // SAFETY: the four warps have different rows.
        true => unsafe { stream::<F, K, Values<K>, _>(request, 0, row, [first_row, 0], pipe) },
        false => copy::<F, K, _>(request, 0, row, pipe),
    }
}

/// Copies this warp's share of the next stage, whose 16-bit rows are the request's from `first_key` on.
fn copy<F: CacheFormat, K: Kernel, S: Shape>(
    request: &Request,
    first_key: u32,
    row: Row,
    pipe: &mut Producer<SharedTile<S>>,
) {
    let (source, mut stage) =
        (|nth| request.addresses((first_key + nth) % K::CONFIG.keys), pipe.acquire());
    // SAFETY: the lookup warp sends only rows of the pool.
    unsafe { F::load::<Together<K>, S>(&mut stage, row, source) };
    stage.commit_copies(K::CONFIG.gather);
}

/// The same for 8-bit rows. Its share is 16 of them, as wide as a `P`, whose corner is at that row and byte.
///
/// # Safety
/// The share lies in the stage, and no other warp has any of it.
unsafe fn stream<F: CacheFormat, K: Kernel, P: Shape, S: Shape>(
    request: &Request,
    first_key: u32,
    row: Row,
    [first_row, first_byte]: [u32; 2],
    pipe: &mut Producer<SharedTile<S>>,
) {
    const { assert!(P::ROWS == S::ROWS) };
    let source = |nth| request.addresses(first_key + first_row + nth);
    // SAFETY: the caller's promise, and the lookup warp sends only rows of the pool.
    unsafe {
        let rows = Streamed::<F>::start(row, P::PANELS, source);
        let stage = pipe.acquire();
        let own = own_piece(&stage) + stage.offset(first_row, first_byte);
        rows.store::<K::Element>(|panel| own + panel * S::PANEL_STRIDE);
        stage.commit_copies(K::CONFIG.gather);
    }
}
