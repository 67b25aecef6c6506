//! A thread's place in the grid, and the barriers and registers of its CTA.

use core::arch::{asm, nvptx};

/// Threads in a warp.
pub(super) const WARP: u32 = 32;
/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 4 * WARP;

unsafe extern "unadjusted" {
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.all"]
    safe fn barrier_all(id: u32);
    #[link_name = "llvm.nvvm.barrier.cta.sync.aligned.count"]
    safe fn barrier(id: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.arrive.aligned.count"]
    safe fn barrier_arrive(id: u32, threads: u32);
    #[link_name = "llvm.nvvm.barrier.cta.red.or.aligned.count"]
    safe fn barrier_or(id: u32, threads: u32, vote: bool) -> bool;
    #[cfg(feature = "sm80")]
    #[link_name = "llvm.nvvm.barrier.cta.red.or.aligned.all"]
    safe fn barrier_all_or(id: u32, vote: bool) -> bool;
    #[link_name = "llvm.nvvm.setmaxnreg.dec.sync.aligned.u32"]
    pub(crate) safe fn setmaxnreg_dec(registers: u32);
    #[link_name = "llvm.nvvm.setmaxnreg.inc.sync.aligned.u32"]
    pub(crate) safe fn setmaxnreg_inc(registers: u32);
}

/// This thread's index in its CTA.
///
/// It is read anew each time. Left to itself, LLVM works out every address that follows from it at
/// the top of the kernel, and they spill.
pub fn thread() -> u32 {
    let index;
    // SAFETY: reads a special register.
    unsafe { asm!("mov.u32 {}, %tid.x;", out(reg32) index, options(nomem)) };
    index
}

/// This CTA's index in the grid.
pub fn index() -> u32 {
    // SAFETY: reads a special register.
    unsafe { nvptx::_block_idx_x() as u32 }
}

/// CTAs in the grid.
pub fn count() -> u32 {
    // SAFETY: reads a special register.
    unsafe { nvptx::_grid_dim_x() as u32 }
}

/// Waits for every thread of the CTA.
pub fn sync() {
    barrier_all(0);
}

/// Like [`sync`], and tells whether any thread voted yes.
#[cfg(feature = "sm80")]
pub fn any(vote: bool) -> bool {
    barrier_all_or(1, vote)
}

/// [`sync`] for all but one warp, the `late` one, of a CTA with so many `threads`. That warp goes straight
/// on, and catches up by [`wait_for_prompt`].
pub fn sync_but_for(late: u32, warp: u32, threads: u32) {
    if warp != late {
        barrier(0, threads - WARP);
    }
    if warp == late ^ 1 {
        prompt();
    }
}

/// Waits for every thread of so many warpgroups. Only one such set in a CTA may call this.
pub fn sync_warpgroups(groups: u32) {
    barrier(1, groups * WARPGROUP);
}

/// Like [`sync_warpgroups`], and tells whether any thread voted yes.
pub fn any_in_warpgroups(groups: u32, vote: bool) -> bool {
    barrier_or(2, groups * WARPGROUP, vote)
}

/// The first of the barriers at which warpgroups wait for their turn.
const TURN_BARRIERS: u32 = 3;

/// The first of the barriers at which a warpgroup votes by itself.
const VOTE_BARRIERS: u32 = TURN_BARRIERS + 3;

/// The barrier at which one warp prompts another.
const PROMPT_BARRIER: u32 = VOTE_BARRIERS + 3;

/// Lets the one warp that calls [`wait_for_prompt`] go on. No second prompt may come before it has.
pub fn prompt() {
    barrier_arrive(PROMPT_BARRIER, 2 * WARP);
}

/// Waits for another warp's [`prompt`].
pub fn wait_for_prompt() {
    barrier(PROMPT_BARRIER, 2 * WARP);
}

/// Whether any thread votes yes in this warpgroup, which must be the only one in its CTA to vote.
pub fn any_in_own_warpgroup(vote: bool) -> bool {
    barrier_or(VOTE_BARRIERS, WARPGROUP, vote)
}

/// Waits until every warp of this warpgroup has done the same, or has passed.
pub fn sync_own_warpgroup(group: u32) {
    barrier(VOTE_BARRIERS + group, WARPGROUP);
}

/// Counts for [`sync_own_warpgroup`], without waiting.
pub fn pass_own_warpgroup(group: u32) {
    barrier_arrive(VOTE_BARRIERS + group, WARPGROUP);
}

/// Waits until another warpgroup gives this one, number `group`, its turn.
pub fn wait_turn(group: u32) {
    barrier(TURN_BARRIERS + group, 2 * WARPGROUP);
}

/// Gives warpgroup number `group` its turn.
pub fn give_turn(group: u32) {
    barrier_arrive(TURN_BARRIERS + group, 2 * WARPGROUP);
}

/// Gives this warpgroup's registers, past so many a thread, back to the CTA, on a chip that can. It is a macro so
/// that the number, which must be a constant, can follow from a kernel's config.
macro_rules! release_registers {
    ($keep:expr) => {
        if $crate::arch::IS_HOPPER_OR_LATER {
            $crate::arch::cta::setmaxnreg_dec(const { $keep })
        }
    };
}

/// Waits until this warpgroup can have so many registers a thread.
macro_rules! claim_registers {
    ($total:expr) => {
        if $crate::arch::IS_HOPPER_OR_LATER {
            $crate::arch::cta::setmaxnreg_inc(const { $total })
        }
    };
}
pub(crate) use {claim_registers, release_registers};

/// Ends the kernel with an error.
pub fn trap() -> ! {
    // SAFETY: does not return.
    unsafe { asm!("trap;", options(noreturn)) }
}
