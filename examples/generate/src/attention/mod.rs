//! Causal attention over one growing text: through `fmha`, or plainly on the CPU.

mod paged;
mod plain;

use std::ops::Range;

use anyhow::Result;

pub use paged::{Paged, gpu_or_emulator};
pub(crate) use plain::Plain;

/// One layer's projections of the tokens that a step adds.
pub struct NewTokens {
    /// Where they stand in the text.
    pub positions: Range<usize>,
    /// `[tokens, heads, dim]`
    pub q: Vec<f32>,
    /// `[tokens, kv_heads, dim]`
    pub k: Vec<f32>,
    /// `[tokens, kv_heads, dim]`
    pub v: Vec<f32>,
}

/// Keeps the keys and values of every layer. It is given the whole prompt, then one token at a time.
pub trait Attention {
    /// Stores the new keys and values, and lets each new query attend to the text up to itself.
    /// The result has the shape of `new.q`.
    fn attend(&mut self, layer: usize, new: NewTokens) -> Result<Vec<f32>>;
}
