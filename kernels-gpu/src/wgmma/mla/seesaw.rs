//! Two warpgroups that take turns at the tiles' scores, as FlashMLA's do. Each one's softmax hides behind MMAs of the other.
//!
//! ```text
//! first    │ QK 0 │ softmax 0 │ PV 0 │                 │ PV 1 │ QK 2 │
//! second          │       QK 1       │ PV 0, softmax 1 │ PV 1 │
//! ```
//!
//! The row max goes to and fro with P, and each sums the P of its own tiles. There is room for only one P. So the two
//! relays lie in one place, which a warpgroup fills once it has read what the other left there.

use core::hint::cold_path;

use super::relay::{Relay, S_STEPS};
use super::slab::{Slab, SlabPipe, deliver, wait_slab};
use crate::arch::{cta, shared};
use crate::attention::score_mod::ScoreMod;
use crate::attention::softmax::{RowStats, Softmax};
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params};
use crate::kv::tiles::QTile;
use crate::pipeline::{Consumer, Empty, Producer};
use crate::scheduler::{WorkReceiver, WorkTile};
use crate::tile::{Fragment, Packed};
use crate::wgmma::mma::{Mma, Weights};

/// The ends of the warpgroup that has slab `OWN` of O. The first has slab 1, and the even tiles.
pub struct Side<K: Kernel, const OWN: u32, const OTHER: u32> {
    pub q: Consumer<QTile<K>>,
    pub own: SlabPipe<K, OWN>,
    pub other: SlabPipe<K, OTHER>,
    pub outgoing: Producer<Relay>,
    pub incoming: Consumer<Relay>,
}

/// What a warpgroup keeps from tile to tile.
struct Rows<'a, K> {
    score_mod: ScoreMod<'a, K>,
    softmax: Softmax<K>,
    o: Slab,
}

impl<K: Kernel, const OWN: u32, const OTHER: u32> Side<K, OWN, OTHER> {
    const IS_FIRST: bool = OWN == 1;

    /// Runs the warpgroup.
    pub fn run(mut self, params: &Params, work_tiles: WorkReceiver, mut combiner: Combiner<K>) {
        let mut work_tiles = work_tiles.after_previous_kernel();
        while let (work, true) = work_tiles.receive() {
            let mut rows =
                Rows { score_mod: work.score_mod(params), softmax: Softmax::START, o: Slab::ZERO };
            match Self::IS_FIRST {
                true => self.attend_first(params, &work, &mut rows),
                false => self.attend_second(params, &work, &mut rows),
            }
            let stats = self.add_up(rows.softmax.finish());
            deliver(&mut combiner, &work, OWN, rows.o, work_tiles.validated(stats));
        }
    }

    /// Each round is an even tile of its own, and then the other's.
    fn attend_first(&mut self, params: &Params, work: &WorkTile, rows: &mut Rows<K>) {
        let mut loans = self.q.wait().lend(work.kv_tiles().div_ceil(2));
        // Q came by ordinary writes.
        shared::fence_async_proxy();
        let mut s = Fragment::ZERO;
        while let Some((round, q)) = loans.next() {
            let (n, mut mma) = (2 * round, Mma::default());
            let first_key = work.first_key::<K>(params, n);
            let is_unmasked = rows.score_mod.is_unmasked(first_key, K::CONFIG.keys);
            let may_be_lazy = is_unmasked & (params.lazy_max != 0);
            let own = wait_slab(params, is_unmasked, &mut self.own);
            let qk = mma.qk::<K, _, OWN, _>(&mut s, &q, &*own);
            let other = wait_slab(params, is_unmasked, &mut self.other);
            let qk = mma.add_qk::<K, _, OTHER, _, _>(qk, &q, other);
            let has_successor = n + 1 < work.kv_tiles();
            if has_successor {
                cta::give_turn(1);
            }
            // SAFETY: the other warpgroup releases it, once it has this tile's P.
            unsafe { mma.wait(qk).1.release_if(false) };
            drop(q);
            let (mut p, is_done) =
                rows.softmax.try_lazy_step(&s, rows.score_mod.scales(), may_be_lazy);
            if !is_done {
                cold_path();
                p = rows.step(&mut s, first_key);
            }
            Self::take_place(&mut self.outgoing).send(&p, rows.softmax.maxima());
            drop(mma.pv::<K, _, _, _>(&mut rows.o, &mut p, own));
            if has_successor {
                // SAFETY: that tile's P comes next, so its sender has seen the slab come, and will release it.
                unsafe { self.other.skip(1) };
                Self::follow(rows, &mut self.own, &mut self.incoming);
            }
        }
    }

