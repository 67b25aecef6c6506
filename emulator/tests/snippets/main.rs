//! Tests of the emulator on a few lines of PTX at a time.

mod arithmetic;
mod copies;
mod driver;
mod harness;
mod memory;
mod products;
mod threads;
mod warp_matrices;
