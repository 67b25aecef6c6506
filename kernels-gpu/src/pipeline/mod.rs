//! What flows between the warps of a block: pieces of work, and tiles of Q, K and V.
//!
//! ```text
//! scheduler ──pieces──► loaders ──Q, K and V──► consumers
//!     └────────────────pieces─────────────────────►┘
//! ```
//!
//! [`decode`] and [`prefill`] give the first four warps these roles, the same on every chip.

pub mod decode;
mod gather;
pub mod load;
pub mod memory;
pub mod pieces;
pub mod prefill;
mod query;
pub mod ring;
pub mod tile;

/// The first warps of a block, which schedule and load.
pub const LOADERS: u32 = fmha_abi::PRODUCERS + 1;
