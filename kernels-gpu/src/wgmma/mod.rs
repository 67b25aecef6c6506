//! Kernels on Hopper's `wgmma`: a warpgroup multiplies 64 rows asynchronously, with the right operand in
//! shared memory and the accumulator in its registers.

pub mod decode;
pub mod fp8;
pub mod mla;
pub mod mma;
pub mod prefill;
pub mod widening;
