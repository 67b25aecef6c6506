//! What flows between the warps of a block: pieces of work, and tiles of Q, K and V.
//!
//! ```text
//! scheduler ──pieces──► producers ──K and V──► consumer
//!     └─────────────pieces, and Q─────────────────┘
//! ```

mod gather;
pub mod memory;
pub mod pieces;
pub mod producer;
pub mod ring;
pub mod scheduler;
pub mod tile;
