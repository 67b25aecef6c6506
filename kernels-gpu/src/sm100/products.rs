//! The products role: one warp that feeds the tensor cores, and never waits for them.

use fmha_abi::{Family, Params, SLAB_COLUMNS};

use super::columns::{self, Columns, PACKED_STEP};
use super::tcgen05::{self, InstructionDescriptor, Major};
use crate::attention::element::Element;
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::load::await_tile_for_tensor_cores;
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Ring, Slot};
use crate::ptx::{shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

/// Runs the role.
#[inline(always)]
pub fn multiply<V: Variant>(p: &Params) {
    let mut queries = memory::query_ring(p, V::TILING);
    let rings = match V::TILING.family {
        Family::Wide => [memory::slab_ring(V::TILING, 0), memory::slab_ring(V::TILING, 1)],
        _ => [memory::key_ring(p, V::TILING), memory::value_ring(p, V::TILING)],
    };
    let mut products = Products { p, columns: Columns::of_products(V::TILING), rings };
    let mut pieces = Pieces::of_consumer(V::TILING);
    while let (piece, true) = pieces.receive() {
        let q = queries.await_stage().unguarded();
        if V::TILING.query_tiles() == 2 {
            products.scores_a_tile_ahead::<V, _>(&piece, [q, queries.await_stage().unguarded()]);
            continue;
        }
        // Q may have come by ordinary writes.
        shared::fence_async_proxy();
        match V::TILING.family {
            _ if piece.tile_count() == 0 => q.release_if(true),
            Family::Wide => products.one_tile_at_a_time::<V>(&piece, q),
            _ => products.scores_a_tile_ahead::<V, _>(&piece, [q]),
        }
    }
}

struct Products<'a> {
    p: &'a Params,
    columns: Columns,
    /// One for each slab; or K's and, in prefill, V's.
    rings: [Ring; 2],
}

