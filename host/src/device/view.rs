//! Borrowed device memory, whoever owns it.

use std::marker::PhantomData;

use super::Origin;
#[cfg(feature = "cudarc")]
use crate::cudarc_adapter::Tracking;
use crate::element::Kind;
use crate::problem::Operand;
use crate::{Buffer, Device, Element, Result};

/// Device memory that a run reads. A reference to any supported buffer converts into one.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct View<'a> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) kind: Kind,
    pub(crate) origin: Origin,
    #[cfg(feature = "cudarc")]
    pub(crate) tracking: Tracking<'a>,
    borrow: PhantomData<&'a ()>,
}

/// Device memory that a run writes. A mutable reference to any supported buffer converts into one.
#[derive(Debug)]
#[must_use]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl View<'_> {
    /// The caller ties the view's lifetime to the memory's owner.
    pub(crate) fn new<T: Element>(address: u64, len: usize, origin: Origin) -> Self {
        Self {
            address,
            len,
            kind: T::KIND,
            origin,
            #[cfg(feature = "cudarc")]
            tracking: Tracking::Off,
            borrow: PhantomData,
        }
    }

    /// Skips the first `elements`, as for K and V in a stacked QKV tensor. Skipping past the end
    /// leaves an empty view, which a run refuses as too small.
    pub fn offset(self, elements: usize) -> Self {
        let skipped = elements.min(self.len);
        let address = self.address + (skipped * self.kind.bytes()) as u64;
        Self { address, len: self.len - skipped, ..self }
    }

    /// Keeps at most the first `elements`, as for a step's part of a buffer that is sized for the largest.
    pub fn take(self, elements: usize) -> Self {
        Self { len: self.len.min(elements), ..self }
    }

    /// The address, if type, size and device are what `operand` asks.
    pub(crate) fn checked_address(&self, device: &Device, operand: &Operand) -> Result<u64> {
        operand.check_given(self.kind, self.len)?;
        #[cfg(feature = "cudarc")]
        self.tracking.check()?;
        // Other bindings allocate nothing for an empty buffer, so it has no device.
        if self.address != 0 {
            device.check_owns(operand.name, self.origin)?;
        }
        Ok(self.address)
    }
}

impl ViewMut<'_> {
    /// Skips the first `elements`, like [`View::offset`].
    pub fn offset(self, elements: usize) -> Self {
        Self(self.0.offset(elements))
    }

    /// Keeps at most the first `elements`, like [`View::take`].
    pub fn take(self, elements: usize) -> Self {
        Self(self.0.take(elements))
    }
}

impl<'a, T: Element> From<&'a Buffer<T>> for View<'a> {
    fn from(buffer: &'a Buffer<T>) -> Self {
        buffer.view()
    }
}

impl<'a, T: Element> From<&'a mut Buffer<T>> for ViewMut<'a> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        buffer.view_mut()
    }
}
