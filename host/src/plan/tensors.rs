//! The arguments of a run, as borrowed buffers.

use super::Pointers;
use crate::problem::{Checked, Operands, Role, with_tensors};
use crate::{Device, Result, StepIndex, StepSize, View, ViewMut};

/// The tensors of one [`Plan::run`](crate::Plan::run).
///
/// Each argument is a reference to a [`Buffer`](crate::Buffer), a [`View`] of part of one or, with
/// the feature `cust` or `cudarc`, a reference to that crate's device memory. It may be longer than
/// [`Problem::sizes`](crate::Problem::sizes) asks. Inputs may share a buffer.
///
/// Buffers may also be sized for a [smaller step](StepSize) than the plan's. Q and the output then say how
/// many sequences or packed tokens it has, and the lengths and offsets how many packed sequences.
#[derive(Debug)]
#[must_use]
pub struct Tensors<'a> {
    /// By role. Outputs came as a [`ViewMut`], whose exclusive borrow lasts for `'a`.
    views: [Option<View<'a>>; Role::COUNT],
    table_width: Option<usize>,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $role:ident $name:ident: $use:tt;)*) => {
        $(setters!($use => $(#[$doc])* $role $name);)*
    };
    (new => $($rest:tt)*) => {};
    (output => $(#[$doc:meta])* $role:ident $name:ident) => {
        $(#[$doc])*
        pub fn $name(self, $name: impl Into<ViewMut<'a>>) -> Self {
            self.with(Role::$role, $name.into().0)
        }
    };
    ($slice:tt => $(#[$doc:meta])* $role:ident $name:ident) => {
        $(#[$doc])*
        pub fn $name(self, $name: impl Into<View<'a>>) -> Self {
            self.with(Role::$role, $name.into())
        }
    };
}

impl<'a> Tensors<'a> {
    /// Q, K, V and the output, of the problem's types.
    pub fn new(
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self::without_v(q, k, out).with(Role::V, v.into())
    }

    /// Q, K and the output, for a problem whose
    /// [values are in its keys](crate::Problem::with_values_in_keys).
    pub fn without_v(
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self { views: [None; Role::COUNT], table_width: None }
            .with(Role::Q, q.into())
            .with(Role::K, k.into())
            .with(Role::Out, out.into().0)
    }

    with_tensors!(setters);

    /// Says that the rows of this run's `page_table` have fewer entries than the plan's.
    pub fn table_width(self, table_width: usize) -> Self {
        Self { table_width: Some(table_width), ..self }
    }

    /// Gives the offsets, lengths and pages of a [`Step`](crate::Step).
    pub fn step(self, index: StepIndex<'a>) -> Self {
        self.cu_seqlens_q(index.cu_seqlens_q)
            .kv_lens(index.kv_lens)
            .page_offsets(index.page_offsets)
            .page_table(index.page_table)
    }

    pub(super) fn step_size(&self, problem: &Checked) -> StepSize {
        let size = StepSize::of_buffers(problem, |role| Some(self.views[role as usize]?.len));
        StepSize { table_width: self.table_width.or(size.table_width), ..size }
    }

    fn with(mut self, role: Role, view: View<'a>) -> Self {
        self.views[role as usize] = Some(view);
        self
    }

    pub(super) fn views(&self) -> impl Iterator<Item = View<'a>> + Clone {
        self.views.iter().flatten().copied()
    }

    /// Checks what an address alone cannot show: each tensor's type, size and device.
    pub(super) fn pointers(&self, device: &Device, operands: &Operands) -> Result<Pointers> {
        let mut pointers = Pointers::default();
        for role in Role::ALL {
            if let Some(view) = &self.views[role as usize] {
                *pointers.address_mut(role) = view.checked_address(device, &operands[role])?;
            }
        }
        Ok(pointers)
    }
}
