//! Where the pieces of a pass meet. No one waits: each leaves its result and counts itself done.

use fmha_abi::{DecodeParams, WORKSPACE_HEADER_BYTES};

use super::partial::{Layout, QUARTET_BYTES};
use crate::attention::fragment::QUAD;
use crate::attention::schedule::{Place, Split};
use crate::attention::softmax::Mass;
use crate::ptx::{block, global};

/// One row of one slot.
#[derive(Clone, Copy)]
pub struct SlotRow<const STEPS: usize>(u64);

impl<const STEPS: usize> SlotRow<STEPS> {
    /// Row `row` of a slot that the schedule gave out.
    #[inline(always)]
    pub fn new(p: &DecodeParams, slot: u32, row: u32) -> Self {
        let offset =
            u64::from(slot * p.sharing.slot_rows + row) * u64::from(Layout::<STEPS>::BYTES);
        Self(p.workspace + WORKSPACE_HEADER_BYTES as u64 + offset)
    }

    /// Stores quartets that lie a step apart from `first` on. The mass goes with quartet 0.
    #[inline(always)]
    pub fn write<const COUNT: usize>(self, first: u32, quartets: [[f32; 4]; COUNT], mass: Mass) {
        let start = self.0 + u64::from(first * QUARTET_BYTES);
        // SAFETY: the host sized the workspace for every slot, and a piece writes only its own.
        unsafe {
            for step in 0..COUNT {
                global::store_f32x4(
                    start + u64::from(step as u32 * QUAD * QUARTET_BYTES),
                    quartets[step],
                );
            }
            if first == 0 {
                global::store_f32x2(
                    self.0 + u64::from(Layout::<STEPS>::MASS),
                    [mass.max, mass.sum],
                );
            }
        }
    }

    /// Loads a quartet, and the mass.
    #[inline(always)]
    pub fn read(self, quartet: u32) -> ([f32; 4], Mass) {
        // SAFETY: the host sized the workspace for every slot.
        unsafe {
            let [max, sum] = global::load_f32x2(self.0 + u64::from(Layout::<STEPS>::MASS));
            (global::load_f32x4(self.0 + u64::from(quartet * QUARTET_BYTES)), Mass { max, sum })
        }
    }
}

/// Publishes what the warpgroup wrote before its last barrier, and tells whether all other pieces
/// have done so. Each rank counts for its own rows, and the last arrival leaves the counter zero.
#[inline(always)]
pub fn arrives_last(p: &DecodeParams, place: Place, split: Split) -> bool {
    let counter = p.workspace + u64::from(split.counter * place.ranks() + place.rank) * 4;
    let (leader, last) = (block::thread().is_multiple_of(block::WARPGROUP), split.count - 1);
    // SAFETY: the host keeps the grid small enough for the header's counters.
    block::any_in_warpgroup(leader && unsafe { global::count_up_to(counter, last) } == last)
}
