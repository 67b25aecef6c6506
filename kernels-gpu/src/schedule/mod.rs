//! Divides the work among the blocks, from the lengths on the device: decode into equal [`Shares`],
//! and prefill through a queue.

mod extent;
mod offsets;
mod piece;
mod place;
mod queue;
mod shares;
mod validate;

pub use self::extent::Span;
pub use self::piece::{Piece, Split};
pub use self::place::Place;
pub use self::queue::Queue;
pub use self::shares::Shares;
pub use self::validate::Validator;
