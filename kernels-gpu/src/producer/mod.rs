//! The first warpgroup of a CTA, whose warps schedule and load while the others compute.
//!
//! ```text
//! scheduler warp ──work tiles──► load warps ──Q, K and V──► consumers
//!       └───────────────────work tiles──────────────────────►┘
//! ```
//!
//! A family of kernels picks [`interleaved`], [`by_operand`] or `by_half`, as its `Loaders` say. In a `cooperative` one
//! the consumers do that work themselves. Where tiles need more work than a warp can do, a last warpgroup is
//! added to `gather` or to `widen` them.

#[cfg(feature = "tcgen05")]
pub mod by_half;
pub mod by_operand;
#[cfg(feature = "wgmma")]
pub mod by_pair;
#[cfg(feature = "sm80")]
pub mod cooperative;
#[cfg(any(feature = "mma_sync", feature = "wgmma"))]
pub mod decode;
#[cfg(feature = "tma")]
pub mod gather;
pub mod interleaved;
pub mod storage;
#[cfg(feature = "tma")]
pub mod widen;

/// Warps in the producer warpgroup.
pub const WARPS: u32 = fmha_abi::WARPGROUP_WARPS;
