//! The map of tensor memory: S, then P for each tile of Q, and then O for each.
//!
//! | kernel | S | P | O |
//! |---|---|---|---|
//! | one tile of Q | 2 x keys | keys / 2 | up to 256 |
//! | two | 2 x keys | 2 x keys / 2 | up to 2 x 128 |
//! | two, 128 keys, value dim 128 | 128, shared | 2 x 64 | 2 x 128 |
//!
//! S is soon in registers, so two tiles of Q can share its columns. P never overlays it, so no MMA has to
//! follow another with a different accumulator in order.
//!
//! In prefill a matrix has 128 rows, one in each lane of TMEM. Elsewhere it has 64, in half of them:
//!
//! - With fewer rows than that, Q repeats them for each warp. Each warp then reads a quarter of S, and its
//!   P is zero elsewhere.
//! - The second slab of a wide head has its O in the other half, and a copy of P, since an MMA takes both
//!   from the same lanes.
//! - In a [pair](super::pair), lanes 64 to 127 have the second half of each row of S and of O. P is in shared memory.

use core::marker::PhantomData;

use fmha_abi::{SLAB_COLUMNS, WARP_ROWS, WARPGROUP_WARPS};

use super::peer;
use crate::arch::mbarrier::{self, Barrier};
use crate::arch::tcgen05::{self, COLUMNS, Group, TmemAddress};
use crate::arch::{cluster, cta, shared, warp};
use crate::kernel::Kernel;
use crate::kv::tiles::Probabilities;
use crate::pipeline::{AtOnce, Payload, Pipeline, Release};
use crate::producer;
use crate::producer::storage::SharedStorage;
use crate::tile::{Shape, SharedTile};

/// Columns that a step of P takes.
pub const P_STEP_COLUMNS: u32 = 8;

/// The first softmax warp allocates and frees tensor memory.
const OWNER: u32 = producer::WARPS;

/// A stage of S, by its first column.
pub struct TmemS(u32);

/// A stage of P. While it is empty, the O that goes with it is at rest.
pub struct TmemP(u32);

impl Payload for TmemS {
    unsafe fn at(column: u32) -> Self {
        Self(column)
    }
}

impl Payload for TmemP {
    unsafe fn at(column: u32) -> Self {
        Self(column)
    }
}

/// For a stage that MMAs read: it is released when all that were started so far have ended. In a pair,
/// the leader releases it in both CTAs.
pub struct AfterMmas<K>(PhantomData<K>);

impl<K: Kernel> Release for AfterMmas<K> {
    fn arrive_if(empty: Barrier, chosen: bool) {
        if chosen && peer::is_leader::<K>() {
            // SAFETY: a work tile's last commit releases P, and the softmax waits for that.
            unsafe { tcgen05::commit(Tmem::<K>::GROUP, empty) };
        }
    }
}

/// For a stage that a warp loads from tensor memory. One lane arrives, so all must have fenced.
pub struct AfterTmemLoads;

impl Release for AfterTmemLoads {
    fn arrive_if(empty: Barrier, chosen: bool) {
        tcgen05::fence_before_sync();
        warp::sync();
        AtOnce::arrive_if(empty, chosen);
    }
}

/// A warp's view of tensor memory.
#[derive(Clone, Copy)]
pub struct Tmem<'a, K> {
    storage: SharedStorage<'a, K>,
    /// The start of the allocation, in the warp's own lanes.
    base: TmemAddress,
}

impl<'a, K: Kernel> Tmem<'a, K> {
    /// The CTAs that share its MMAs.
    pub const GROUP: Group = Group::of(K::CONFIG.ctas());
    const IS_PAIR: bool = K::CONFIG.is_pair;
    const Q_TILES: u32 = K::CONFIG.q_tiles();
    /// Softmax warps for each tile of Q.
    pub const TILE_WARPS: u32 = K::CONFIG.q_tile_rows / WARP_ROWS * K::CONFIG.ctas();
    /// The columns of one stage of S and of P, and of one O.
    const S_WIDTH: u32 = K::CONFIG.keys / K::CONFIG.ctas();
    const P_WIDTH: u32 = if Self::IS_PAIR { 0 } else { K::CONFIG.keys / 2 };
    const O_WIDTH: u32 = K::CONFIG.value_dim / K::CONFIG.slabs() / K::CONFIG.ctas();
    const P_AND_O_COLUMNS: u32 = Self::Q_TILES * (Self::P_WIDTH + Self::O_WIDTH);
    /// Whether both stages of S lie in the same columns.
    pub const SHARES_S: bool = 2 * Self::S_WIDTH + Self::P_AND_O_COLUMNS > COLUMNS;
    const S_COLUMNS: u32 = {
        assert!(Self::S_WIDTH + Self::P_AND_O_COLUMNS <= COLUMNS);
        if Self::SHARES_S { Self::S_WIDTH } else { 2 * Self::S_WIDTH }
    };

