//! Passes P from each thread of the leader to the one in its place in the follower.
//!
//! Both hold the same rows and columns, so registers go through shared memory as they are. Each work tile
//! is a message for each KV tile, and then one with the row stats.

use core::array;

use crate::arch::cta::{self, WARPGROUP};
use crate::arch::{shared, warp};
use crate::attention::softmax::{Rescale, RowStats};
use crate::pipeline::{Empty, Full, Payload};
use crate::tile::Packed;

/// Steps in a tile's keys.
pub const S_STEPS: usize = 4;

/// In the place of a factor, which is never negative.
const SKIPPED: f32 = -1.0;

/// The one stage.
pub struct Relay(u32);

impl Payload for Relay {
    unsafe fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Relay {
    /// Where this thread's entry of `bytes` lies, after `rows` rows of 16 bytes for each thread.
    fn entry(&self, rows: usize, bytes: u32) -> u32 {
        self.0 + rows as u32 * WARPGROUP * 16 + cta::thread() % WARPGROUP * bytes
    }

    /// Reads the row stats.
    pub fn stats(&self) -> [RowStats; 2] {
        // SAFETY: the stage is held.
        let values = unsafe { shared::load_f32x4(self.entry(0, 16)) };
        warp::sync();
        [0, 2].map(|first| RowStats { max: values[first], sum: values[first + 1] })
    }
}

impl Empty<Relay> {
    /// Sends a tile's P, the factors that come before it, and whether it was kept.
    pub fn send_p(self, p: &Packed<S_STEPS>, Rescale(factors): Rescale, is_kept: bool) {
        let factors = if is_kept { factors.unwrap_or([1.0; 2]) } else { [SKIPPED; 2] };
        // SAFETY: the stage is empty, and each thread has entries of its own.
        unsafe {
            for step in 0..S_STEPS {
                shared::store_u32x4(self.entry(step, 16), p.0[step]);
            }
            shared::store_f32x2(self.entry(S_STEPS, 8), factors);
        }
        self.commit();
    }

    /// Sends the row stats.
    pub fn send_stats(self, [a, b]: [RowStats; 2]) {
        // SAFETY: as in `send_p`.
        unsafe { shared::store_f32x4(self.entry(0, 16), [a.max, a.sum, b.max, b.sum]) };
        self.commit();
    }
}

impl Full<Relay> {
    /// Receives what [`Empty::send_p`] sent.
    pub fn receive_p(self) -> (Packed<S_STEPS>, Rescale, bool) {
        // SAFETY: the stage is held.
        let (p, factors) = unsafe {
            (
                array::from_fn(|step| shared::load_u32x4(self.entry(step, 16))),
                shared::load_f32x2(self.entry(S_STEPS, 8)),
            )
        };
        warp::sync();
        drop(self);
        let is_kept = warp::any(factors[0] != SKIPPED);
        let is_raised = warp::any(is_kept & ((factors[0] != 1.0) | (factors[1] != 1.0)));
        (Packed(p), Rescale(is_raised.then_some(factors)), is_kept)
    }
}
