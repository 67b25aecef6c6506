//! What a driver call can fail with.

/// The result of a driver call.
pub type Result<T> = std::result::Result<T, DriverError>;

/// Why a driver call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum DriverError {
    /// The device has too little free memory.
    #[error("out of device memory: {bytes} bytes were asked for")]
    OutOfMemory {
        /// The size of the allocation.
        bytes: usize,
    },
    /// The driver refused a call.
    #[error("{call} failed: {message}")]
    Call {
        /// The name of the driver function.
        call: &'static str,
        /// The driver's own account.
        message: String,
    },
    /// The emulator caught a kernel doing something wrong.
    #[error("kernel fault: {0}")]
    Fault(String),
}

/// Why a GPU could not be opened.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OpenError {
    /// The driver library is missing, or would not start.
    #[error("no usable CUDA driver: {0}")]
    NoDriver(String),
    /// The driver serves only this CUDA version, as 1000 * major + 10 * minor.
    #[error("the CUDA driver is too old: it serves version {0}")]
    OldDriver(u32),
    /// There is no GPU with this ordinal.
    #[error("there is no CUDA device {ordinal}: the driver sees {count}")]
    NoDevice {
        /// The ordinal asked for.
        ordinal: usize,
        /// How many GPUs there are.
        count: usize,
    },
    /// The driver refused a call.
    #[error(transparent)]
    Driver(#[from] DriverError),
}
