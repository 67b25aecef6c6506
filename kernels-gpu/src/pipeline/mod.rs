//! Brings Q, K and V into shared memory, in the layout that the tensor cores read.

pub mod gather;
pub mod memory;
pub mod producer;
pub mod query;
pub mod ring;
pub mod tile;
