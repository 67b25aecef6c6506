//! The GPU kernels of `fmha`.
//!
//! - [`ptx`] wraps the instructions that every chip has.
//! - [`attention`] is the maths, the same on every chip.
//! - [`schedule`] divides the work among the blocks.
//! - [`pipeline`] brings tiles into shared memory.
//! - [`merge`] joins the results of blocks that shared a sequence.
//! - One folder for each chip wraps its tensor cores and gives the warps their roles. A build is for
//!   one of them, which the rest knows as `chip`.
//! - [`small`] has the kernels that are not attention.
//!
//! Every function is inlined, and every loop over registers unrolled: a call or a run-time index
//! would put the accumulators in local memory.
#![no_std]
#![feature(abi_ptx, abi_unadjusted, asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx)]
#![feature(stmt_expr_attributes)]
#![allow(internal_features)]
#![cfg_attr(
    feature = "sm100",
    allow(dead_code, reason = "some of the shared code serves only Hopper")
)]

mod attention;
mod entry;
mod merge;
mod pipeline;
mod ptx;
mod schedule;
#[cfg(feature = "sm100")]
#[warn(dead_code)]
mod sm100;
#[cfg(feature = "sm90")]
mod sm90;
mod small;
mod variant;

#[cfg(feature = "sm90")]
use sm90 as chip;
#[cfg(feature = "sm100")]
use sm100 as chip;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    ptx::block::trap()
}
