//! Kernels on Blackwell's `tcgen05`. One warp issues every MMA into tensor memory (TMEM), and the others run
//! the softmax from there.
//!
//! ```text
//!           ┌──S──►┐
//! MMA warp          softmax warps, for each tile of Q
//!           └◄──P──┘
//! ```

pub mod decode;
mod exchange;
mod mma;
pub mod pair;
mod peer;
pub mod prefill;
mod query;
mod softmax;
mod tmem;
