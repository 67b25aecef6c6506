//! Passes P from one warpgroup to the other, whose MMAs read it where it lies.
//!
//! Each work tile is a message for each KV tile, and then the row stats.

use fmha_abi::{PANEL_BYTES, WARP_ROWS};

use crate::arch::cta::{self, WARPGROUP};
use crate::arch::descriptor::Descriptor;
use crate::arch::wgmma::Accumulator;
use crate::arch::{math, mma_sync, shared, warp};
use crate::attention::softmax::{Rescale, RowStats};
use crate::kernel::Kernel;
use crate::kv::tiles::Probabilities;
use crate::pipeline::{Empty, Full, Payload};
use crate::tile::{Packed, QUAD, STEP_BYTES, Shape, SharedTile, VECTOR_BYTES};
use crate::wgmma::mma::Weights;

/// Steps in a tile's keys.
pub const S_STEPS: usize = 4;

/// In the place of a factor, which is never negative.
const SKIPPED: f32 = -1.0;

/// The one stage: P, and then a number for each row, which is its factor or its max.
pub struct Relay(SharedTile<Probabilities>);

impl Payload for Relay {
    unsafe fn at(address: u32) -> Self {
        // SAFETY: the caller's promise. Were the address known, P's descriptors would be kept in registers.
        Self(unsafe { SharedTile::at(math::opaque(address)) })
    }
}

/// The number of this thread's quad in its warpgroup. Both warpgroups hold the same rows in the same way.
fn own_quad() -> u32 {
    cta::thread() % WARPGROUP / QUAD
}

impl Relay {
    fn own_numbers(&self) -> u32 {
        self.0.address() + Probabilities::BYTES + own_quad() * 8
    }

    /// They take the place of the P of this warp's rows.
    fn own_stats(&self) -> u32 {
        self.0.address() + own_quad() * 2 * PANEL_BYTES
    }

    /// Reads the row stats.
    pub fn stats(&self) -> [RowStats; 2] {
        // SAFETY: the stage is held.
        let values = unsafe { shared::load_f32x4(self.own_stats()) };
        warp::sync();
        [0, 2].map(|first| RowStats { max: values[first], sum: values[first + 1] })
    }

    /// Reads the numbers of this thread's rows, and makes P ready for its MMA.
    pub fn open(&self) -> [f32; 2] {
        // SAFETY: the stage is held.
        let numbers = unsafe { shared::load_f32x2(self.own_numbers()) };
        // P came by ordinary writes. The sender has no time for this fence.
        shared::fence_async_proxy();
        numbers
    }

    /// The same where they are the factors that come before P. Also tells whether the tile was kept.
    pub fn factors(&self) -> (Rescale, bool) {
        let factors = self.open();
        let is_kept = warp::any(factors[0] != SKIPPED);
        let is_raised = warp::any(is_kept & ((factors[0] != 1.0) | (factors[1] != 1.0)));
        (Rescale(is_raised.then_some(factors)), is_kept)
    }
}

impl Weights<S_STEPS> for Full<Relay> {
    unsafe fn multiply<K: Kernel, const PLAIN_V: u32>(
        &self,
        o: &mut impl Accumulator,
        step: usize,
        v: Descriptor,
    ) {
        let p = self.0.descriptor(0, step as u32 * STEP_BYTES);
        // SAFETY: the caller's promise.
        unsafe { o.add_ss::<PLAIN_V>(K::CONFIG.operand(), p, v) }
    }
}

impl Empty<Relay> {
    /// Sends a tile's P, the factors that come before it, and whether it was kept.
    pub fn send_with_factors(self, p: &Packed<S_STEPS>, Rescale(factors): Rescale, is_kept: bool) {
        self.send(p, if is_kept { factors.unwrap_or([1.0; 2]) } else { [SKIPPED; 2] });
    }

    /// Sends a tile's P, and the `numbers` of this thread's rows.
    pub fn send(self, p: &Packed<S_STEPS>, numbers: [f32; 2]) {
        let (thread, half) = (cta::thread() % WARPGROUP, warp::LANES / 2);
        let row = thread / warp::LANES * WARP_ROWS + thread % half;
        let own = self.0.swizzled(row, thread / half % 2 * VECTOR_BYTES);
        // SAFETY: the stage is empty, and each warp has rows of its own. A quad agrees on its numbers.
        unsafe {
            for step in 0..S_STEPS {
                mma_sync::stmatrix(own ^ (step as u32 * STEP_BYTES), p.0[step]);
            }
            shared::store_f32x2(self.own_numbers(), numbers);
        }
        self.commit();
    }

    /// Sends the row stats.
    pub fn send_stats(self, [a, b]: [RowStats; 2]) {
        // SAFETY: as in `send`.
        unsafe { shared::store_f32x4(self.own_stats(), [a.max, a.sum, b.max, b.sum]) };
        self.commit();
    }
}
