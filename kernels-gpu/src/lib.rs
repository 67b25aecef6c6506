//! The GPU kernels of `fmha`. Each module imports only from those above it in this list.
//!
//! | module | holds |
//! |---|---|
//! | [`arch`] | PTX instructions as functions, each gated by the chips that have it |
//! | [`kernel`] | what a kernel is given when it is compiled, and when it is launched |
//! | [`tile`] | matrices in registers and in shared memory |
//! | [`pipeline`] | producers, consumers and their stages. It knows nothing of attention |
//! | [`attention`] | GQA packing, masks, score modifiers, the online softmax and the epilogue |
//! | [`kv`] | cache formats, paging and top-k lists; loading by TMA or `cp.async` |
//! | [`scheduler`] | work tiles, from the stream-K or the persistent scheduler |
//! | [`combine`] | split-KV's partial results, across warps, a cluster and the grid |
//! | [`producer`] | the warps that schedule and load, and the map of shared memory |
//! | `mma_sync`, `wgmma`, `tcgen05` | the attention kernels, by their MMA instruction |
//! | [`auxiliary`] | the kernels that are not attention |
//!
//! A call or a run-time index would put the accumulators in local memory. So the build inlines every
//! function, and every loop over registers has constant bounds. An `assert!` must fold away too: one that
//! the compiler cannot prove fails the build.
#![no_std]
#![feature(abi_ptx, abi_unadjusted, asm_experimental_arch, link_llvm_intrinsics, stdarch_nvptx)]
#![allow(internal_features)]
#![cfg_attr(
    not(feature = "sm90"),
    allow(dead_code, reason = "some shared code serves only Hopper")
)]

mod arch;
mod attention;
mod auxiliary;
mod combine;
mod entry;
mod kernel;
mod kv;
#[cfg(feature = "misuse")]
#[path = "../tests/misuse.rs"]
mod misuse;
#[cfg(feature = "mma_sync")]
mod mma_sync;
mod pipeline;
mod producer;
mod scheduler;
#[cfg(feature = "tcgen05")]
#[warn(dead_code)]
mod tcgen05;
mod tile;
#[cfg(feature = "wgmma")]
mod wgmma;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    arch::cta::trap()
}
