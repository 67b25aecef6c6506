//! From K, V and Q in global memory to tiles in shared memory.

#[cfg(feature = "tma")]
pub mod f16_query;
pub mod format;
pub mod gather;
pub mod load;
pub mod order;
pub mod paging;
pub mod query;
pub mod sage;
pub mod scale;
pub mod tile_list;
pub mod tiles;
pub mod top_k;
