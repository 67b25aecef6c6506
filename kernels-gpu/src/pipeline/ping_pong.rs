//! Ping-pong: warpgroups take turns at the unit that bounds them. Left alone they fall into step, so that
//! all want the tensor cores at once, and then all want exponentials.
//!
//! ```text
//! warpgroup 0   │ QK 1  PV 0 │  softmax 1  │ QK 2  PV 1 │  softmax 2  │
//! warpgroup 1   │  softmax 0 │ QK 1  PV 0  │  softmax 1 │ QK 2  PV 1  │
//! ```

use fmha_abi::WARPGROUP_WARPS;

use crate::arch::{cta, math, warp};
use crate::kernel::Params;

/// A warpgroup's part in it. All take equally many turns.
pub struct PingPong {
    group: u32,
    next: u32,
    is_alone: bool,
}

impl PingPong {
    /// For consumer warpgroup number `group` of `groups`. The first has the first turn.
    pub fn new(group: u32, groups: u32) -> Self {
        let (next, is_alone) = ((group + 1) % groups, groups == 1);
        if next == 0 && !is_alone {
            cta::give_turn(next);
        }
        Self { group, next, is_alone }
    }

    /// Waits for this one's turn, does `work`, and passes the turn on.
    pub fn turn<R>(&self, work: impl FnOnce() -> R) -> R {
        if self.is_alone {
            return work();
        }
        cta::wait_turn(self.group);
        let result = work();
        cta::give_turn(self.next);
        result
    }

    /// The same for `work` that is only arithmetic, which ptxas would move out of the turn. It takes nothing out of
    /// a loop, and does not know that this one has a single round. There must be other warpgroups.
    pub fn turn_of_arithmetic(&self, params: &Params, mut work: impl FnMut()) {
        let mut rounds = math::opaque(params.batch).min(1);
        loop {
            math::keep_rolled();
            cta::wait_turn(self.group);
            work();
            rounds = rounds.wrapping_sub(1);
            if rounds == 0 {
                return cta::give_turn(self.next);
            }
        }
    }
}

impl Drop for PingPong {
    /// The last turn comes back to the first warpgroup, so that no barrier is left half full.
    fn drop(&mut self) {
        // It follows the producer warpgroup. Finding that anew spares a register.
        if !self.is_alone && warp::index() / WARPGROUP_WARPS == 1 {
            cta::wait_turn(0);
        }
    }
}
