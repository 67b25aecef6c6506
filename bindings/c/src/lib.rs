//! The C interface of `fmha`: its raw level, as `libfmha.so` and `include/fmha.h`.
//!
//! Items have their C names, and their comments become the header's. Programs built against any
//! earlier header must keep working, so:
//!
//! - No function, constant or field is ever removed, moved or given another meaning.
//! - A struct that begins with `size` grows at its end, with no padding, by fields for which zero
//!   means what happened before. The other structs never change.
//! - Enumerations come in as integers, since a Rust enum with an unknown value is undefined.
//! - Whatever can fail runs inside `guard`, which turns errors and panics into a status.
//!
//! # Safety
//! Every function has the same contract. A host pointer is null, or valid for its type and for the
//! `size` or count that goes with it. A handle is null or not yet destroyed. Streams and device
//! memory are as the raw call of `fmha` that the function wraps requires.

#![allow(non_camel_case_types, reason = "items have their C names")]
#![allow(clippy::missing_safety_doc, reason = "the contract is stated once, above")]

#[cfg(panic = "abort")]
compile_error!("the C library reports a panic as a status, which needs `panic = \"unwind\"`");

mod appender;
mod arguments;
mod buffer;
mod choices;
mod copier;
mod device;
mod growable;
mod merger;
mod optional;
mod plan;
mod problem;
mod scores;
mod sizes;
mod status;

pub use appender::*;
pub use buffer::*;
pub use choices::*;
pub use copier::*;
pub use device::*;
pub use merger::*;
pub use optional::*;
pub use plan::*;
pub use problem::*;
pub use scores::*;
pub use sizes::*;
pub use status::*;

/// The version of the library that is loaded, such as "0.1.0". The string is never freed.
#[unsafe(no_mangle)]
pub extern "C" fn fmha_version() -> *const std::ffi::c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
