//! Cache formats: how a row is stored, and how it becomes 16-bit values.
//!
//! A new format is one implementation of [`CacheFormat`], and one arm of [`with_format`].

mod block_scaled;
mod e4m3;
mod half;
#[cfg(feature = "tma")]
mod streamed;
mod two_parts;

use fmha_abi::{AppendParams, Blocks, PANEL_BYTES};

pub use self::block_scaled::BlockScaled;
pub use self::e4m3::E4m3;
pub use self::half::Half;
#[cfg(feature = "tma")]
pub use self::streamed::Streamed;
pub use self::two_parts::TwoParts;
use crate::arch::element::Element;
use crate::arch::{shared, warp};
use crate::kernel::Kernel;
use crate::kv::gather;
use crate::tile::{Shape, SharedTile};

/// How rows lie in global memory.
pub trait CacheFormat {
    /// Whether there is anything to [dequantise](Self::dequantise).
    const HAS_8_BITS: bool = false;

    /// Starts filling a 16-bit `tile`. `source(row)` is where a row lies, or zero for a row of zeros, and where
    /// it is in the [side tensor](fmha_abi::Params::k_side).
    ///
    /// # Safety
    /// Each source holds such a `row`.
    unsafe fn load<K: Kernel, S: Shape>(
        tile: &mut SharedTile<S>,
        row: Row,
        source: impl Fn(u32) -> [u64; 2],
    );

    /// Once that has landed, makes 16-bit values of eight rows from `first_row` on, where they lie.
    ///
    /// # Safety
    /// The warp's lanes call this together and once, and no one else is using those rows.
    unsafe fn dequantise<K: Kernel, S: Shape>(_tile: &SharedTile<S>, _first_row: u32, _: Row) {}

    /// In an 8-bit format, the first columns of a row, which have a byte each. They are whole panels, and any others
    /// lie at the [`rest_offset`](Blocks::rest_offset).
    #[cfg(feature = "tma")]
    fn quantised_columns(_: Row) -> u32 {
        u32::MAX
    }

    /// How far into a row of the side tensor the word lies that has the scale of such a `column`, if it has one.
    #[cfg(feature = "tma")]
    fn scale_word(_: Row, _column: u32) -> Option<u32> {
        None
    }

    /// What makes two pairs of four bytes in the panel from a `column` on, given the word that has its scale.
    fn widener<E: Element>(_: Row, _column: u32, _word: u32) -> impl Fn(u32) -> [u32; 2] {
        E::from_e4m3
    }

    /// Stores a lane's `piece` of a new row. The lanes of a warp call this together.
    ///
    /// # Safety
    /// The piece is as its fields say.
    unsafe fn store<E: Element>(params: &AppendParams, piece: NewPiece);
}

/// [`CacheFormat::load`] by warps that also dequantise what they have loaded.
///
/// # Safety
/// The same.
pub unsafe fn load_and_dequantise<F: CacheFormat, K: Kernel, S: Shape>(
    tile: &mut SharedTile<S>,
    row: Row,
    source: impl Fn(u32) -> [u64; 2],
) {
    // SAFETY: the caller's promise, and the warp has loaded the rows that it dequantises.
    unsafe {
        F::load::<K, S>(tile, row, source);
        if F::HAS_8_BITS {
            shared::wait_copies();
            warp::sync();
            gather::for_each_period::<K, S>(|first| F::dequantise::<K, S>(tile, first, row));
        }
    }
}

/// Four `bytes` of a token as two pairs, in a kernel that loads them as they are. Unless it scales tokens, the
/// `scale` is ignored.
pub fn widen_token<K: Kernel>(bytes: u32, scale: f32) -> [u32; 2] {
    match K::CONFIG.scales_tokens() {
        true => BlockScaled::widen::<K::Element>(bytes, scale),
        false => crate::arch::e4m3::to_f16(bytes),
    }
}

/// Columns in a panel of a 16-bit tile.
const PANEL_COLUMNS: u32 = PANEL_BYTES / 2;

/// What a tile has of each row.
#[derive(Clone, Copy)]
pub struct Row {
    /// Its [size](fmha_abi::Cache::row_bytes).
    pub bytes: u32,
    /// The tile's first column.
    pub first_column: u32,
    /// Its blocks, if it has them.
    pub blocks: Blocks,
}

/// Sixteen 16-bit values on their way into a cache.
#[derive(Clone, Copy)]
pub struct NewPiece {
    /// Where the row goes.
    pub row: u64,
    /// Where its scales go, if the format finds them.
    pub side: u64,
    /// Its scale, if that is given.
    pub scale: f32,
    /// The neighbouring lanes that share the row, a power of two.
    pub lanes: u32,
    /// The number of each half among the new row's vectors.
    pub vectors: [u32; 2],
    /// Whether the row has it. If not, its values are zero.
    pub exists: [bool; 2],
    /// The halves.
    pub values: [[u32; 4]; 2],
}

/// Evaluates `$body` with the type `$format` set to the one whose code is `$code`. That is the last of those
/// named, if it is no other. One with a false condition is left out of the kernel.
macro_rules! with_format {
    ($code:expr, [$last:ident], $format:ident => $body:expr) => {{
        type $format = $crate::kv::format::$last;
        $body
    }};
    ($code:expr, [$first:ident $(if $may_be:expr)?, $($rest:tt)+], $format:ident => $body:expr) => {
        if $($may_be &&)? $code == fmha_abi::CacheFormat::$first as u32 {
            type $format = $crate::kv::format::$first;
            $body
        } else {
            $crate::kv::format::with_format!($code, [$($rest)+], $format => $body)
        }
    };
}
pub(crate) use with_format;
