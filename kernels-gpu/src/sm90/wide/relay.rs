//! Passes weights from each thread of the leader to the one in its place in the follower.
//!
//! Both hold the same rows and columns, so registers go through shared memory as they are.

use core::array;

use fmha_abi::{SLAB_SLOTS, Tiling};

use super::consumers::KEY_STEPS;
use crate::attention::fragment::Packed;
use crate::attention::softmax::{Factors, Mass};
use crate::pipeline::memory;
use crate::pipeline::ring::{Ring, Shape};
use crate::ptx::block::{self, WARPGROUP};
use crate::ptx::{shared, warp};

/// In the place of a factor, which is never negative.
const SKIPPED: f32 = -1.0;

/// One warp's end of the relay. Each piece is a message for each tile, and then its masses.
pub struct Relay(Ring);

/// Its one slot, behind the tiles.
#[inline(always)]
pub fn ring(tiling: Tiling) -> Ring {
    let address = shared::base() + tiling.shared_bytes([1, SLAB_SLOTS, 0]);
    Ring::new(Shape { barriers: memory::spare_barrier(0), address, slot_size: 0, slots: 1 })
}

/// Where this thread's entry of `bytes` lies, after `rows` rows of 16 bytes for each thread.
#[inline(always)]
fn entry(slot: u32, rows: usize, bytes: u32) -> u32 {
    slot + rows as u32 * WARPGROUP * 16 + block::thread() % WARPGROUP * bytes
}

impl Relay {
    /// Before the first message.
    #[inline(always)]
    pub fn new(tiling: Tiling) -> Self {
        Self(ring(tiling))
    }

    /// Sends a tile's weights, the factors that come before them, and whether it was kept.
    #[inline(always)]
    pub fn send_weights(&mut self, weights: &Packed<KEY_STEPS>, factors: Factors, kept: bool) {
        let factors = if kept { factors.unwrap_or([1.0; 2]) } else { [SKIPPED; 2] };
        // SAFETY: the slot is empty, and each thread has entries of its own.
        self.send(|slot| unsafe {
            for step in 0..KEY_STEPS {
                shared::store_f32x4(entry(slot, step, 16), weights.0[step].map(f32::from_bits));
            }
            shared::store_f32x2(entry(slot, KEY_STEPS, 8), factors);
        });
    }

    /// Receives them.
    #[inline(always)]
    pub fn receive_weights(&mut self) -> (Packed<KEY_STEPS>, Factors, bool) {
        let stage = self.0.await_stage();
        // SAFETY: the slot is held.
        let (weights, factors) = unsafe {
            let load =
                |step| shared::load_f32x4(entry(stage.address(), step, 16)).map(f32::to_bits);
            (array::from_fn(load), shared::load_f32x2(entry(stage.address(), KEY_STEPS, 8)))
        };
        warp::sync();
        drop(stage);
        let kept = warp::any(factors[0] != SKIPPED);
        let is_raised = warp::any(kept & ((factors[0] != 1.0) | (factors[1] != 1.0)));
        (Packed(weights), is_raised.then_some(factors), kept)
    }

    /// Sends the masses that end a piece.
    #[inline(always)]
    pub fn send_masses(&mut self, [a, b]: [Mass; 2]) {
        // SAFETY: as for weights.
        self.send(|slot| unsafe {
            shared::store_f32x4(entry(slot, 0, 16), [a.max, a.sum, b.max, b.sum])
        });
    }

    /// Receives them.
    #[inline(always)]
    pub fn receive_masses(&mut self) -> [Mass; 2] {
        let stage = self.0.await_stage();
        // SAFETY: the slot is held.
        let values = unsafe { shared::load_f32x4(entry(stage.address(), 0, 16)) };
        warp::sync();
        [0, 2].map(|first| Mass { max: values[first], sum: values[first + 1] })
    }

    #[inline(always)]
    fn send(&mut self, write: impl Fn(u32)) {
        let vacancy = self.0.await_vacancy();
        write(vacancy.address);
        vacancy.hand_over();
    }
}
