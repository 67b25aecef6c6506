//! The arguments of a run, as borrowed buffers.

use super::Pointers;
use crate::problem::{Operands, Role};
use crate::{Device, Result, View, ViewMut};

/// The tensors of one [`Plan::run`](crate::Plan::run).
///
/// Each argument is a reference to a [`Buffer`](crate::Buffer), a [`View`] of part of one or, with
/// the feature `cust` or `cudarc`, a reference to that crate's device memory. It may be longer than
/// [`Problem::sizes`](crate::Problem::sizes) asks. Inputs may share a buffer.
#[derive(Debug)]
#[must_use]
pub struct Tensors<'a> {
    /// By role. Outputs came as a [`ViewMut`], whose exclusive borrow lasts for `'a`.
    views: [Option<View<'a>>; Role::COUNT],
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
        Self { views: [None; Role::COUNT] }
            .with(Role::Q, q.into())
            .with(Role::K, k.into())
            .with(Role::Out, out.into().0)
    }

    /// Asks for each row's natural log-sum-exp, as f32 in the order of the problem's
    /// [`Layout`](crate::Layout).
    pub fn lse(self, lse: impl Into<ViewMut<'a>>) -> Self {
        self.with(Role::Lse, lse.into().0)
    }

    /// Asks for each row's largest visible score, or its sink if that is larger, laid out as the LSE.
    /// A row with neither gives `-inf`.
    pub fn row_max(self, row_max: impl Into<ViewMut<'a>>) -> Self {
        self.with(Role::RowMax, row_max.into().0)
    }

    /// Asks for each row's sum of `exp(score - row_max)`, the sink included, laid out as the LSE. A
    /// row with no key and no sink gives 0.
    pub fn row_sum(self, row_sum: impl Into<ViewMut<'a>>) -> Self {
        self.with(Role::RowSum, row_sum.into().0)
    }

    /// Gives the number of keys in each sequence, as i32. It counts the keys of the query tokens
    /// too, which are already in the cache.
    pub fn kv_lens(self, kv_lens: impl Into<View<'a>>) -> Self {
        self.with(Role::KvLens, kv_lens.into())
    }

    /// Gives the i32 page ids of a paged cache, a row for each sequence.
    pub fn page_table(self, page_table: impl Into<View<'a>>) -> Self {
        self.with(Role::PageTable, page_table.into())
    }

    /// Gives the `batch + 1` i32 offsets of packed queries: sequence `b` has the tokens from entry
    /// `b` up to entry `b + 1`.
    ///
    /// They need not start at 0 nor reach the last token. Output rows that belong to no sequence are
    /// not written, unless the problem has [zeroed padding](crate::Problem::with_zeroed_padding).
    pub fn cu_seqlens_q(self, cu_seqlens_q: impl Into<View<'a>>) -> Self {
        self.with(Role::CuSeqlensQ, cu_seqlens_q.into())
    }

    /// Gives the `batch + 1` i32 offsets of a packed cache, like [`Tensors::cu_seqlens_q`].
    pub fn cu_seqlens_k(self, cu_seqlens_k: impl Into<View<'a>>) -> Self {
        self.with(Role::CuSeqlensK, cu_seqlens_k.into())
    }

    /// Gives the i32 lists of keys that the problem declares, one for each query.
    pub fn indices(self, indices: impl Into<View<'a>>) -> Self {
        self.with(Role::Indices, indices.into())
    }

    /// Gives the entries of the compressed pool that the problem declares, of K's type.
    pub fn compressed_k(self, compressed_k: impl Into<View<'a>>) -> Self {
        self.with(Role::CompressedK, compressed_k.into())
    }

    /// Gives the i32 page ids of a paged compressed pool, a row for each sequence.
    pub fn compressed_page_table(self, compressed_page_table: impl Into<View<'a>>) -> Self {
        self.with(Role::CompressedPageTable, compressed_page_table.into())
    }

    /// Gives the i32 lists of entries that the compressed pool declares, one for each query.
    pub fn compressed_indices(self, compressed_indices: impl Into<View<'a>>) -> Self {
        self.with(Role::CompressedIndices, compressed_indices.into())
    }

    /// Gives the bias that the problem declares.
    pub fn bias(self, bias: impl Into<View<'a>>) -> Self {
        self.with(Role::Bias, bias.into())
    }

    /// Gives the mask that the problem declares, as u32 or i32 words.
    pub fn mask(self, mask: impl Into<View<'a>>) -> Self {
        self.with(Role::Mask, mask.into())
    }

    /// Gives the scale, one finite f32, if the problem declares that runs give it.
    pub fn scale(self, scale: impl Into<View<'a>>) -> Self {
        self.with(Role::Scale, scale.into())
    }

    /// Gives the f32 sinks that the problem declares.
    pub fn sinks(self, sinks: impl Into<View<'a>>) -> Self {
        self.with(Role::Sinks, sinks.into())
    }

    /// Gives the f32 ALiBi slopes that the problem declares.
    pub fn alibi_slopes(self, alibi_slopes: impl Into<View<'a>>) -> Self {
        self.with(Role::AlibiSlopes, alibi_slopes.into())
    }

    /// Gives the f32 factors on Q: those that the problem [declares](crate::Scale), or the
    /// [block scales](crate::Sage) of int8 queries.
    pub fn q_scale(self, q_scale: impl Into<View<'a>>) -> Self {
        self.with(Role::QScale, q_scale.into())
    }

    /// Gives the f32 factors on K, likewise.
    pub fn k_scale(self, k_scale: impl Into<View<'a>>) -> Self {
        self.with(Role::KScale, k_scale.into())
    }

    /// Gives the f32 factors on V, likewise.
    pub fn v_scale(self, v_scale: impl Into<View<'a>>) -> Self {
        self.with(Role::VScale, v_scale.into())
    }

    /// Gives an f32 for each row of int8 queries, laid out as the LSE, that is added to its `q.k`
    /// before the scale. Where K's mean was subtracted before quantising, this is `q . mean`.
    pub fn score_offsets(self, score_offsets: impl Into<View<'a>>) -> Self {
        self.with(Role::ScoreOffsets, score_offsets.into())
    }

    /// Asks for the tiles that [Skip-Softmax](crate::Problem::with_skip_softmax) skipped and saw, as
    /// two u32. A run adds to them, so the caller zeroes them first.
    pub fn skip_counts(self, skip_counts: impl Into<ViewMut<'a>>) -> Self {
        self.with(Role::SkipCounts, skip_counts.into().0)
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
