//! Hopper. Decode has two consumers: `narrow` for up to 16 rows, and `wide` for more.

pub mod decode;
pub mod narrow;
pub mod prefill;
mod products;
pub mod wide;
