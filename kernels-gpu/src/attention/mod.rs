//! The maths of attention, the same on every chip.
//!
//! For each KV tile a kernel computes the scores `S = Q K^T`, turns them into the unnormalised probabilities
//! `P = exp(S - row max)`, and adds `P V` to the accumulator `O`. The epilogue divides O by the row sum.

pub mod bias;
pub mod epilogue;
pub mod mask;
pub mod pack_gqa;
pub mod score_mod;
pub mod skip;
mod softcap;
pub mod softmax;
