//! The products role: one warp that feeds the tensor cores, and never waits for them.

use fmha_abi::Params;

use super::columns::{Columns, PACKED_STEP};
use crate::attention::element::Element;
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::load::await_tile_for_tensor_cores;
use crate::pipeline::memory;
use crate::pipeline::pieces::Pieces;
use crate::pipeline::ring::{Ring, Stage};
use crate::ptx::shared;
use crate::ptx::tcgen05::{self, InstructionDescriptor, Major};
use crate::schedule::Piece;
use crate::variant::Variant;

/// Runs the role. Each tile's scores are started before the values of the tile before are added, so
/// the tensor cores work on them while the softmax is busy.
#[inline(always)]
pub fn multiply<V: Variant>(p: &Params, columns: Columns) {
    let mut queries = memory::query_ring(p, V::TILING);
    let mut products = Products { p, columns, cache: memory::key_ring(p, V::TILING) };
    for piece in Pieces::of_consumer(V::TILING) {
        let q = queries.await_stage();
        let Some(last) = piece.tile_count().checked_sub(1) else { continue };
        // Q came by ordinary writes.
        shared::fence_async_proxy();
        products.start_scores::<V>(&piece, 0, &q);
        for index in 0..last {
            let v = products.await_tile::<V>(&piece, index);
            products.start_scores::<V>(&piece, index + 1, &q);
            products.start_values::<V>(v, index > 0);
        }
        release_when_read(q);
        let v = products.await_tile::<V>(&piece, last);
        products.start_values::<V>(v, last > 0);
    }
}

struct Products<'a> {
    p: &'a Params,
    columns: Columns,
    cache: Ring,
}

impl Products<'_> {
    /// Waits for K or V of tile `index`, whichever is next.
    #[inline(always)]
    fn await_tile<V: Variant>(&mut self, piece: &Piece, index: u32) -> Stage {
        let whole =
            piece.sequence.visible.covers(piece.first_key(V::TILING, index), V::TILING.keys);
        await_tile_for_tensor_cores(self.p, &mut self.cache, whole)
    }

    /// Starts `q * k^T` for tile `index`.
    #[inline(always)]
    fn start_scores<V: Variant>(&mut self, piece: &Piece, index: u32, q: &Stage) {
        let k = self.await_tile::<V>(piece, index);
        let scores = self.columns.scores.await_vacancy();
        tcgen05::fence_after_sync();
        let shape = InstructionDescriptor::new(V::Element::KIND, V::TILING.keys, Major::K);
        for step in 0..V::TILING.dim / STEP_COLUMNS {
            let q = V::queries(q.address).descriptor(0, step * STEP_COLUMNS);
            let k = V::keys(k.address).descriptor(0, step * STEP_COLUMNS);
            // SAFETY: the slot of scores is empty, and Q and K are released only by a commit.
            unsafe {
                tcgen05::multiply_shared(
                    shape,
                    self.columns.base.column(scores.address),
                    q,
                    k,
                    step > 0,
                )
            };
        }
        release_when_read(k);
        // SAFETY: the softmax waits for every tile of scores.
        unsafe { tcgen05::commit(scores.filled) };
    }

    /// Starts `weights * v`, added to the sums or in their place.
    #[inline(always)]
    fn start_values<V: Variant>(&mut self, v: Stage, add: bool) {
        let weights = self.columns.weights.await_stage();
        tcgen05::fence_after_sync();
        let major = if V::V_TRANSPOSED { Major::K } else { Major::N };
        let shape = InstructionDescriptor::new(V::Element::KIND, V::TILING.dim, major);
        for step in 0..V::TILING.keys / STEP_COLUMNS {
            let (row, column) =
                if V::V_TRANSPOSED { (0, step * STEP_COLUMNS) } else { (step * STEP_COLUMNS, 0) };
            let values = V::values(v.address).descriptor(row, column);
            let weights = self.columns.base.column(weights.address + step * PACKED_STEP);
            // SAFETY: the softmax leaves weights and sums alone, and V stays, until the commits below.
            unsafe {
                tcgen05::multiply_tensor(
                    shape,
                    self.columns.sums(),
                    weights,
                    values,
                    add || step > 0,
                )
            };
        }
        release_when_read(v);
        release_when_read(weights);
    }
}

/// Frees a slot once the products started so far are done with it.
#[inline(always)]
fn release_when_read(stage: Stage) {
    // SAFETY: a piece's last commit frees the weights, and the softmax waits for that.
    unsafe { tcgen05::commit(stage.into_release()) };
}
