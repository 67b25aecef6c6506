//! Blackwell. One warp issues every product, and the others run the softmax from tensor memory.
//!
//! ```text
//!             ┌──scores──►┐
//! products warp           softmax warps, for each tile of Q
//!             └◄─weights──┘
//! ```

mod columns;
pub mod decode;
pub mod prefill;
mod products;
mod softmax;
mod tcgen05;

/// This chip.
pub const CHIP: fmha_abi::Chip = fmha_abi::Chip::Sm100;

/// Keeps an item only if it is for this chip.
macro_rules! if_own {
    (Sm100, $item:item) => {
        $item
    };
    ($other:ident, $item:item) => {};
}

/// The body of the attention kernel with this family and these sizes.
macro_rules! attention {
    ($v:ty, $p:expr, $maps:expr, Prefill, $sizes:tt) => {
        chip::prefill::run::<$v, { <$v>::KEY_STEPS }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, $family:ident, $sizes:tt) => {
        chip::decode::run::<$v, { <$v>::KEY_STEPS }>($p, $maps)
    };
}

pub(crate) use {attention, if_own};
