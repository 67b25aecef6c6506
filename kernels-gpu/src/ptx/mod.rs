//! Thin wrappers, one file for each family of instructions. The tensor cores' are with their chip.
//!
//! What a whole warp or block does together calls an LLVM intrinsic. LLVM knows that those are
//! convergent. It does not know that of `asm!`, and may copy an `asm!` collective into both arms of
//! a divergent branch, which hangs the GPU.

// Each body is one instruction, under the contract that its function states.
#![allow(unsafe_op_in_unsafe_fn)]

pub mod block;
pub mod cluster;
pub mod descriptor;
pub mod e4m3;
pub mod global;
pub mod math;
pub mod mbarrier;
pub mod narrow;
pub mod shared;
pub mod tma;
pub mod warp;

/// The text for eight more registers in a list of operands, once for each `$step`.
macro_rules! eight_more {
    ($step:literal) => {
        ", {}, {}, {}, {}, {}, {}, {}, {}"
    };
}
pub(crate) use eight_more;