    /// Takes tensor memory and sets up its pipelines.
    ///
    /// # Safety
    /// Every warp calls this once, and then the CTA synchronises. The softmax warps end with [`Self::free`].
    pub unsafe fn allocate(storage: SharedStorage<'a, K>, warp: u32) {
        if Self::IS_PAIR {
            if warp == OWNER {
                // SAFETY: the cluster synchronises next.
                unsafe { peer::init(storage) };
            }
            // No other barrier hears from the other CTA before they have met.
            mbarrier::publish_init();
            cluster::arrive();
            cluster::wait();
        }
        if warp == OWNER {
            let map = Self { storage, base: TmemAddress(0) };
            // SAFETY: the caller's promise.
            unsafe {
                map.s_pipe().init(1, Self::TILE_WARPS);
                map.p_pipe().init(Self::TILE_WARPS, 1);
                tcgen05::allocate(Self::GROUP, storage.spare_words());
            }
        }
        tcgen05::fence_before_sync();
    }

    /// Gives it back.
    ///
    /// # Safety
    /// Every softmax warp calls this, once it has read its last O.
    pub unsafe fn free(storage: SharedStorage<'a, K>, warp: u32) {
        tcgen05::fence_before_sync();
        cta::sync_warpgroups(K::CONFIG.consumer_groups);
        if warp == OWNER {
            // SAFETY: the last MMAs have ended, since their O has been read, and a pair waits until both have read theirs.
            unsafe {
                if Self::IS_PAIR {
                    peer::part(storage);
                }
                tcgen05::free(Self::GROUP, Self::new(storage).base);
            }
        }
    }

    /// All of it, for the MMA warp.
    ///
    /// # Safety
    /// It is allocated.
    pub unsafe fn new(storage: SharedStorage<'a, K>) -> Self {
        tcgen05::fence_after_sync();
        // SAFETY: the allocation wrote it before the CTA synchronised.
        Self { storage, base: TmemAddress(unsafe { shared::load(storage.spare_words()) }) }
    }

    /// The lanes of a softmax warp, and its tile of Q.
    pub fn of_softmax_warp(self, warp: u32) -> (Self, u32) {
        let nth = warp - producer::WARPS;
        let base = self.base.for_warp(warp).half(nth % Self::TILE_WARPS / WARPGROUP_WARPS);
        (Self { base, ..self }, nth / Self::TILE_WARPS % Self::Q_TILES)
    }

    /// Carries S to the softmax, in two stages: one MMA runs while another's result is read.
    pub fn s_pipe(self) -> Pipeline<TmemS> {
        // SAFETY: these barriers and columns are kept for it.
        unsafe {
            Pipeline::new(self.storage.spare_barrier(0), 0, Self::S_COLUMNS - Self::S_WIDTH, 2)
        }
    }

    /// Carries P back, in a stage for each tile of Q.
    pub fn p_pipe(self) -> Pipeline<TmemP> {
        // SAFETY: likewise.
        unsafe {
            Pipeline::new(
                self.storage.spare_barrier(4),
                Self::S_COLUMNS,
                Self::P_WIDTH,
                Self::Q_TILES,
            )
        }
    }

    /// The start of a stage of S.
    pub fn s(self, stage: &TmemS) -> TmemAddress {
        self.base.column(stage.0)
    }

    /// A `step` of the P for a `slab`.
    pub fn p(self, stage: &TmemP, slab: u32, step: u32) -> TmemAddress {
        self.base.half(slab).column(stage.0 + step * P_STEP_COLUMNS)
    }

    /// A pair's P, which starts the scratch.
    ///
    /// # Safety
    /// It is used only while its stage is held, and as that allows.
    pub unsafe fn shared_p(self, _: &TmemP) -> SharedTile<Probabilities> {
        // SAFETY: the caller's promise.
        unsafe { SharedTile::at(self.storage.scratch()) }
    }

    /// What follows it.
    pub fn exchange_buffers(self) -> u32 {
        self.storage.scratch() + Probabilities::BYTES
    }

    /// The O of a `tile` of Q, whose stage of P is held, from `column` on to the end of its slab.
    pub fn o(self, _: &TmemP, tile: u32, column: u32) -> TmemAddress {
        let first = Self::S_COLUMNS + Self::Q_TILES * Self::P_WIDTH;
        self.base
            .half(column / SLAB_COLUMNS)
            .column(first + tile * K::CONFIG.value_dim + column % SLAB_COLUMNS)
    }

    /// The word of shared memory that says, with each P, whether its tile was kept.
    pub fn is_kept_word(self, _: &TmemP) -> u32 {
        self.storage.spare_words() + 4
    }
}
