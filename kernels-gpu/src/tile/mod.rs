//! Matrices in registers and in shared memory.

mod fragment;
mod shared;

pub use fragment::*;
pub use shared::*;
