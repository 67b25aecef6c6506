//! What the `fmha` kernels and their host agree on: parameters, tile sizes, the layout of the
//! workspace and the list of kernels. Both sides compile this crate, so nothing is said twice.
//!
//! This crate is a part of `fmha` and changes with it. Depend on `fmha` instead.
#![no_std]

mod divisor;
mod kernels;
mod list;
mod params;
mod small;
mod tiling;
mod workspace;

pub use divisor::Divisor;
pub use kernels::{
    Chip, Element, Job, KernelSpec, READ_BLOCKS_PER_SM, READ_THREADS, SMALL_THREADS, Scores,
    Variant,
};
pub use list::KERNELS;
pub use params::{
    Bias, Cache, Compressed, Lengths, List, Order, Paging, Params, PerHead, Rings, Rules, Scale,
    Sharing, Tensor, UNBOUNDED,
};
pub use small::{
    AppendParams, BoundMaskParams, Crew, MAX_MERGED_PARTS, MEAN_SHARES, MergeParams, Narrowing,
    PackMaskParams, Part, QUANTISE_THREADS, QUANTISE_TOKENS, QuantiseParams, QuantiseStep, RowCopy,
};
pub use tiling::{
    CONSUMERS, CONTROL_BYTES, DECODE_TOKENS, Family, GROUP_ROWS, MAX_QUERY_SLOTS, MAX_STAGES,
    MIN_BOX_KEYS, PANEL_COLUMNS, PRODUCERS, SCORE_SLOTS, SLAB_COLUMNS, SLAB_SLOTS, Storage, Tiling,
    WARP_ROWS,
};
pub use workspace::{
    QUEUE_OFFSET, SPLIT_ENTRY_BYTES, WORKSPACE_COUNTERS, WORKSPACE_HEADER_BYTES, partial_row_bytes,
    slot_row_bytes,
};
