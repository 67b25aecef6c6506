//! [`fmha_candle`] under the name `candle-flash-attn`, for a manifest's `[patch]` section.

pub use fmha_candle::*;