    /// Each round is the other's tile and an odd one of its own, whose QK comes first.
    fn attend_second(&mut self, params: &Params, work: &WorkTile, rows: &mut Rows<K>) {
        let mut loans = self.q.wait().lend(work.kv_tiles() / 2);
        shared::fence_async_proxy();
        let mut s = Fragment::ZERO;
        while let Some((round, q)) = loans.next() {
            let (n, mut mma) = (2 * round + 1, Mma::default());
            let first_key = work.first_key::<K>(params, n);
            let is_unmasked = rows.score_mod.is_unmasked(first_key, K::CONFIG.keys);
            let may_be_lazy = is_unmasked & (params.lazy_max != 0);
            let v_before = self.own.wait();
            // SAFETY: as in `attend_first`.
            unsafe { self.other.skip(1) };
            let own = wait_slab(params, is_unmasked, &mut self.own);
            // Side by side, the two QKs would end together, and then nothing would hide the first softmax.
            cta::wait_turn(1);
            let qk = mma.qk::<K, _, OWN, _>(&mut s, &q, &*own);
            let other = wait_slab(params, is_unmasked, &mut self.other);
            let qk = mma.add_qk::<K, _, OTHER, _, _>(qk, &q, other);

            let mut p_before = self.incoming.wait();
            let rescale = rows.softmax.follow(p_before.open());
            // SAFETY: likewise.
            unsafe { mma.wait(qk).1.release_if(false) };
            rescale.apply(&mut rows.o);
            let pv = mma.pv::<K, _, _, _>(&mut rows.o, &mut p_before, v_before);
            drop(q);
            // These two waits are over at once. They keep ptxas from mixing the softmax with PV's start, and with its end.
            self.outgoing.peek(|_| ());
            let (mut p, is_done) =
                rows.softmax.try_lazy_step(&s, rows.score_mod.scales(), may_be_lazy);
            self.outgoing.peek(|_| ());
            drop(mma.wait(pv));
            drop(p_before);
            if !is_done {
                cold_path();
                p = rows.step(&mut s, first_key);
            }

            // The other's PV would only wait for this one, so it gets P afterwards.
            p.pin();
            let mut weights = &p;
            let pv = mma.pv::<K, _, _, _>(&mut rows.o, &mut weights, own);
            Self::take_place(&mut self.outgoing).send(&p, rows.softmax.maxima());
            mma.wait(pv);
        }
        drop(loans);
        if work.kv_tiles() % 2 == 1 {
            // SAFETY: likewise.
            unsafe { self.other.skip(1) };
            Self::follow(rows, &mut self.own, &mut self.incoming);
        }
    }

    /// `O += P V` for the other's next tile. Opening P fences V too.
    fn follow(rows: &mut Rows<K>, own: &mut SlabPipe<K, OWN>, incoming: &mut Consumer<Relay>) {
        let (v, mut p) = (own.wait(), incoming.wait());
        rows.softmax.follow(p.open()).apply(&mut rows.o);
        drop(Mma::default().pv::<K, _, _, _>(&mut rows.o, &mut p, v));
    }

    /// Waits until all this warpgroup's warps have read the last message.
    fn take_place(outgoing: &mut Producer<Relay>) -> Empty<Relay> {
        cta::sync_own_warpgroup(OWN);
        outgoing.acquire()
    }

    /// The stats over the tiles of both, from this one's.
    fn add_up(&mut self, own: [RowStats; 2]) -> [RowStats; 2] {
        if Self::IS_FIRST {
            Self::take_place(&mut self.outgoing).send_stats(own);
            return self.incoming.wait().stats();
        }
        let first = self.incoming.wait().stats();
        let both = [0, 1].map(|r| RowStats { sum: first[r].sum + own[r].sum, ..own[r] });
        Self::take_place(&mut self.outgoing).send_stats(both);
        both
    }
}

impl<K: Kernel> Rows<'_, K> {
    /// The P of the tile at `first_key`, where a lazy step would not do.
    fn step(&mut self, s: &mut Fragment<S_STEPS>, first_key: u32) -> Packed<S_STEPS> {
        self.score_mod.mask(s, first_key, None);
        self.softmax.rescaling_step(s, self.score_mod.scales(), &mut self.o)
    }
}
