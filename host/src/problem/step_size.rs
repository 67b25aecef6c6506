//! Steps that are smaller than their plan.

use std::borrow::Cow;

use super::{Cache, Checked, Problem, Role};
use crate::{Error, Result};

/// The extents of one run, where they are less than those of its [`Problem`]. `None` is the problem's own.
///
/// Its tensors then need only be as large as a problem with these extents asks. The safe runs work out all but
/// the table's width from their buffers. A captured run keeps the extents that it had.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepSize {
    /// Sequences.
    pub batch: Option<usize>,
    /// The tokens of packed queries.
    pub packed_queries: Option<usize>,
    /// The tokens of a packed cache.
    pub packed_keys: Option<usize>,
    /// The entries in a row of a page table, or in the whole of a CSR one.
    pub table_width: Option<usize>,
}

impl StepSize {
    /// What tensors with these numbers of elements say. Of those that share an extent the longest counts, so
    /// that one which is too short is refused, and never cuts the step short.
    pub(crate) fn of_buffers(problem: &Checked, len: impl Fn(Role) -> Option<usize>) -> Self {
        let Checked { shape, strides, cache, .. } = problem;
        let extent = |planned: usize, counts: &[Option<usize>]| {
            counts.iter().flatten().copied().max().filter(|&count| count < planned)
        };
        let along = |role, stride: usize| {
            len(role).map(|len| if stride == 0 { 0 } else { len.div_ceil(stride) })
        };
        let mut size = Self::default();
        if problem.is_sage() || problem.is_empty() {
            return size;
        }
        match shape.packed_queries {
            Some(tokens) => {
                let counts = [along(Role::Q, strides.q.token), along(Role::Out, strides.out.token)];
                size.packed_queries = extent(tokens, &counts).filter(|_| strides.out.token > 0);
                size.batch = Self::batch_of_lengths(problem, &len);
            }
            None => {
                let counts = [along(Role::Q, strides.q.outer), along(Role::Out, strides.out.outer)];
                size.batch = extent(shape.batch, &counts).filter(|_| strides.out.outer > 0);
            }
        }
        match *cache {
            Cache::Packed { tokens } if strides.k.token > 0 => {
                let values = strides.v_rows().and_then(|v| along(Role::V, v.token));
                size.packed_keys = extent(tokens, &[along(Role::K, strides.k.token), values]);
            }
            Cache::Csr { entries, .. } => {
                size.table_width = extent(entries, &[len(Role::PageTable)])
            }
            _ => {}
        }
        size
    }

    /// The most sequences that any tensor of lengths or offsets has, if that is fewer than were planned.
    pub(crate) fn batch_of_lengths(
        problem: &Checked,
        len: impl Fn(Role) -> Option<usize>,
    ) -> Option<usize> {
        let counts = [Role::KvLens, Role::LastPageLens].map(&len);
        let offsets = [Role::CuSeqlensQ, Role::PageOffsets, Role::CuSeqlensK]
            .map(|role| Some(len(role)?.saturating_sub(1)));
        counts
            .into_iter()
            .chain(offsets)
            .flatten()
            .max()
            .filter(|&batch| batch < problem.shape.batch)
    }
}

impl Problem {
    /// The `checked` form of this problem, or of what it is in a smaller step.
    pub(crate) fn in_step<'a>(
        &self,
        checked: &'a Checked,
        size: StepSize,
    ) -> Result<Cow<'a, Checked>> {
        if size == StepSize::default() {
            return Ok(Cow::Borrowed(checked));
        }
        let is_fixed = checked.is_sage();
        let shrink = |argument, planned: Option<&mut usize>, extent| match (planned, extent) {
            (_, None) => Ok(()),
            (None, Some(extent)) => {
                Err(Error::invalid(argument, extent, "unset, as in the problem"))
            }
            (Some(&mut most), Some(extent)) if extent > most || (is_fixed && extent < most) => {
                let allowed = if is_fixed { "with sage exactly" } else { "at most" };
                Err(Error::invalid(
                    argument,
                    extent,
                    format_args!("{allowed} the problem's {most}"),
                ))
            }
            (Some(planned), Some(extent)) => {
                *planned = extent;
                Ok(())
            }
        };
        let mut step = self.clone().with_q_len(self.q_len());
        shrink("batch", Some(&mut step.shape.batch), size.batch)?;
        shrink("packed_queries", step.shape.packed_queries.as_mut(), size.packed_queries)?;
        let (tokens, width) = match &mut step.kv.cache {
            Cache::Dense { .. } | Cache::Slots { .. } => (None, None),
            Cache::Paged { table_width: width, .. } | Cache::Csr { entries: width, .. } => {
                (None, Some(width))
            }
            Cache::Packed { tokens } => (Some(tokens), None),
        };
        shrink("packed_keys", tokens, size.packed_keys)?;
        shrink("table_width", width, size.table_width)?;
        let max_kv_len = self.max_kv_len().min(step.kv.cache.max_len());
        Checked::new(&step.with_max_kv_len(max_kv_len)).map(Cow::Owned)
    }
}
