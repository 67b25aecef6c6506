//! The reference's tensors, as the caller gives them.

use bytemuck::Pod;

use super::Elements;
use crate::element::Kind;
use crate::problem::{Checked, Role, with_tensors};
use crate::{DType, Element, Result};

/// The host slices that [`attention`](super::attention) reads. Each is laid out as its counterpart
/// in [`Tensors`](crate::Tensors).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Inputs<'a> {
    /// By role, and not yet compared with what a problem asks.
    sources: [Option<(Kind, &'a [u8])>; Role::COUNT],
}

impl Default for Inputs<'_> {
    fn default() -> Self {
        Self { sources: [None; Role::COUNT] }
    }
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
        Self::default().with(Role::Q, q).with(Role::K, k)
    }

    with_tensors!(setters);

    fn with<T: Element>(mut self, role: Role, elements: &'a [T]) -> Self {
        self.sources[role as usize] = Some((T::KIND, bytemuck::cast_slice(elements)));
        self
    }

    pub(crate) fn check_lengths(&self, problem: &Checked) -> Result<()> {
        let has = |role| self.sources[role as usize].is_some_and(|(_, bytes)| !bytes.is_empty());
        problem.check_lengths(has(Role::KvLens), has(Role::LastPageLens))
    }

    /// One tensor, if it is what the problem asks. An absent one is empty. `T` is a byte, or the
    /// size of its elements.
    pub(crate) fn checked<T: Pod>(&self, problem: &Checked, role: Role) -> Result<&'a [T]> {
        let operand = problem.operand(role);
        match self.sources[role as usize] {
            Some((kind, bytes)) => {
                operand.check_given(kind, bytes.len() / kind.bytes())?;
                Ok(bytemuck::cast_slice(bytes))
            }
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
