//! The kernels that are not attention.
//!
//! # Safety
//! For each `run`: it is the whole of a launch that follows its `KernelSpec`, and its parameters describe
//! live memory.
#![allow(clippy::missing_safety_doc, reason = "they share the contract above")]

pub mod append;
pub mod copy;
pub mod list_tiles;
pub mod merge;
pub mod pack_mask;
#[cfg(feature = "sm90")]
pub mod quantise;
mod slots;
