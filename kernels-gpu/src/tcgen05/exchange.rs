//! In a pair's CTA two softmax warps have the same rows, each for half of a tile's keys. Their P is added into one O, so
//! they must agree on the row max.

use core::marker::PhantomData;

use fmha_abi::{PAIR_EXCHANGE_BYTES, WARPGROUP_WARPS};

use crate::arch::{cta, shared, warp};
use crate::kernel::Kernel;
use crate::producer;

/// One of two buffers that are used in turn, so that one barrier serves each exchange.
const BUFFER_BYTES: u32 = PAIR_EXCHANGE_BYTES / 2;

/// Which half of S and of O this warp has, or zero in a kernel where it has both.
pub fn side<K: Kernel>() -> u32 {
    if K::CONFIG.is_pair { warp::index() / 2 % 2 } else { 0 }
}

/// A softmax warp's end.
pub struct Exchange<K> {
    buffers: u32,
    /// The offset of the one that is next.
    turn: u32,
    kernel: PhantomData<K>,
}

impl<K: Kernel> Exchange<K> {
    /// # Safety
    /// Each softmax warp calls this once. In a pair, [`PAIR_EXCHANGE_BYTES`] at `buffers` are kept for it.
    pub unsafe fn new(buffers: u32) -> Self {
        Self { buffers, turn: 0, kernel: PhantomData }
    }

    /// Joins this thread's value for each row with that of its counterpart, if it has one. The warpgroup calls
    /// this together.
    pub fn join(&mut self, own: [f32; 2], with: impl Fn(f32, f32) -> f32) -> [f32; 2] {
        if !K::CONFIG.is_pair {
            return own;
        }
        let thread = cta::thread() - producer::WARPS * warp::LANES;
        let buffer = self.buffers + self.turn;
        self.turn ^= BUFFER_BYTES;
        // SAFETY: each thread has a place of its own, which was last read before the last exchange's barrier.
        let other = unsafe {
            shared::store_f32x2(buffer + thread * 8, own);
            cta::sync_own_warpgroup(warp::index() / WARPGROUP_WARPS - 1);
            shared::load_f32x2(buffer + (thread ^ (2 * warp::LANES)) * 8)
        };
        [with(own[0], other[0]), with(own[1], other[1])]
    }
}
