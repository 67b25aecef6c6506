//! Builders, for settings that may be absent.

/// A builder of this crate.
pub trait SetIfSome: Sized {
    /// Calls `setter` if there is a value.
    fn set<T>(self, value: Option<T>, setter: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => setter(self, value),
            None => self,
        }
    }
}

impl SetIfSome for crate::Append<'_> {}
impl SetIfSome for crate::Compressed {}
impl SetIfSome for crate::Problem {}
impl SetIfSome for crate::Tensors<'_> {}
impl SetIfSome for crate::reference::Inputs<'_> {}
