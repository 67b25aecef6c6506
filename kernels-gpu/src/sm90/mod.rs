//! Hopper: a module for each family of kernels. Decode has consumers for up to 16 rows and for more.

pub mod decode;
pub mod eight_bit;
pub mod few_rows;
pub mod many_rows;
mod mma;
pub mod prefill;
mod products;
mod turns;
mod wgmma;
pub mod wide;

/// This chip.
pub const CHIP: fmha_abi::Chip = fmha_abi::Chip::Sm90;

/// Keeps an item only if it is for this chip.
macro_rules! if_own {
    (Sm90, $item:item) => {
        $item
    };
    ($other:ident, $item:item) => {};
}

/// The body of the attention kernel with this family and these sizes.
macro_rules! attention {
    ($v:ty, $p:expr, $maps:expr, Prefill, $sizes:tt) => {
        chip::prefill::run::<$v, { <$v>::VALUE_STEPS }, { <$v>::KEY_STEPS }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, EightBit, $sizes:tt) => {
        chip::eight_bit::run::<$v, { <$v>::VALUE_STEPS }, { <$v>::KEY_STEPS }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Wide, $sizes:tt) => {
        chip::wide::run::<$v>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Decode, [512, 16]) => {
        chip::few_rows::wide::run::<$v, { 512 / 16 }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Decode, [576, 16]) => {
        chip::few_rows::wide::run::<$v, { 576 / 16 }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Decode, [$dim:tt, 16]) => {
        chip::attention!($v, $p, $maps, few_rows)
    };
    ($v:ty, $p:expr, $maps:expr, Decode, [$dim:tt, 64]) => {
        chip::attention!($v, $p, $maps, many_rows)
    };
    ($v:ty, $p:expr, $maps:expr, $consumer:ident) => {
        chip::decode::run::<$v, _>(
            $p,
            $maps,
            #[inline(always)]
            |piece, queries, cache| {
                use chip::$consumer::attend;
                attend::<$v, { <$v>::VALUE_STEPS }, { <$v>::KEY_STEPS }>($p, piece, queries, cache)
            },
        )
    };
}

pub(crate) use {attention, if_own};
