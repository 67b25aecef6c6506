//! Three load warps and a scheduler warp, for a kernel whose K and V alternate in one pipeline.
//!
//! The load warps take turns at that pipeline, and the scheduler warp loads Q. Where a tile has two slabs,
//! two warps load one each, and the third loads Q.
//!
//! Dividing the work takes a microsecond or two. So it is done *speculatively*, while the kernel before this
//! one may still be running (PDL). That kernel may yet change the lengths, and it is then done again.

use core::mem;

use fmha_abi::{LOAD_WARPS, WARPGROUP_WARPS};

#[cfg(feature = "tma")]
use super::gather;
use super::storage::SharedStorage;
use crate::arch::tma::CachePolicy;
use crate::arch::{IS_HOPPER_OR_LATER, pdl, shared, warp};
use crate::combine::kernel::record;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::order::{self, Load};
use crate::kv::tiles::{KvTile, QTile};
use crate::kv::{load, query};
use crate::pipeline::Producer;
use crate::scheduler::{SCHEDULER_WARP, StreamK, Validator, WorkReceiver, WorkSender, WorkTile};

/// The load warps that read work tiles, and the warps that fill a stage of K or V.
pub(super) fn loading_warps<K: Kernel>() -> [u32; 2] {
    // One warp looks rows up in the place of the two that would load them.
    if K::CONFIG.gathers { [LOAD_WARPS - 1, WARPGROUP_WARPS] } else { [LOAD_WARPS, 1] }
}

/// Sets up the pipelines, for so many warps beside the producers that read work tiles, and for so many
/// that release a stage. Both sides of a seesaw release Q, and both CTAs of a pair a slab.
///
/// # Safety
/// Every warp calls this once, and then the CTA synchronises.
pub unsafe fn init<K: Kernel>(
    storage: SharedStorage<K>,
    warp: u32,
    work_readers: u32,
    readers: u32,
) {
    let [load_warps, fillers] = loading_warps::<K>();
    let q_readers = if K::CONFIG.alternates { 2 * readers } else { readers };
    let kv_readers = K::CONFIG.ctas() * readers;
    // SAFETY: one warp has each pipeline.
    unsafe {
        match warp {
            0 => storage.work().init(1, load_warps + work_readers),
            1 => storage.q().init(1, q_readers),
            2 => storage.kv::<0>().init(fillers, kv_readers),
            5 if K::CONFIG.slabs() > 1 => storage.kv::<1>().init(fillers, kv_readers),
            #[cfg(feature = "tma")]
            6 if K::CONFIG.gathers => gather::requests(storage).init(1, fillers),
            _ => {}
        }
    }
}

/// Runs one of the four warps, for tiles of one slab.
///
/// # Safety
/// Each calls this once, after [`init`].
pub unsafe fn run<K: Kernel>(params: &Params, maps: TensorMaps, warp: u32) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: each warp takes the ends that `init` counted it for.
    unsafe {
        if warp == SCHEDULER_WARP {
            return Scheduler::new(storage, maps, Some(storage.q().producer())).run(params);
        }
        let spacing = if K::CONFIG.reads_v_in_k { 1 + params.values_in_keys } else { 1 };
        let pipe = storage.kv::<0>().in_turns(warp, LOAD_WARPS).producer();
        load_kv(
            params,
            maps,
            storage.work_receiver(),
            pipe,
            [warp * spacing, LOAD_WARPS * spacing],
        );
    }
}

/// Likewise for tiles of two slabs.
///
/// # Safety
/// The same.
pub unsafe fn run_by_slab<K: Kernel>(params: &Params, maps: TensorMaps, warp: u32) {
    let (storage, loads) = (SharedStorage::<K>::new(params), [0, 1 + params.values_in_keys]);
    // SAFETY: as in `run`.
    unsafe {
        match warp {
            SCHEDULER_WARP => Scheduler::new(storage, maps, None).run(params),
            #[cfg(feature = "tma")]
            0 if K::CONFIG.gathers => {
                let requests = gather::requests(storage).producer();
                gather::look_up::<K>(params, maps, storage.work_receiver(), requests)
            }
            1 if K::CONFIG.gathers => {}
            0 => {
                load_kv(params, maps, storage.work_receiver(), storage.kv::<0>().producer(), loads)
            }
            1 => {
                load_kv(params, maps, storage.work_receiver(), storage.kv::<1>().producer(), loads)
            }
            _ => load_q(params, maps, storage.work_receiver(), storage.q().producer()),
        }
    }
}

/// Runs the scheduler warp alone, which also loads Q.
///
/// # Safety
/// One warp calls this once, after the pipelines of work tiles and of Q have been set up.
#[cfg(feature = "tcgen05")]
pub unsafe fn schedule<K: Kernel>(params: &Params, maps: TensorMaps) {
    let storage = SharedStorage::<K>::new(params);
    // SAFETY: the caller's promise.
    unsafe { Scheduler::new(storage, maps, Some(storage.q().producer())).run(params) }
}

