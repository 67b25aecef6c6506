//! Everything that can go wrong, as one type.

use std::fmt::Display;

use fmha_abi::{Chip, ChipSpec};
use fmha_driver::{DriverError, OpenError};

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What to ask of a driver before the GPU is known: as little as any chip does.
const LEAST_DEMANDING: Chip = Chip::Sm90;

/// Why a call failed. The message says what was given and what is needed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is wrong on any device.
    #[error("{argument} is {value}, but must be {allowed}")]
    #[non_exhaustive]
    InvalidArgument {
        /// The argument's name.
        argument: &'static str,
        /// What was given.
        value: String,
        /// What is allowed.
        allowed: String,
    },
    /// The problem is valid, but no kernel for this device computes it.
    #[error("{argument} is {value}, but the kernels for this device support {allowed}")]
    #[non_exhaustive]
    Unsupported {
        /// The argument's name.
        argument: &'static str,
        /// What was given.
        value: String,
        /// What is supported.
        allowed: String,
    },
    /// A tensor or the workspace is smaller than the problem needs.
    #[error("{argument} holds {bytes} bytes, but must hold at least {needed}")]
    #[non_exhaustive]
    TooSmall {
        /// The argument's name.
        argument: &'static str,
        /// Its size.
        bytes: usize,
        /// The size needed, in bytes.
        needed: usize,
    },
    /// A buffer, stream or workspace comes from another device or context.
    #[error("{argument} belongs to another device or context")]
    #[non_exhaustive]
    WrongDevice {
        /// The argument's name.
        argument: &'static str,
    },
    /// [`Plan::check`](crate::Plan::check) found a length outside the plan's bounds.
    #[error("kv_lens[{sequence}] is {value}, but must be from 0 to {max}")]
    #[non_exhaustive]
    BadLength {
        /// The index of the sequence in the batch.
        sequence: usize,
        /// Its length.
        value: i32,
        /// The most keys that one sequence may have.
        max: usize,
    },
    /// [`Plan::check`](crate::Plan::check) found a bad offset, or a bad entry of `left_padding`,
    /// `last_page_lens` or a CSR page table.
    #[error("{argument}[{entry}] is {value}, but must be {allowed}")]
    #[non_exhaustive]
    BadOffset {
        /// The tensor's name.
        argument: &'static str,
        /// The index of the entry.
        entry: usize,
        /// What it holds.
        value: i32,
        /// What is allowed.
        allowed: String,
    },
    /// [`Plan::check`](crate::Plan::check) found a page id outside the pool.
    #[error("{argument}[{sequence}][{entry}] is {value}, but the pool has {pages} pages")]
    #[non_exhaustive]
    BadPage {
        /// The table: `page_table` or `compressed_page_table`.
        argument: &'static str,
        /// The index of the sequence in the batch.
        sequence: usize,
        /// The index of the entry in its row.
        entry: usize,
        /// The page id.
        value: i32,
        /// The pages in the pool.
        pages: usize,
    },
    /// The CUDA driver is not installed, or would not start.
    #[error("no usable CUDA driver ({reason}); fmha needs {}", driver_for(LEAST_DEMANDING))]
    #[non_exhaustive]
    NoDriver {
        /// The system's own account.
        reason: String,
    },
    /// The CUDA driver is too old for the kernels. Blackwell's need a newer one than Hopper's.
    #[error("the driver serves CUDA {}.{}; fmha needs {needed}", version.0, version.1)]
    #[non_exhaustive]
    OldDriver {
        /// The major and minor CUDA version that it serves.
        version: (u32, u32),
        /// The drivers that would do.
        needed: String,
    },
    /// There is no GPU with this ordinal.
    #[error("there is no CUDA device {ordinal}: the driver sees {count}")]
    #[non_exhaustive]
    NoDevice {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// There are no kernels for this kind of GPU.
    #[error("{name} has compute capability {}.{}; fmha needs {needed}", capability.0, capability.1)]
    #[non_exhaustive]
    UnsupportedGpu {
        /// The product name.
        name: String,
        /// Its major and minor compute capability.
        capability: (u32, u32),
        /// The capabilities that have kernels.
        needed: String,
    },
    /// Memory ran out.
    #[error("out of memory: {bytes} bytes were asked for")]
    #[non_exhaustive]
    OutOfMemory {
        /// The size of the allocation.
        bytes: usize,
    },
    /// The driver refused a call.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Driver {
        /// The name of the driver function.
        call: &'static str,
        /// The driver's own account.
        message: String,
    },
    /// The emulator caught a kernel doing something wrong.
    #[error("kernel fault: {message}")]
    #[non_exhaustive]
    KernelFault {
        /// What happened, and where.
        message: String,
    },
}

impl Error {
    #[cold]
    pub(crate) fn invalid(
        argument: &'static str,
        value: impl Display,
        allowed: impl Display,
    ) -> Self {
        Self::InvalidArgument { argument, value: value.to_string(), allowed: allowed.to_string() }
    }

    #[cold]
    pub(crate) fn unsupported(
        argument: &'static str,
        value: impl Display,
        allowed: impl Display,
    ) -> Self {
        Self::Unsupported { argument, value: value.to_string(), allowed: allowed.to_string() }
    }

    #[cold]
    pub(crate) fn old_driver(version: (u32, u32), chip: Chip) -> Self {
        Self::OldDriver { version, needed: driver_for(chip) }
    }
}

fn driver_for(chip: Chip) -> String {
    let ChipSpec { first_cuda: (major, minor), first_driver: driver, .. } = ChipSpec::of(chip);
    format!("NVIDIA driver {driver} (CUDA {major}.{minor}) or later")
}

#[doc(hidden)]
impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        match error {
            DriverError::OutOfMemory { bytes } => Self::OutOfMemory { bytes },
            DriverError::Call { call, message } => Self::Driver { call, message },
            DriverError::Fault(message) => Self::KernelFault { message },
        }
    }
}

#[doc(hidden)]
impl From<OpenError> for Error {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::NoDriver(reason) => Self::NoDriver { reason },
            OpenError::OldDriver(version) => {
                Self::old_driver(cuda_version(version), LEAST_DEMANDING)
            }
            OpenError::NoDevice { ordinal, count } => Self::NoDevice { ordinal, count },
            OpenError::Driver(error) => error.into(),
        }
    }
}

/// Splits the driver's `1000 * major + 10 * minor`.
pub(crate) fn cuda_version(encoded: u32) -> (u32, u32) {
    (encoded / 1000, encoded % 1000 / 10)
}
