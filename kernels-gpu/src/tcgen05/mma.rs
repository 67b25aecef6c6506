//! The MMA warp, which feeds the tensor cores and never waits for them.

use core::ops::Deref;

use fmha_abi::SLAB_COLUMNS;

use super::peer::{Rendezvous, is_leader};
use super::tmem::{AfterMmas, Tmem, TmemP, TmemS};
use crate::arch::tcgen05::{self, InstructionDescriptor, Major};
use crate::arch::{shared, warp};
use crate::kernel::{Kernel, Params};
use crate::kv::load::fence_if_gathered;
use crate::kv::tiles::{KTile, Keys, KvTile, QTile, VTile, slab_start};
use crate::pipeline::{Consumer, Empty, Full, Payload, Producer, Release};
use crate::producer::storage::SharedStorage;
use crate::scheduler::WorkTile;
use crate::tile::{STEP, STEP_BYTES, Shape};

/// The warp's end of a pipeline of operands. A stage may be dropped as soon as its MMAs have been started.
pub type Operands<K, T> = Consumer<T, AfterMmas<K>>;

/// A stage of such a pipeline.
pub type Held<K, T> = Full<T, AfterMmas<K>>;

/// The pipeline of one slab of every tile.
type Slabs<K, const SLAB: u32> = Operands<K, KvTile<K, SLAB>>;

/// Where K and V come from.
pub trait KvPipes<K: Kernel> {
    /// A stage of each.
    type K: Payload + AsRef<KTile<K>>;
    type V: Payload + AsRef<VTile<K>>;

    /// The pipeline of each.
    fn k(&mut self) -> &mut Operands<K, Self::K>;
    fn v(&mut self) -> &mut Operands<K, Self::V>;
}

impl<K: Kernel> KvPipes<K> for Operands<K, KvTile<K>> {
    type K = KvTile<K>;
    type V = KvTile<K>;

    fn k(&mut self) -> &mut Self {
        self
    }

    fn v(&mut self) -> &mut Self {
        self
    }
}

impl<K: Kernel> KvPipes<K> for (Operands<K, KTile<K>>, Operands<K, VTile<K>>) {
    type K = KTile<K>;
    type V = VTile<K>;

    fn k(&mut self) -> &mut Operands<K, KTile<K>> {
        &mut self.0
    }

    fn v(&mut self) -> &mut Operands<K, VTile<K>> {
        &mut self.1
    }
}

/// The role.
pub struct MmaWarp<'a, K> {
    params: &'a Params,
    tmem: Tmem<'a, K>,
    s_pipe: Producer<TmemS>,
    p_pipe: Operands<K, TmemP>,
    peer: Rendezvous<K>,
}

impl<'a, K: Kernel> MmaWarp<'a, K> {
    /// # Safety
    /// One warp calls this, once.
    pub unsafe fn new(params: &'a Params, tmem: Tmem<'a, K>) -> Self {
        // SAFETY: the allocation counted one such warp.
        unsafe {
            Self {
                params,
                tmem,
                s_pipe: tmem.s_pipe().producer(),
                p_pipe: tmem.p_pipe().consumer(),
                peer: Rendezvous::new(SharedStorage::new(params)),
            }
        }
    }

    /// Starts each tile's QK before the PV of the tile before, so the tensor cores work on it while the
    /// softmax is busy. The tiles of Q take turns at that. The work tile is not empty.
    pub fn qk_a_tile_ahead<const TILES: usize>(
        &mut self,
        work: &WorkTile,
        q: [Held<K, QTile<K>>; TILES],
        pipes: &mut impl KvPipes<K>,
    ) {
        let last = work.kv_tiles() - 1;
        let k = self.wait(work, 0, pipes.k());
        for tile in 0..TILES {
            self.qk(&q[tile], (*k).as_ref());
        }
        drop(k);
        for n in 0..last {
            let mut v = self.wait(work, n, pipes.v()).lend(TILES as u32);
            let mut k = self.wait(work, n + 1, pipes.k()).lend(TILES as u32);
            for tile in 0..TILES {
                let (Some((_, k)), Some((_, v))) = (k.next(), v.next()) else { break };
                self.qk(&q[tile], (**k).as_ref());
                drop(k);
                self.pv(tile as u32, v, n > 0);
            }
        }
        drop(q);
        let mut v = self.wait(work, last, pipes.v()).lend(TILES as u32);
        for tile in 0..TILES {
            let Some((_, v)) = v.next() else { break };
            self.pv(tile as u32, v, last > 0);
        }
    }

    /// Only two tiles of a wide head fit in shared memory, so each is released as soon as it can be.
    pub fn one_tile_at_a_time(
        &mut self,
        work: &WorkTile,
        q: Held<K, QTile<K>>,
        pipes: &mut (Slabs<K, 0>, Slabs<K, 1>),
    ) {
        let mut loans = q.lend(work.kv_tiles());
        while let Some((n, q)) = loans.next() {
            let mut slabs = (self.wait(work, n, &mut pipes.0), self.wait(work, n, &mut pipes.1));
            let mut s = self.acquire_s();
            self.start_qk::<0>(&mut s, &q, slabs.0.as_ref());
            self.start_qk::<1>(&mut s, &q, slabs.1.as_ref());
            commit::<K>(s);
            drop(q);
            if self.params.values_in_keys == 0 {
                drop(slabs);
                slabs = (self.wait(work, n, &mut pipes.0), self.wait(work, n, &mut pipes.1));
            }
            let (p, is_kept) = self.wait_p();
            // The second slab may be the larger, and is the first that gatherers fill.
            self.start_pv(is_kept, &p, [0, 1], slabs.1.as_ref(), n > 0);
            drop(slabs.1);
            self.start_pv(is_kept, &p, [0, 0], slabs.0.as_ref(), n > 0);
            drop(slabs.0);
        }
    }

