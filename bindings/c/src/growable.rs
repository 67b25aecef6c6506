//! Structs that begin with their own size, so that the caller's may be older or newer than ours.

use std::{mem, ptr, slice};

use crate::arguments::non_null;
use crate::fmha_status::FMHA_ERROR_UNSUPPORTED;
use crate::status::{Failure, Result};

/// Far above any real struct, so that a `size` that was never set is not read through.
const MAX_SIZE: usize = 4096;

/// # Safety
/// The type is `repr(C)`, begins with a `usize`, has no padding, and is valid with any bits.
pub(crate) unsafe trait Growable: Copy {
    /// Every field at its default, with `size` set.
    fn empty() -> Self {
        // SAFETY: any bits are valid, and the first field is a `usize`.
        unsafe {
            let mut value: Self = mem::zeroed();
            (&raw mut value).cast::<usize>().write(size_of::<Self>());
            value
        }
    }

    /// Copies the caller's struct. Fields that it lacks are zero, and any that we lack must be.
    ///
    /// # Safety
    /// `theirs` is null, or readable for as many bytes as its `size` says.
    unsafe fn read(name: &str, theirs: *const Self) -> Result<Self> {
        // SAFETY: the caller's promise.
        let bytes = unsafe { slice::from_raw_parts(theirs.cast(), declared_size(name, theirs)?) };
        let (known, unknown): (&[u8], _) = bytes.split_at(bytes.len().min(size_of::<Self>()));
        if let Some(index) = unknown.iter().position(|&byte| byte != 0) {
            let (offset, version) = (known.len() + index, env!("CARGO_PKG_VERSION"));
            let message =
                format!("{name} sets a field at byte {offset}, which fmha {version} does not know");
            return Err(Failure { status: FMHA_ERROR_UNSUPPORTED, message });
        }
        let mut ours = Self::empty();
        // SAFETY: `known` is no larger than `ours`, for which any bits are valid.
        unsafe { ptr::copy_nonoverlapping(known.as_ptr(), (&raw mut ours).cast(), known.len()) };
        Ok(ours)
    }

    /// Fills the caller's struct, all but its `size`. Fields that we lack become zero.
    ///
    /// # Safety
    /// `theirs` is null, or writable for as many bytes as its `size` says.
    unsafe fn write(self, name: &str, theirs: *mut Self) -> Result<()> {
        // SAFETY: the caller's promise. The copy stays inside both structs, and each has a `size`.
        unsafe {
            let size = declared_size(name, theirs)?;
            let bytes = theirs.cast::<u8>();
            bytes.write_bytes(0, size);
            bytes.copy_from_nonoverlapping((&raw const self).cast(), size.min(size_of::<Self>()));
            theirs.cast::<usize>().write(size);
        }
        Ok(())
    }
}

/// # Safety
/// `theirs` is null, or begins with a readable `usize`.
unsafe fn declared_size<T>(name: &str, theirs: *const T) -> Result<usize> {
    // SAFETY: the caller's promise.
    let size = unsafe { non_null(name, theirs)?.cast::<usize>().read() };
    if (1..=MAX_SIZE).contains(&size) && size.is_multiple_of(size_of::<usize>()) {
        return Ok(size);
    }
    Err(Failure::invalid(format_args!("{name}.size"), size, "the sizeof of the struct"))
}
