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
