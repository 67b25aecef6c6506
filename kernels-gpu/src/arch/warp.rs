//! Exchanges within a warp. All 32 lanes must make each call together.

use super::cta;

/// Threads in a warp.
pub const LANES: u32 = cta::WARP;
const EVERY_LANE: u32 = !0;

#[repr(C)]
struct Elected {
    lane: u32,
    is_this_one: bool,
}

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.shfl.sync.idx.i32"]
    safe fn shuffle_index(members: u32, value: u32, lane: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.up.i32"]
    safe fn shuffle_up(members: u32, value: u32, distance: u32, clamp: u32) -> u32;
    #[link_name = "llvm.nvvm.shfl.sync.bfly.f32"]
    safe fn shuffle_butterfly(members: u32, value: f32, mask: u32, clamp: u32) -> f32;
    #[link_name = "llvm.nvvm.vote.ballot.sync"]
    safe fn vote_ballot(members: u32, vote: bool) -> u32;
    #[link_name = "llvm.nvvm.vote.any.sync"]
    safe fn vote_any(members: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.redux.sync.umax"]
    safe fn reduce_max(value: u32, members: u32) -> u32;
    #[link_name = "llvm.nvvm.redux.sync.add"]
    safe fn reduce_add(value: u32, members: u32) -> u32;
    #[link_name = "llvm.nvvm.redux.sync.or"]
    safe fn reduce_or(value: u32, members: u32) -> u32;
    #[link_name = "llvm.nvvm.elect.sync"]
    safe fn elect_sync(members: u32) -> Elected;
    #[link_name = "llvm.nvvm.bar.warp.sync"]
    safe fn warp_barrier(members: u32);
}

/// This thread's index in its warp.
pub fn lane() -> u32 {
    cta::thread() % LANES
}

/// True in exactly one lane. From Hopper on it keeps no register, unlike a test of [`lane`].
pub fn elect() -> bool {
    if super::IS_HOPPER_OR_LATER { elect_sync(EVERY_LANE).is_this_one } else { lane() == 0 }
}

/// This warp's index in its CTA. The shuffle tells ptxas that all lanes agree.
pub fn index() -> u32 {
    from_lane(cta::thread() / LANES, 0)
}

/// The `value` of another lane.
pub fn from_lane(value: u32, lane: u32) -> u32 {
    shuffle_index(EVERY_LANE, value, lane, LANES - 1)
}

/// The `value` of a `lane` of this one's quad.
#[cfg(feature = "tma")]
pub fn from_quad_lane(value: u32, lane: u32) -> u32 {
    const QUADS: u32 = (LANES - 4) << 8;
    shuffle_index(EVERY_LANE, value, lane, QUADS | (LANES - 1))
}

/// This lane's own `value`. Short of registers, ptxas works out what follows from the thread's index anew
/// in every round of a loop, but it does not repeat a shuffle.
#[cfg(feature = "sm80")]
pub fn keep(value: u32) -> u32 {
    from_lane(value, lane())
}

/// [`from_lane`] for a float.
pub fn f32_from_lane(value: f32, lane: u32) -> f32 {
    f32::from_bits(from_lane(value.to_bits(), lane))
}

/// [`from_lane`] for an address.
pub fn u64_from_lane(value: u64, lane: u32) -> u64 {
    let (low, high) = (from_lane(value as u32, lane), from_lane((value >> 32) as u32, lane));
    (u64::from(high) << 32) | u64::from(low)
}

/// The `value` of the lane whose index differs in the bits of `mask`.
pub fn from_partner(value: f32, mask: u32) -> f32 {
    shuffle_butterfly(EVERY_LANE, value, mask, LANES - 1)
}

/// The sum of `value` over this lane and those before it.
pub fn running_sum(mut value: u32) -> u32 {
    for distance in [1, 2, 4, 8, 16] {
        let earlier = shuffle_up(EVERY_LANE, value, distance, 0);
        value += if lane() >= distance { earlier } else { 0 };
    }
    value
}

/// The sum of `value` over all lanes.
pub fn sum(value: u32) -> u32 {
    reduce_add(value, EVERY_LANE)
}

/// The largest `value` of any lane.
pub fn max(value: u32) -> u32 {
    reduce_max(value, EVERY_LANE)
}

/// The bits that any lane has set.
pub fn or(value: u32) -> u32 {
    reduce_or(value, EVERY_LANE)
}

/// Each lane's vote, the first in the lowest bit.
pub fn ballot(vote: bool) -> u32 {
    vote_ballot(EVERY_LANE, vote)
}

/// How many lanes vote yes.
pub fn count(vote: bool) -> u32 {
    ballot(vote).count_ones()
}

/// Whether any lane votes yes.
pub fn any(vote: bool) -> bool {
    vote_any(EVERY_LANE, vote)
}

/// Waits for every lane, and orders their memory accesses.
pub fn sync() {
    warp_barrier(EVERY_LANE);
}
