//! Tests of the emulator on a few lines of PTX at a time.

mod arithmetic;
mod byte_products;
mod chips;
mod copies;
mod driver;
mod harness;
mod memory;
mod products;
mod tensor_memory;
mod tensor_ordering;
mod tensor_products;
mod threads;
mod warp_matrices;
