//! Hopper: a module for each family of kernels. Decode has two consumers, for up to 16 rows and for more.

pub mod decode;
pub mod eight_bit;
pub mod few_rows;
pub mod many_rows;
pub mod prefill;
mod products;
mod turns;
pub mod wide;
