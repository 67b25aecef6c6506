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
const CHIP: ChipSpec = ChipSpec::of(core::cfg_select! {
    feature = "sm80" => Chip::Sm80,
    feature = "sm89" => Chip::Sm89,
    feature = "sm90" => Chip::Sm90,
    feature = "sm100" => Chip::Sm100,
});

/// Whether that includes TMA, clusters and PDL. Where it does not, a fence or a hint for them does nothing.
pub const IS_HOPPER_OR_LATER: bool = CHIP.has_hopper_instructions();

/// The text for eight more registers in a list of operands, once for each `$step`.
#[cfg(any(feature = "wgmma", feature = "tcgen05"))]
macro_rules! eight_more {
    ($step:literal) => {
        ", {}, {}, {}, {}, {}, {}, {}, {}"
    };
}
#[cfg(any(feature = "wgmma", feature = "tcgen05"))]
use eight_more;