    /// Waits for K or V of tile `n`.
    fn wait<T: Payload>(&self, work: &WorkTile, n: u32, pipe: &mut Operands<K, T>) -> Held<K, T> {
        let stage = pipe.wait();
        // Wideners fence what they write.
        if !K::CONFIG.widens {
            fence_if_gathered::<K>(self.params, work.is_whole::<K>(self.params, n));
        }
        stage
    }

    /// Starts `S = Q K^T`, and hands it to the softmax.
    fn qk(&mut self, q: &QTile<K>, k: &KTile<K>) {
        let mut s = self.acquire_s();
        self.start_qk(&mut s, q, k);
        commit::<K>(s);
    }

    /// Starts `P V` for a `tile` of Q, added to its O or in its place.
    fn pv(&mut self, tile: u32, v: impl Deref<Target: Deref<Target: AsRef<VTile<K>>>>, adds: bool) {
        let (p, is_kept) = self.wait_p();
        match K::CONFIG.ctas() {
            1 => self.start_pv(is_kept, &p, [tile, 0], (**v).as_ref(), adds),
            _ => self.start_pv_of_pair(&p, (**v).as_ref(), adds),
        }
        // The commit for P comes last, since the softmax waits for that one.
        drop(v);
    }

    /// Two stages in the same columns must both be empty.
    fn acquire_s(&mut self) -> Empty<TmemS> {
        let stage = self.s_pipe.acquire();
        if Tmem::<K>::SHARES_S {
            self.s_pipe.peek(|_| ());
        }
        self.peer.meet();
        tcgen05::fence_after_sync();
        stage
    }

    fn wait_p(&mut self) -> (Held<K, TmemP>, bool) {
        let p = self.p_pipe.wait();
        self.peer.meet();
        tcgen05::fence_after_sync();
        // SAFETY: the softmax wrote it before it committed the stage.
        let is_kept =
            !K::CONFIG.skips || warp::any(unsafe { shared::load(self.tmem.is_kept_word(&p)) } != 0);
        (p, is_kept)
    }

    fn start_qk<const SLAB: u32>(&self, s: &mut TmemS, q: &QTile<K>, k: &KTile<K, SLAB>) {
        if !is_leader::<K>() {
            return;
        }
        let shape = Self::shape(K::CONFIG.keys, Major::K);
        for byte in (0..Keys::<K, SLAB>::ROW_BYTES).step_by(STEP_BYTES as usize) {
            let (q, k) = (q.descriptor(0, slab_start(SLAB) + byte), k.descriptor(0, byte));
            // SAFETY: all three stages are held, and are given up only by a commit.
            unsafe { tcgen05::mma_ss(shape, self.tmem.s(s), q, k, SLAB > 0 || byte > 0) };
        }
    }

    fn start_pv(&self, is_kept: bool, p: &TmemP, [tile, slab]: [u32; 2], v: &VTile<K>, adds: bool) {
        let major = if K::CONFIG.v_transposed { Major::K } else { Major::N };
        let shape = Self::shape(K::CONFIG.value_dim / K::CONFIG.slabs(), major);
        if is_kept {
            for step in 0..K::CONFIG.keys / STEP {
                let key = step * STEP;
                let v = if K::CONFIG.v_transposed {
                    v.descriptor(0, 2 * key)
                } else {
                    v.descriptor(key, 0)
                };
                let (o, p) =
                    (self.tmem.o(p, tile, slab * SLAB_COLUMNS), self.tmem.p(p, slab, step));
                // SAFETY: as in `start_qk`.
                unsafe { tcgen05::mma_ts(shape, o, p, v, adds || step > 0) };
            }
        }
    }

    /// An MMA has at most a slab's columns, and takes half of them from each CTA's slab of V.
    fn start_pv_of_pair(&self, p: &TmemP, v: &VTile<K>, adds: bool) {
        if !is_leader::<K>() {
            return;
        }
        let shape = Self::shape(SLAB_COLUMNS, Major::N);
        for column in [0, SLAB_COLUMNS / 2] {
            for key in (0..K::CONFIG.keys).step_by(STEP as usize) {
                let (o, v) = (self.tmem.o(p, 0, column), v.descriptor(key, 2 * column));
                // SAFETY: as in `start_qk`, and in the other CTA since they met.
                unsafe {
                    let p = self.tmem.shared_p(p).descriptor(0, 2 * key);
                    tcgen05::mma_ss(shape, o, p, v, adds || key > 0);
                }
            }
        }
    }

    fn shape(columns: u32, major: Major) -> InstructionDescriptor {
        let rows = K::CONFIG.q_tile_rows * K::CONFIG.ctas();
        InstructionDescriptor::new(Tmem::<K>::GROUP, K::CONFIG.operand(), [rows, columns], major)
    }
}

/// Hands S over when its MMAs have ended.
fn commit<K: Kernel>(s: Empty<TmemS>) {
    s.commit_by(|full| AfterMmas::<K>::arrive_if(full, true));
}
