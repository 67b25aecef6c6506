//! The device interface under `fmha`, and the CUDA driver behind it.
//!
//! This crate is a part of `fmha` and changes with it. Depend on `fmha` instead.

mod cuda;
mod error;
mod interface;
mod tensor_map;

pub use cuda::Cuda;
pub use error::{DriverError, OpenError, Result};
pub use interface::{DeviceInfo, DevicePtr, Driver, Graph, Kernel, Launch, Pdl, Stream};
pub use tensor_map::{Swizzle, TensorMap, TensorMapSpec};
