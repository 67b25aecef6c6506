//! The small kernels that stand beside attention.

pub mod merge;
pub mod pack_mask;
pub mod read;
