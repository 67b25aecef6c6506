//! Divides the work among the CTAs, from the lengths on the device, so that a replayed graph stays balanced.
//!
//! One warp of each CTA runs a scheduler, [`StreamK`] or [`Persistent`], and sends its [`WorkTile`]s to the
//! other warps.

mod grid;
mod lengths;
mod message;
mod offsets;
mod persistent;
mod spans;
mod split_plan;
pub mod split_table;
mod stream_k;
mod validate;
mod work_tile;

pub use self::grid::GridPlace;
pub use self::message::{MESSAGE_BYTES, Message, WorkReceiver, WorkSender};
pub use self::persistent::Persistent;
pub use self::spans::SpanReader;
pub use self::stream_k::StreamK;
pub use self::validate::Validator;
pub use self::work_tile::{PartialNumber, Split, WorkTile};

/// The warp that runs it: the last of the producer warpgroup. It looks for its first work tile while the
/// others set up the pipelines.
pub const SCHEDULER_WARP: u32 = fmha_abi::LOAD_WARPS;
