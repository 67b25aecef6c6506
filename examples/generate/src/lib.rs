//! A Llama model whose attention runs through `fmha`, and whose other layers run on the CPU in f32.
//!
//! [`attention::Paged`] is the part to copy: it holds every call that makes `fmha` compute.

pub mod attention;
mod compare;
mod config;
mod generate;
pub mod hub;
mod layers;
mod model;
mod weights;

pub use compare::{Agreement, compare};
pub use config::{Config, Heads};
pub use generate::generate;
pub use model::Model;
