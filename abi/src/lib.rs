//! What the `fmha` kernels and their host agree on: parameters, tile sizes, the layout of the
//! workspace and the list of kernels. Both sides compile this crate, so nothing is said twice.
//!
//! This crate is a part of `fmha` and changes with it. Depend on `fmha` instead.
#![no_std]

mod auxiliary;
mod cache;
mod chip;
mod config;
mod divisor;
mod kernel;
mod params;
mod sm100;
mod sm80;
mod sm90;
mod softcap;
mod workspace;

pub use auxiliary::*;
pub use cache::*;
pub use chip::*;
pub use config::*;
pub use divisor::*;
pub use kernel::*;
pub use params::*;
pub use sm80::*;
pub use sm90::*;
pub use sm100::*;
pub use softcap::*;
pub use workspace::*;
