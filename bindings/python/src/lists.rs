//! The lists of keys, or of compressed entries, that queries read.

use fmha::ListLens;
use pyo3::prelude::*;

use crate::error::Result;
use crate::gpu::Gpu;
use crate::tensor::{Axis, Tensor, rank};

/// The lists of one pool, and their lengths.
pub(crate) struct Lists<'py> {
    pub(crate) entries: Option<Tensor<'py>>,
    pub(crate) lens: Option<Tensor<'py>>,
    pub(crate) lens_shape: Option<ListLens>,
}

impl<'py> Lists<'py> {
    /// Each tensor comes with its name. `queries` are the axes that come before a query's heads.
    pub(crate) fn read(
        gpu: &Gpu,
        [entries, lens]: [(&'static str, &Option<Bound<'py, PyAny>>); 2],
        queries: &[Axis],
    ) -> Result<Self> {
        if entries.1.is_none() && lens.1.is_none() {
            return Ok(Self { entries: None, lens: None, lens_shape: None });
        }
        let is_per_sequence =
            queries.len() == 2 && lens.1.as_ref().is_some_and(|lens| rank(lens) == 1);
        let (shape, axes) = match is_per_sequence {
            true => (ListLens::PerSequence, &queries[..1]),
            false => (ListLens::PerQuery, queries),
        };
        Ok(Self {
            entries: Tensor::read_integers(
                gpu,
                entries.0,
                entries.1,
                &[queries, &[("count", None)]].concat(),
            )?,
            lens: Tensor::read_integers(gpu, lens.0, lens.1, axes)?,
            lens_shape: lens.1.as_ref().map(|_| shape),
        })
    }

    /// The entries in each.
    pub(crate) fn count(&self) -> Option<usize> {
        self.entries.as_ref().map(|lists| lists.shape[3])
    }
}
