//! The small kernels that stand beside attention.

pub mod append;
pub mod bound_mask;
pub mod merge;
pub mod pack_mask;
pub mod read;