impl Products<'_> {
    /// Starts each tile's scores before the values of the tile before are added, so the tensor cores
    /// work on them while the softmax is busy. The tiles of Q take turns at that.
    #[inline(always)]
    fn scores_a_tile_ahead<V: Variant, const TILES: usize>(
        &mut self,
        piece: &Piece,
        queries: [Slot; TILES],
    ) {
        let (last, value_ring) = (piece.tile_count() - 1, usize::from(V::TILING.is_prefill()));
        let k = self.await_tile::<V>(piece, 0, 0);
        for tile in 0..TILES {
            self.start_scores::<V, _>(queries[tile], [k]);
        }
        release_when_read(k);
        for index in 0..last {
            let v = self.await_tile::<V>(piece, index, value_ring);
            let k = self.await_tile::<V>(piece, index + 1, 0);
            for tile in 0..TILES {
                self.start_scores::<V, _>(queries[tile], [k]);
                if tile + 1 == TILES {
                    release_when_read(k);
                }
                self.start_values::<V, _>(tile as u32, [v], index > 0);
            }
        }
        for tile in 0..TILES {
            release_when_read(queries[tile]);
        }
        let v = self.await_tile::<V>(piece, last, value_ring);
        for tile in 0..TILES {
            self.start_values::<V, _>(tile as u32, [v], last > 0);
        }
    }

    /// Only two tiles of a wide head fit in shared memory, so each is freed as soon as it can be.
    #[inline(always)]
    fn one_tile_at_a_time<V: Variant>(&mut self, piece: &Piece, q: Slot) {
        for index in 0..piece.tile_count() {
            let mut slabs = self.await_slabs::<V>(piece, index);
            self.start_scores::<V, _>(q, slabs);
            if index + 1 == piece.tile_count() {
                release_when_read(q);
            }
            if self.p.values_in_keys == 0 {
                release_when_read(slabs[0]);
                release_when_read(slabs[1]);
                slabs = self.await_slabs::<V>(piece, index);
            }
            self.start_values::<V, _>(0, slabs, index > 0);
        }
    }

    /// Waits for K or V of tile `index`, whichever is next in a `ring`.
    #[inline(always)]
    fn await_tile<V: Variant>(&mut self, piece: &Piece, index: u32, ring: usize) -> Slot {
        let whole = piece.is_whole(V::TILING, index);
        await_tile_for_tensor_cores(self.p, V::TILING, &mut self.rings[ring], whole).unguarded()
    }

    #[inline(always)]
    fn await_slabs<V: Variant>(&mut self, piece: &Piece, index: u32) -> [Slot; 2] {
        [self.await_tile::<V>(piece, index, 0), self.await_tile::<V>(piece, index, 1)]
    }

    /// Starts `q * k^T`.
    #[inline(always)]
    fn start_scores<V: Variant, const SLABS: usize>(&mut self, q: Slot, slabs: [Slot; SLABS]) {
        let scores = self.columns.await_room_for_scores();
        tcgen05::fence_after_sync();
        let size = [V::TILING.query_rows(), V::TILING.keys];
        let shape = InstructionDescriptor::new(V::Element::KIND, size, Major::K);
        let (q, result) = (V::queries(q.address), self.columns.base.column(scores.address));
        for slab in 0..SLABS as u32 {
            let k = V::keys(slabs[slab as usize].address, slab);
            for step in 0..k.columns / STEP_COLUMNS {
                let column = slab * SLAB_COLUMNS + step * STEP_COLUMNS;
                let (q, k) = (q.descriptor(0, column), k.descriptor(0, step * STEP_COLUMNS));
                // SAFETY: the slot of scores is empty, and Q and K are released only by a commit.
                unsafe { tcgen05::multiply_shared(shape, result, q, k, column > 0) };
            }
        }
        // SAFETY: the softmax waits for every tile of scores.
        unsafe { tcgen05::commit(scores.filled) };
    }

    /// Starts `weights * v` for a `tile` of Q, added to its sums or in their place. The last frees V.
    #[inline(always)]
    fn start_values<V: Variant, const SLABS: usize>(
        &mut self,
        tile: u32,
        slabs: [Slot; SLABS],
        add: bool,
    ) {
        let weights = self.columns.weights.await_stage().unguarded();
        tcgen05::fence_after_sync();
        // SAFETY: the softmax wrote it before it filled the slot.
        let kept = !V::SPEC.skips || warp::any(unsafe { shared::load(columns::keeps_tile()) } != 0);
        let major = if V::V_TRANSPOSED { Major::K } else { Major::N };
        let size = [V::TILING.query_rows(), V::TILING.value_dim / SLABS as u32];
        let shape = InstructionDescriptor::new(V::Element::KIND, size, major);
        for slab in 0..SLABS as u32 {
            let v = slabs[slab as usize];
            let (sums, first) =
                (self.columns.sums(tile, slab * SLAB_COLUMNS), self.columns.base.half(slab));
            if kept {
                for step in 0..V::TILING.keys / STEP_COLUMNS {
                    let key = step * STEP_COLUMNS;
                    let (row, column) = if V::V_TRANSPOSED { (0, key) } else { (key, 0) };
                    let values = V::values(v.address).descriptor(row, column);
                    let weights = first.column(weights.address + step * PACKED_STEP);
                    // SAFETY: the softmax leaves weights and sums alone, and V stays, until the commits below.
                    unsafe {
                        tcgen05::multiply_tensor(shape, sums, weights, values, add || step > 0)
                    };
                }
            }
            if tile + 1 == V::TILING.query_tiles() {
                release_when_read(v);
            }
        }
        release_when_read(weights);
    }
}

/// Frees a slot once the products started so far are done with it.
#[inline(always)]
fn release_when_read(slot: Slot) {
    // SAFETY: a piece's last commit frees weights, and the softmax waits for that.
    unsafe { tcgen05::commit(slot.emptied) };
}
