//! Scheduling and loading in a CTA that has no warps to spare for them.
//!
//! Without `setmaxnreg` a load warp would take as many registers as a consumer. So all warps load, with one
//! buffer for K and one for V. Each is filled while the other is read, and a barrier parts the two phases.
//!
//! ```text
//! compute   │ QK 0   │ softmax 0, PV 0 │ QK 1   │ softmax 1, PV 1 │
//! load      │ V 0    │ K 1             │ V 1    │ K 2             │
//! ```
//!
//! One warp finds the next work tile while the others wait. Another CTA has the SM meanwhile. Where the host
//! can count the work tiles, it launches a CTA for each, and the GPU's own scheduler is the queue.

use super::storage::SharedStorage;
use crate::arch::{cta, shared, warp};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::load::Run;
use crate::kv::query;
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::scheduler::{Message, SCHEDULER_WARP, WorkTile};

const MAPS: TensorMaps = TensorMaps::NONE;

/// The tiles of one work tile, as they arrive. Every thread of the CTA makes each call together, and a tile
/// can be read only until the next.
pub struct Tiles<'a, K> {
    params: &'a Params,
    message: &'a Message,
    work: WorkTile,
    q: QTile<K>,
    k: KTile<K>,
    v: VTile<K>,
    /// The KV tile that is being loaded, and this thread's run of it.
    n: u32,
    run: Run<K>,
}

/// The kernel, in which `attend` computes a work tile. It is also told whether the input is valid.
///
/// # Safety
/// Every thread calls this once. `attend` waits for K and then V of each KV tile, and then finishes.
pub unsafe fn run<K: Kernel>(params: &Params, attend: impl Fn(Tiles<K>, bool)) {
    let (storage, schedules) = (SharedStorage::<K>::new(params), warp::index() == SCHEDULER_WARP);
    // SAFETY: only one warp uses the first two, and barriers part the message's writes from its reads.
    let (mut scheduler, validator, mut message) =
        unsafe { (storage.persistent(), storage.validator(), storage.work().only_stage()) };
    if schedules {
        validator.start();
        scheduler.start();
    }
    loop {
        if schedules {
            scheduler.send_next(|work| message.write(work));
        }
        cta::sync();
        let (work, true) = message.read() else { break };
        // SAFETY: all warps have finished the last work tile, and they wait for Q below.
        let tiles = unsafe { Tiles::start(params, &message, work) };
        let is_bad = schedules && {
            validator.check::<K>(|| message.read().0);
            !validator.verdict()
        };
        shared::wait_copies();
        attend(tiles, !cta::any(is_bad));
        if params.persistent == 0 {
            return;
        }
    }
    if schedules && params.persistent != 0 {
        scheduler.finish();
        validator.zero_padding();
    }
}

impl<'a, K: Kernel> Tiles<'a, K> {
    /// Starts loading Q and the first K.
    ///
    /// # Safety
    /// The buffers are free, and Q has landed in all threads before any other call.
    unsafe fn start(params: &'a Params, message: &'a Message, work: WorkTile) -> Self {
        let storage = SharedStorage::<K>::new(params);
        // SAFETY: the caller's promise, and `swap` parts the later writes from the reads.
        let (mut q, mut k, v) = unsafe {
            (storage.q().only_stage(), storage.k().only_stage(), storage.v().only_stage())
        };
        let mut run = Run::new();
        run.find(work.load(params, MAPS, 0), true);
        // SAFETY: the run is that of these keys.
        unsafe { run.start_k(work.load(params, MAPS, 0), true, &mut k) };
        query::gather::<K>(params, work.rows(), 0, &mut q);
        Self { params, message, work, q, k, v, n: 0, run }
    }

    /// What reads the work tile anew, so that what is seldom needed of it takes no registers.
    pub fn work_reader(&self) -> impl Fn() -> WorkTile + use<'a, K> {
        let message = self.message;
        move || message.read().0
    }

    /// Its Q.
    pub fn q(&self) -> &QTile<K> {
        &self.q
    }

    /// Waits for the next K, and starts loading its V. Q comes with it.
    pub fn wait_for_k(&mut self) -> (&QTile<K>, &KTile<K>) {
        let Self { params, work, n, .. } = *self;
        swap();
        // SAFETY: the run is that of tile `n`.
        unsafe { self.run.start_v(work.load::<K>(params, MAPS, n).values(MAPS), &mut self.v) };
        (&self.q, &self.k)
    }

    /// Waits for that V, and starts loading the K after it.
    pub fn wait_for_v(&mut self) -> &VTile<K> {
        self.n += 1;
        let Self { params, work, n, .. } = *self;
        let (keys, is_wanted) = (work.load(params, MAPS, n), n < work.kv_tiles());
        self.run.find(keys, is_wanted);
        swap();
        // SAFETY: they have just been found.
        unsafe { self.run.start_k(keys, is_wanted, &mut self.k) };
        &self.v
    }

    /// Follows the last V, and gives the work tile once more.
    pub fn finish(self) -> WorkTile {
        let (work, _) = self.message.read();
        cta::sync();
        work
    }
}

/// Waits until every thread's copies into one buffer have landed, and every warp is done with the other.
fn swap() {
    shared::wait_copies();
    cta::sync();
}
