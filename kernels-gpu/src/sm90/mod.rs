//! Hopper.

pub mod decode;
mod products;
