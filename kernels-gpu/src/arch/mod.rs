//! PTX instructions as functions, with one file for each family of them.
//!
//! What a whole warp or CTA does together calls an LLVM intrinsic. LLVM knows that those are
//! convergent. It does not know that of `asm!`, and may copy an `asm!` collective into both arms of
//! a divergent branch, which hangs the GPU.

// Each body is one instruction, under the contract that its function states.
#![allow(unsafe_op_in_unsafe_fn)]

use fmha_abi::{Chip, ChipSpec};

pub mod cluster;
pub mod cta;
pub mod descriptor;
pub mod e4m3;
pub mod element;
pub mod global;
pub mod int8;
pub mod math;
pub mod mbarrier;
#[cfg(feature = "mma_sync")]
pub mod mma_sync;
pub mod pdl;
pub mod shared;
#[cfg(feature = "tcgen05")]
pub mod tcgen05;
pub mod tma;
pub mod warp;
#[cfg(feature = "wgmma")]
pub mod wgmma;

/// What the chip of this build has.
const CHIP: ChipSpec = if cfg!(feature = "sm90") { Chip::Sm90 } else { Chip::Sm100 }.spec();

/// The text for eight more registers in a list of operands, once for each `$step`.
macro_rules! eight_more {
    ($step:literal) => {
        ", {}, {}, {}, {}, {}, {}, {}, {}"
    };
}
use eight_more;
