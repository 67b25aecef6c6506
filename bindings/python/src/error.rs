//! Failures, as the exceptions that Python callers expect.

use std::fmt::Display;

use pyo3::PyErr;
use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// An exception that `?` makes from either Python's errors or the library's.
pub(crate) struct Error(PyErr);

impl Error {
    pub(crate) fn wrong_type(message: impl Display) -> Self {
        Self(PyTypeError::new_err(message.to_string()))
    }

    pub(crate) fn wrong_value(message: impl Display) -> Self {
        Self(PyValueError::new_err(message.to_string()))
    }
}

impl From<fmha::Error> for Error {
    fn from(error: fmha::Error) -> Self {
        match error {
            fmha::Error::InvalidArgument { .. } | fmha::Error::Unsupported { .. } => {
                Self::wrong_value(error)
            }
            _ => Self(PyRuntimeError::new_err(error.to_string())),
        }
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        error.0
    }
}