/// Makes every `step`th load from `first` on. They are numbered through all work tiles.
fn load_kv<K: Kernel, const SLAB: u32>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    mut pipe: Producer<KvTile<K, SLAB>>,
    [first, step]: [u32; 2],
) {
    load::prefetch_maps(params, maps);
    pdl::wait();
    if params.side_by_side != 0 {
        pdl::launch_dependents();
    }

    // Even where two CTAs read a tile, keeping it costs more: it pushes out code and page tables.
    let is_read_again = K::CONFIG.sparse && params.persistent != 0;
    let policy =
        if is_read_again { CachePolicy::evict_normal() } else { CachePolicy::evict_first() };
    let mut number = first;
    while let (work, true) = work_tiles.receive() {
        while number < 2 * work.kv_tiles() {
            let Load { tile, is_v, follows_vote } = Load::number::<K>(number, work.kv_tiles());
            let keys = work.load::<K>(params, maps, tile).slab(SLAB);
            let load = if is_v { keys.values(maps) } else { keys };
            if K::CONFIG.v_transposed && is_v {
                load.start_transposed(&mut pipe, policy);
            } else if follows_vote && !pipe.peek(|k| order::is_kept(k)) {
                pipe.acquire().commit();
            } else {
                load.start(&mut pipe, policy);
            }
            number += step;
        }
        number -= 2 * work.kv_tiles();
    }
    pdl::launch_dependents();
    shared::wait_copies();
}

/// Q's one stage is seldom free, so L2 fetches it first.
fn load_q<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    mut work_tiles: WorkReceiver,
    mut pipe: Producer<QTile<K>>,
) {
    pdl::wait();
    let mut is_first = true;
    while let (work, true) = work_tiles.receive() {
        if !mem::take(&mut is_first) {
            query::prefetch::<K>(params, work.rows());
        }
        query::load(params, maps, work.rows(), 0, &mut pipe);
    }
    shared::wait_copies();
}

/// The scheduler warp, which works one work tile ahead of the others.
struct Scheduler<'a, K> {
    sender: WorkSender,
    validator: Validator<'a>,
    maps: TensorMaps,
    /// Set if it loads Q.
    q_pipe: Option<Producer<QTile<K>>>,
}

impl<'a, K: Kernel> Scheduler<'a, K> {
    /// # Safety
    /// Only the scheduler warp calls this, and once.
    unsafe fn new(
        storage: SharedStorage<'a, K>,
        maps: TensorMaps,
        q_pipe: Option<Producer<QTile<K>>>,
    ) -> Self {
        // SAFETY: the caller's promise.
        let (pipe, validator) = unsafe { (storage.work().producer(), storage.validator().start()) };
        Self { sender: WorkSender::new(pipe), validator, maps, q_pipe }
    }

    fn run(self, params: &Params) {
        if K::CONFIG.sparse && params.persistent != 0 {
            self.run_persistent(params);
        } else if params.queries.offsets != 0 {
            self.run_stream_k::<1>(params);
        } else {
            // Every instruction here delays the CTA's first load, and this copy sheds a third of them. It
            // also has the registers to keep more lengths.
            self.run_stream_k::<4>(&params.with_even_queries());
        }
    }

    fn run_stream_k<const HELD: usize>(mut self, params: &Params) {
        let validator = self.validator.with(params);
        // The lengths of a larger batch would have to be searched twice.
        let mut is_speculating = IS_HOPPER_OR_LATER && StreamK::<K, HELD>::holds_all(params);
        if !is_speculating {
            pdl::wait();
        }
        'restart: loop {
            let mut scheduler = StreamK::<K, HELD>::new(params);
            pdl::wait();
            // These arrive while the first work tile is worked out.
            let mut change = scheduler.read_changes(mem::take(&mut is_speculating));
            loop {
                let (verdict, work) = (validator.verdict(), scheduler.next());
                let is_stale = || warp::any(mem::take(&mut change) != 0);
                if !self.sender.send_unless(work, verdict, is_stale) {
                    continue 'restart;
                }
                let (work, true) = self.sender.last() else { break 'restart };
                self.load_q(params, &work);
                record::<K>(params, &self.sender.last().0);
                validator.check::<K>(|| self.sender.last().0);
            }
        }
        validator.zero_padding();
        shared::wait_copies();
    }

    /// The queue is in the workspace, so this cannot speculate.
    fn run_persistent(mut self, params: &Params) {
        pdl::wait();
        // SAFETY: this is the scheduler warp, and `self` is used up.
        let mut scheduler = unsafe { SharedStorage::<K>::new(params).persistent() };
        scheduler.start();
        while scheduler.send_next(self.sender.with_verdict(self.validator.verdict())) {
            self.load_q(params, &self.sender.last().0);
            self.validator.check::<K>(|| self.sender.last().0);
            self.sender.wait_for_demand();
        }
        scheduler.finish();
        self.validator.zero_padding();
        shared::wait_copies();
    }

    fn load_q(&mut self, params: &Params, work: &WorkTile) {
        if let Some(pipe) = &mut self.q_pipe {
            query::load(params, self.maps, work.rows(), 0, pipe);
        }
    }
}
