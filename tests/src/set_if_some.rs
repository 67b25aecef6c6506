//! Builders, for settings that may be absent.

/// Any builder.
pub trait SetIfSome: Sized {
    /// Calls `setter` if there is a value.
    fn set<T>(self, value: Option<T>, setter: impl FnOnce(Self, T) -> Self) -> Self {
        match value {
            Some(value) => setter(self, value),
            None => self,
        }
    }
}

impl SetIfSome for fmha::Append<'_> {}
impl SetIfSome for fmha::Compressed {}
impl SetIfSome for fmha::Copies<'_> {}
impl SetIfSome for fmha::Problem {}
impl SetIfSome for fmha::Tensors<'_> {}
impl SetIfSome for fmha::reference::Inputs<'_> {}
