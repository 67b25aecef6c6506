//! The reference's tensors, as the caller gives them.

use bytemuck::Pod;

use super::Elements;
use crate::element::Kind;
use crate::problem::{Checked, Operand, Role, with_tensors};
use crate::{DType, Element, Result};

/// The host slices that [`attention`](super::attention) reads. Each is laid out as its counterpart
/// in [`Tensors`](crate::Tensors).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Inputs<'a> {
    /// By role.
    sources: [Option<Source<'a>>; Role::COUNT],
}

macro_rules! setters {
    ($($(#[$doc:meta])* $role:ident $name:ident: $use:tt;)*) => {
        $(setters!($use => $(#[$doc])* $role $name);)*
    };
    ([$element:ty] => $(#[$doc:meta])* $role:ident $name:ident) => {
        $(#[$doc])*
        pub fn $name(self, $name: &'a [$element]) -> Self {
            self.with(Role::$role, $name)
        }
    };
    ($new_or_output:ident => $($rest:tt)*) => {};
}

impl<'a> Inputs<'a> {
    /// Q, K and V, of the problem's types.
    pub fn new(q: &'a [impl Element], k: &'a [impl Element], v: &'a [impl Element]) -> Self {
        Self::without_v(q, k).with(Role::V, v)
    }

    /// Q and K, for a problem whose values are in its keys.
    pub fn without_v(q: &'a [impl Element], k: &'a [impl Element]) -> Self {
        Self { sources: [None; Role::COUNT] }.with(Role::Q, q).with(Role::K, k)
    }

    with_tensors!(setters);

    fn with(mut self, role: Role, elements: &'a [impl Element]) -> Self {
        self.sources[role as usize] = Some(Source::new(elements));
        self
    }

    /// One tensor, if it is what the problem asks. An absent one is empty.
    pub(super) fn checked<T: Pod>(&self, problem: &Checked, role: Role) -> Result<&'a [T]> {
        let operand = problem.operand(role);
        match self.sources[role as usize] {
            Some(source) => source.checked(&operand),
            None => operand.check_presence(false).map(|()| &[][..]),
        }
    }

    /// The same for a tensor that the problem gives the type `dtype`.
    pub(super) fn elements(
        &self,
        problem: &Checked,
        role: Role,
        dtype: DType,
    ) -> Result<Elements<'a>> {
        Ok(Elements::new(dtype, self.checked(problem, role)?))
    }
}

/// A host slice of any element type, not yet compared with the problem's.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Source<'a> {
    kind: Kind,
    bytes: &'a [u8],
}

impl<'a> Source<'a> {
    pub(crate) fn new<T: Element>(elements: &'a [T]) -> Self {
        Self { kind: T::KIND, bytes: bytemuck::cast_slice(elements) }
    }

    /// The elements, if type and size are what `operand` asks. `T` is a byte, or as wide as that type.
    pub(crate) fn checked<T: Pod>(self, operand: &Operand) -> Result<&'a [T]> {
        operand.check_given(self.kind, self.bytes.len() / self.kind.bytes())?;
        Ok(bytemuck::cast_slice(self.bytes))
    }
}
