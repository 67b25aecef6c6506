//! The arguments of a run, as borrowed buffers.

use super::Pointers;
use crate::problem::{Operand, Operands};
use crate::{Device, Result, View, ViewMut};

/// The tensors of one [`Plan::run`](crate::Plan::run).
///
/// Each argument is a reference to a [`Buffer`](crate::Buffer), a [`View`] of part of one or, with
/// the feature `cust`, a reference to a `DeviceBuffer` or `DeviceSlice`. It may be longer than
/// [`Problem::sizes`](crate::Problem::sizes) asks. Inputs may share a buffer.
#[derive(Debug)]
#[must_use]
pub struct Tensors<'a> {
    q: View<'a>,
    k: View<'a>,
    v: View<'a>,
    out: ViewMut<'a>,
    lse: Option<ViewMut<'a>>,
    kv_lens: Option<View<'a>>,
    page_table: Option<View<'a>>,
    sinks: Option<View<'a>>,
    alibi_slopes: Option<View<'a>>,
}

impl<'a> Tensors<'a> {
    /// The four tensors that every run has, all of the problem's type.
    pub fn new(
        q: impl Into<View<'a>>,
        k: impl Into<View<'a>>,
        v: impl Into<View<'a>>,
        out: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self {
            q: q.into(),
            k: k.into(),
            v: v.into(),
            out: out.into(),
            lse: None,
            kv_lens: None,
            page_table: None,
            sinks: None,
            alibi_slopes: None,
        }
    }

    /// Asks for each row's natural log-sum-exp, as f32 in the order of the problem's
    /// [`Layout`](crate::Layout).
    pub fn lse(self, lse: impl Into<ViewMut<'a>>) -> Self {
        Self { lse: Some(lse.into()), ..self }
    }

    /// Gives the number of keys in each sequence, as i32. It counts the keys of the query tokens
    /// too, which are already in the cache.
    pub fn kv_lens(self, kv_lens: impl Into<View<'a>>) -> Self {
        Self { kv_lens: Some(kv_lens.into()), ..self }
    }

    /// Gives the i32 page ids of a paged cache, a row for each sequence.
    pub fn page_table(self, page_table: impl Into<View<'a>>) -> Self {
        Self { page_table: Some(page_table.into()), ..self }
    }

    /// Gives the f32 sinks that the problem declares.
    pub fn sinks(self, sinks: impl Into<View<'a>>) -> Self {
        Self { sinks: Some(sinks.into()), ..self }
    }

    /// Gives the f32 ALiBi slopes that the problem declares.
    pub fn alibi_slopes(self, alibi_slopes: impl Into<View<'a>>) -> Self {
        Self { alibi_slopes: Some(alibi_slopes.into()), ..self }
    }

    /// Checks what an address alone cannot show: each tensor's type, size and device.
    pub(super) fn pointers(&self, device: &Device, operands: &Operands) -> Result<Pointers> {
        let address = |operand: &Operand, view: Option<&View<'_>>| -> Result<u64> {
            let Some(view) = view else { return Ok(0) };
            operand.check_given(view.kind, view.len)?;
            // Other bindings allocate nothing for an empty buffer, so it has no device.
            if view.address != 0 {
                device.check_owns(operand.name, view.origin)?;
            }
            Ok(view.address)
        };
        Ok(Pointers {
            q: address(&operands.q, Some(&self.q))?,
            k: address(&operands.k, Some(&self.k))?,
            v: address(&operands.v, Some(&self.v))?,
            out: address(&operands.out, Some(&self.out.0))?,
            lse: address(&operands.lse, self.lse.as_ref().map(|lse| &lse.0))?,
            kv_lens: address(&operands.kv_lens, self.kv_lens.as_ref())?,
            page_table: address(&operands.page_table, self.page_table.as_ref())?,
            sinks: address(&operands.sinks, self.sinks.as_ref())?,
            alibi_slopes: address(&operands.alibi_slopes, self.alibi_slopes.as_ref())?,
            ..Pointers::default()
        })
    }
}
