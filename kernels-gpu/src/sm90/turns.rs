//! Prefill's warpgroups take turns at the unit that bounds them. Left alone they fall into step, and all
//! want the tensor cores at once, and then all want exponentials.

use crate::ptx::block;

/// A right that goes round the warpgroups. All take it equally often.
pub struct Turns {
    group: u32,
    next: u32,
}

impl Turns {
    /// For consumer number `group`. The first has the first turn.
    #[inline(always)]
    pub fn start(group: u32, groups: u32) -> Self {
        let turns = Self { group, next: (group + 1) % groups };
        if turns.next == 0 {
            turns.pass();
        }
        turns
    }

    /// Waits for this one's turn.
    #[inline(always)]
    pub fn take(&self) {
        block::await_turn(self.group);
    }

    /// Ends it.
    #[inline(always)]
    pub fn pass(&self) {
        block::give_turn(self.next);
    }

    /// Follows the last turn, which comes back to the first warpgroup. No barrier is then left half full.
    #[inline(always)]
    pub fn end(self) {
        if self.group == 0 {
            self.take();
        }
    }
}
