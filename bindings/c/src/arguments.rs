//! Pointers from C, with null turned into an error that names the argument.

use std::ptr::{self, NonNull};

use crate::status::{Failure, Result};

pub(crate) fn non_null<T>(name: &str, pointer: *const T) -> Result<NonNull<T>> {
    NonNull::new(pointer.cast_mut()).ok_or_else(|| Failure::invalid(name, "null", "given"))
}

/// A device pointer as `fmha` takes it.
pub(crate) fn address<T>(pointer: *const T) -> u64 {
    pointer.addr() as u64
}

/// # Safety
/// `pointer` is null, or a handle that outlives the reference.
pub(crate) unsafe fn borrow<'a, T>(name: &str, pointer: *const T) -> Result<&'a T> {
    // SAFETY: the caller's promise.
    Ok(unsafe { non_null(name, pointer)?.as_ref() })
}

/// # Safety
/// `place` is null or writable.
pub(crate) unsafe fn store<T>(name: &str, place: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { non_null(name, place)?.write(value) };
    Ok(())
}

/// Stores a new handle, or null if `make` fails, so that the caller can always destroy it.
///
/// # Safety
/// `place` is null or writable.
pub(crate) unsafe fn create<T>(
    name: &str,
    place: *mut *mut T,
    make: impl FnOnce() -> Result<T>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        store(name, place, ptr::null_mut())?;
        store(name, place, Box::into_raw(Box::new(make()?)))
    }
}

/// # Safety
/// `handle` is null, or comes from [`create`] and is not used again.
pub(crate) unsafe fn destroy<T>(handle: *mut T) -> Result<()> {
    if !handle.is_null() {
        // SAFETY: the caller's promise.
        drop(unsafe { Box::from_raw(handle) });
    }
    Ok(())
}

/// Where an array begins. An empty one may be null.
pub(crate) fn array<T>(name: &str, start: *const T, len: usize) -> Result<NonNull<[T]>> {
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(Failure::invalid(name, format_args!("{len} long"), "able to fit in memory"));
    }
    let start = if len == 0 { NonNull::dangling() } else { non_null(name, start)? };
    Ok(NonNull::slice_from_raw_parts(start, len))
}
