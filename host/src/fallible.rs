//! Host memory whose size a caller chose.

use crate::{Error, Result};

/// `vec![value; len]`, with an error in place of an abort when the host has too little memory.
pub(crate) fn try_filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut vec = Vec::new();
    vec.try_reserve_exact(len)
        .map_err(|_| Error::OutOfMemory { bytes: len.saturating_mul(size_of::<T>()) })?;
    vec.resize(len, value);
    Ok(vec)
}
