//! Status codes, the thread's error message, and the guard that stops panics.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fmha::Error;

/// How a call ended. Later versions may add codes: all but `FMHA_OK` are failures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i32)]
pub enum fmha_status {
    /// It succeeded.
    FMHA_OK = 0,
    /// An argument is wrong on any device.
    FMHA_ERROR_INVALID_ARGUMENT = 1,
    /// No kernel for this device computes the problem, or a struct sets a field of a later version.
    FMHA_ERROR_UNSUPPORTED = 2,
    /// The workspace is smaller than the plan needs.
    FMHA_ERROR_TOO_SMALL = 3,
    /// `fmha_plan_check` found a bad length, offset or page id.
    FMHA_ERROR_BAD_INDEX = 4,
    /// The CUDA driver is not installed, or would not start.
    FMHA_ERROR_NO_DRIVER = 5,
    /// The CUDA driver is too old for the kernels.
    FMHA_ERROR_OLD_DRIVER = 6,
    /// There is no GPU with this ordinal.
    FMHA_ERROR_NO_DEVICE = 7,
    /// There are no kernels for this kind of GPU.
    FMHA_ERROR_UNSUPPORTED_GPU = 8,
    /// Memory ran out.
    FMHA_ERROR_OUT_OF_MEMORY = 9,
    /// The driver refused a call.
    FMHA_ERROR_DRIVER = 10,
    /// The emulator caught a kernel doing something wrong, such as reading past a tensor.
    FMHA_ERROR_KERNEL_FAULT = 11,
    /// A bug in fmha.
    FMHA_ERROR_INTERNAL = 12,
}

use fmha_status::*;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// Why this thread's latest failed call failed, or "" if none has. The string lasts until the
/// thread's next failure, or its end.
#[unsafe(no_mangle)]
pub extern "C" fn fmha_last_error() -> *const c_char {
    // A thread's exit handlers may call in after its storage is gone.
    LAST_ERROR.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// What a failed call tells its caller.
#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) status: fmha_status,
    pub(crate) message: String,
}

impl Failure {
    /// Worded as `fmha` words its own.
    #[cold]
    pub(crate) fn invalid(name: impl Display, value: impl Display, allowed: impl Display) -> Self {
        let message = format!("{name} is {value}, but must be {allowed}");
        Self { status: FMHA_ERROR_INVALID_ARGUMENT, message }
    }

    fn from_panic(payload: &(dyn Any + Send)) -> Self {
        let cause = (payload.downcast_ref::<&str>().copied())
            .or_else(|| payload.downcast_ref::<String>().map(String::as_str))
            .unwrap_or("no message");
        Self { status: FMHA_ERROR_INTERNAL, message: format!("fmha panicked: {cause}") }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::InvalidArgument { .. } | Error::WrongDevice { .. } => {
                FMHA_ERROR_INVALID_ARGUMENT
            }
            Error::Unsupported { .. } => FMHA_ERROR_UNSUPPORTED,
            Error::TooSmall { .. } => FMHA_ERROR_TOO_SMALL,
            Error::BadLength { .. } | Error::BadOffset { .. } | Error::BadPage { .. } => {
                FMHA_ERROR_BAD_INDEX
            }
            Error::NoDriver { .. } => FMHA_ERROR_NO_DRIVER,
            Error::OldDriver { .. } => FMHA_ERROR_OLD_DRIVER,
            Error::NoDevice { .. } => FMHA_ERROR_NO_DEVICE,
            Error::UnsupportedGpu { .. } => FMHA_ERROR_UNSUPPORTED_GPU,
            Error::OutOfMemory { .. } => FMHA_ERROR_OUT_OF_MEMORY,
            Error::Driver { .. } => FMHA_ERROR_DRIVER,
            Error::KernelFault { .. } => FMHA_ERROR_KERNEL_FAULT,
            _ => FMHA_ERROR_INTERNAL,
        };
        Self { status, message: error.to_string() }
    }
}

/// Runs the body of an exported function. An error or a panic becomes a status and a message.
pub(crate) fn guard(body: impl FnOnce() -> Result<()>) -> fmha_status {
    // Whatever a panic leaves half done can at worst fail a later call, which is guarded too.
    let failure = match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => return FMHA_OK,
        Ok(Err(failure)) => failure,
        Err(payload) => Failure::from_panic(&*payload),
    };
    let message = CString::new(failure.message.replace('\0', "\\0")).unwrap_or_default();
    let _ = LAST_ERROR.try_with(|last| last.replace(message));
    failure.status
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: the message is a C string, and is copied before the next failure.
        unsafe { CStr::from_ptr(fmha_last_error()) }.to_str().unwrap().to_owned()
    }

    /// A panic that left this function would abort the test.
    extern "C" fn panicking(kind: u32) -> fmha_status {
        guard(|| match kind {
            0 => panic!("plain"),
            1 => panic!("kind\0{kind}"),
            _ => std::panic::panic_any(kind),
        })
    }

    #[test]
    fn a_panic_becomes_a_status_and_a_message() {
        for (kind, cause) in [(0, "plain"), (1, "kind\\01"), (2, "no message")] {
            assert_eq!(panicking(kind), FMHA_ERROR_INTERNAL);
            assert_eq!(last_error(), format!("fmha panicked: {cause}"));
        }
    }

    #[test]
    fn a_message_belongs_to_its_thread_and_outlasts_a_success() {
        guard(|| Err(Failure::invalid("x", 1, 2)));
        assert_eq!(std::thread::spawn(last_error).join().unwrap(), "");
        assert_eq!(guard(|| Ok(())), FMHA_OK);
        assert_eq!(last_error(), "x is 1, but must be 2");
    }
}
