//! The compressed pool of an attention call.

use fmha::{Cache, Compressed, Pointers, RowFormat};
use pyo3::prelude::*;

use crate::error::Result;
use crate::formats;
use crate::gpu::Gpu;
use crate::lists::Lists;
use crate::memory::Memory;
use crate::options::count;
use crate::tensor::{Axis, Tensor};

/// Read from the fields of `fmha._launch.Call`, which says what each means.
#[derive(FromPyObject)]
pub(crate) struct GivenPool<'py> {
    compressed_k: Bound<'py, PyAny>,
    compressed_page_table: Option<Bound<'py, PyAny>>,
    compressed_indices: Option<Bound<'py, PyAny>>,
    compressed_index_lens: Option<Bound<'py, PyAny>>,
    compressed_slots: bool,
    compress_ratio: i64,
}

/// The same, once its tensors agree with the rest of the call.
pub(crate) struct Pool<'py> {
    k: Tensor<'py>,
    page_table: Option<Tensor<'py>>,
    lists: Lists<'py>,
    names_slots: bool,
    ratio: usize,
}

impl<'py> Pool<'py> {
    /// `keys` is the main cache, and `queries` are the axes that come before a query's heads.
    pub(crate) fn read(
        gpu: &Gpu,
        given: &GivenPool<'py>,
        batch: usize,
        keys: &Tensor<'py>,
        queries: &[Axis],
    ) -> Result<Self> {
        let sequences = ("batch", Some(batch));
        let table_axes = [sequences, ("pages", None)];
        let table = &given.compressed_page_table;
        let page_table = Tensor::read_integers(gpu, "compressed_page_table", table, &table_axes)?;
        let lists = [
            ("compressed_indices", &given.compressed_indices),
            ("compressed_index_lens", &given.compressed_index_lens),
        ];
        let (lists, names_slots) = (Lists::read(gpu, lists, queries)?, given.compressed_slots);

        let outer = if page_table.is_some() || names_slots { ("pages", None) } else { sequences };
        let [.., heads, dim] = keys.shape.map(Some);
        let axes = [outer, ("entries", None), ("heads", heads), ("dim", dim)];
        let k = Tensor::read(gpu, "compressed_k", &given.compressed_k, &[keys.kind], &axes)?;
        Ok(Self {
            k,
            page_table,
            lists,
            names_slots,
            ratio: count("compress_ratio", given.compress_ratio)?,
        })
    }

    pub(crate) fn describe(&self, format: RowFormat) -> Result<Compressed> {
        let [outer, entries, ..] = self.k.shape;
        let cache = match &self.page_table {
            _ if self.names_slots => Cache::slots(outer, entries),
            Some(table) => Cache::paged(outer, entries, table.shape[3]),
            None => Cache::dense(entries),
        };
        let pool =
            Compressed::new(cache, self.ratio).with_strides(formats::strides(&self.k, format)?);
        let pool = self.lists.count().map_or(pool, |count| pool.with_indices(count));
        Ok(self.lists.lens_shape.map_or(pool, |shape| pool.with_index_lens(shape)))
    }

    pub(crate) fn add_pointers(
        &self,
        pointers: &mut Pointers,
        memory: &mut Memory<'_>,
    ) -> Result<()> {
        pointers.compressed_k = memory.address(&self.k)?;
        pointers.compressed_page_table = memory.address(&self.page_table)?;
        pointers.compressed_indices = memory.address(&self.lists.entries)?;
        pointers.compressed_index_lens = memory.address(&self.lists.lens)?;
        Ok(())
    }
}
