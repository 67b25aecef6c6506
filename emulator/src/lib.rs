//! Runs the PTX of `fmha` on a CPU, behind the same [`Driver`](fmha_driver::Driver) interface as a
//! GPU, and reports the faults that a GPU would hide or hang on.
//!
//! Text goes through `syntax` and `decode` once, to become a `program`. Each launch runs that
//! program on a `machine`, a cluster at a time.
//!
//! This crate is a part of `fmha` and changes with it. Depend on `fmha` instead.

mod config;
mod decode;
mod device;
mod limits;
mod machine;
mod memory;
mod numeric;
mod program;
mod program_cache;
mod random;
mod registers;
mod simd;
mod syntax;
mod tensor_map;

pub use config::{Chip, Config};
pub use device::Emulator;
