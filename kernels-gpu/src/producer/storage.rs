//! The map of a CTA's shared memory: barriers and work tiles, the stages of Q, K and V, and the rest.

use core::marker::PhantomData;

use fmha_abi::{CONTROL_BYTES, Loaders, MAX_KV_STAGES, MAX_Q_STAGES, Stages};

use crate::arch::mbarrier::Barrier;
use crate::arch::shared::{self, WarpVariable};
use crate::combine::CombineStorage;
use crate::kernel::{Kernel, Params};
use crate::kv::tiles::{KTile, Keys, KvTile, QTile, VTile};
use crate::pipeline::{Payload, Pipeline};
use crate::scheduler::{MESSAGE_BYTES, Message, Persistent, Validator, WorkReceiver};
use crate::tile::Shape;

const MAX_WORK_STAGES: u32 = 4;

// The first barrier of each user. They take the first half of the control area.
const COMBINE: u32 = 0;
const QUERIES: u32 = COMBINE + 2;
const WORK: u32 = QUERIES + 2 * MAX_Q_STAGES;
const CACHE: u32 = WORK + 2 * MAX_WORK_STAGES;
const SPARE: u32 = CACHE + 2 * MAX_KV_STAGES;
const SPARE_BARRIERS: u32 = 14;

// Offsets in the second half.
const MESSAGES: u32 = CONTROL_BYTES / 2;
const VALIDATOR: u32 = MESSAGES + MAX_WORK_STAGES * MESSAGE_BYTES;
const PERSISTENT: u32 = VALIDATOR + 16;
const SPARE_WORDS: u32 = PERSISTENT + 16;

const _: () = assert!((SPARE + SPARE_BARRIERS) * Barrier::BYTES <= MESSAGES);
const _: () = assert!(SPARE_WORDS + 48 <= CONTROL_BYTES);

/// The shared memory of a kernel, as the host laid it out.
#[derive(Clone, Copy)]
pub struct SharedStorage<'a, K> {
    params: &'a Params,
    kernel: PhantomData<K>,
}

fn barrier(index: u32) -> Barrier {
    // SAFETY: the start of shared memory is kept for barriers, and each has an index of its own.
    unsafe { Barrier::at(shared::base()).add(index) }
}

fn pipeline<T: Payload>(first_barrier: u32, offset: u32, stride: u32, stages: u32) -> Pipeline<T> {
    // SAFETY: this file gives each pipeline barriers and stages of its own.
    unsafe { Pipeline::new(barrier(first_barrier), shared::base() + offset, stride, stages) }
}

impl<'a, K: Kernel> SharedStorage<'a, K> {
    /// That of this CTA.
    pub fn new(params: &'a Params) -> Self {
        Self { params, kernel: PhantomData }
    }

    /// The stages of Q, K and V. Those that the kernel knows need not be read.
    pub fn stages(self) -> Stages {
        match K::CONFIG.loaders {
            Loaders::Interleaved => Stages { q: 1, k: self.params.shared.stages.k, v: 0 },
            Loaders::BySlab | Loaders::ByHalf | Loaders::Cooperative => K::CONFIG.min_stages,
            Loaders::ByOperand => self.params.shared.stages,
        }
    }

    /// Carries work tiles.
    pub fn work(self) -> Pipeline<Message> {
        pipeline(WORK, MESSAGES, MESSAGE_BYTES, K::CONFIG.work_stages)
    }

    /// This warp's end of that.
    ///
    /// # Safety
    /// As for [`Pipeline::consumer`].
    pub unsafe fn work_receiver(self) -> WorkReceiver {
        // SAFETY: the caller's promise.
        WorkReceiver::new(unsafe { self.work().consumer() })
    }

    /// Carries each work tile's Q, one tile after another.
    pub fn q(self) -> Pipeline<QTile<K>> {
        pipeline(QUERIES, CONTROL_BYTES, K::CONFIG.q_bytes(), self.stages().q)
    }

    /// Carries K, where V has a pipeline of its own.
    pub fn k(self) -> Pipeline<KTile<K>> {
        let offset = K::CONFIG.shared_bytes(Stages { k: 0, v: 0, ..self.stages() });
        pipeline(CACHE, offset, K::CONFIG.k_bytes(), self.stages().k)
    }

    /// That pipeline.
    pub fn v(self) -> Pipeline<VTile<K>> {
        let offset = K::CONFIG.shared_bytes(Stages { v: 0, ..self.stages() });
        pipeline(CACHE + MAX_KV_STAGES, offset, K::CONFIG.v_bytes(), self.stages().v)
    }

    /// Carries a slab of K, and that of V in turn with it unless V lies in K.
    pub fn kv<const SLAB: u32>(self) -> Pipeline<KvTile<K, SLAB>> {
        let (stages, start) =
            (self.stages().k, K::CONFIG.shared_bytes(Stages { q: 1, k: 0, v: 0 }));
        let offset = start + SLAB * stages * Keys::<K, 0>::BYTES;
        pipeline(CACHE + SLAB * MAX_KV_STAGES, offset, Keys::<K, SLAB>::BYTES, stages)
    }

    /// The barriers for a pipeline of loaded tiles of K, which is `operand` 0, or of V. They serve two stages, and
    /// follow those of the operand's own four.
    #[cfg(feature = "tma")]
    pub fn loaded_barrier(self, operand: u32) -> Barrier {
        barrier(CACHE + (operand + 1) * MAX_KV_STAGES - 4)
    }

    /// The scheduler warp's checks.
    ///
    /// # Safety
    /// Only that warp uses them, and it starts them once.
    pub unsafe fn validator(self) -> Validator<'a> {
        // SAFETY: the words are kept for this.
        let variable = |offset| unsafe { WarpVariable::at(shared::base() + VALIDATOR + offset) };
        Validator::new(self.params, [0, 4, 8].map(variable))
    }

    /// The persistent scheduler.
    ///
    /// # Safety
    /// Likewise.
    pub unsafe fn persistent(self) -> Persistent<'a, K> {
        // SAFETY: the words are kept for this.
        let variable = |offset| unsafe { WarpVariable::at(shared::base() + PERSISTENT + offset) };
        Persistent::new(self.params, [0, 4, 8, 12].map(variable))
    }

    /// Where partial rows meet.
    pub fn combine(self) -> CombineStorage {
        let places = [self.scratch(), shared::base() + self.params.shared.cluster_partials];
        // SAFETY: the host made room there if the warps split the keys, and otherwise neither is used.
        unsafe { CombineStorage::new(places, [barrier(COMBINE), barrier(COMBINE + 1)]) }
    }

    /// What lies behind the stages. Unless its warps split the keys, it is the family's own.
    pub fn scratch(self) -> u32 {
        shared::base() + self.params.shared.scratch
    }

    /// One of 14 barriers that are left for the family.
    pub fn spare_barrier(self, index: u32) -> Barrier {
        assert!(index < SPARE_BARRIERS);
        barrier(SPARE + index)
    }

    /// The address of 48 bytes, aligned to 16, that are left likewise.
    pub fn spare_words(self) -> u32 {
        shared::base() + SPARE_WORDS
    }
}
