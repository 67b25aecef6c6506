//! The tensors of an attention call, checked against each other, and the problem that they pose.

use fmha::{BiasType, Cache, Layout, Pointers, Problem, TransposedStrides};
use pyo3::prelude::*;

use crate::compressed::Pool;
use crate::error::{Error, Result};
use crate::formats::{self, CACHE_AXES, PE_DIM};
use crate::gpu::Gpu;
use crate::lists::Lists;
use crate::memory::Memory;
use crate::options::Options;
use crate::tensor::{Axis, Kind, Tensor, rank};

/// Read from the fields of `fmha._launch.Call`, which says what each means.
#[derive(FromPyObject)]
struct Given<'py> {
    q: Bound<'py, PyAny>,
    k: Bound<'py, PyAny>,
    v: Option<Bound<'py, PyAny>>,
    kv_lens: Option<Bound<'py, PyAny>>,
    page_table: Option<Bound<'py, PyAny>>,
    cu_seqlens_q: Option<Bound<'py, PyAny>>,
    cu_seqlens_k: Option<Bound<'py, PyAny>>,
    sinks: Option<Bound<'py, PyAny>>,
    alibi_slopes: Option<Bound<'py, PyAny>>,
    bias: Option<Bound<'py, PyAny>>,
    mask: Option<Bound<'py, PyAny>>,
    indices: Option<Bound<'py, PyAny>>,
    index_lens: Option<Bound<'py, PyAny>>,
    slots: bool,
    q_pe: Option<Bound<'py, PyAny>>,
    k_pe: Option<Bound<'py, PyAny>>,
    left_padding: Option<Bound<'py, PyAny>>,
    /// `None` if there is no pool. Otherwise the pool reads its own fields.
    compress_ratio: Option<Bound<'py, PyAny>>,
}

/// The same tensors, once their devices, types and shapes agree.
pub(crate) struct Arguments<'py> {
    batch: usize,
    pub(crate) q: Tensor<'py>,
    pub(crate) k: Tensor<'py>,
    /// Absent if the values are in the keys.
    v: Option<Tensor<'py>>,
    kv_lens: Option<Tensor<'py>>,
    page_table: Option<Tensor<'py>>,
    cu_seqlens_q: Option<Tensor<'py>>,
    cu_seqlens_k: Option<Tensor<'py>>,
    sinks: Option<Tensor<'py>>,
    alibi_slopes: Option<Tensor<'py>>,
    bias: Option<Tensor<'py>>,
    mask: Option<Tensor<'py>>,
    lists: Lists<'py>,
    names_slots: bool,
    q_pe: Option<Tensor<'py>>,
    k_pe: Option<Tensor<'py>>,
    left_padding: Option<Tensor<'py>>,
    pool: Option<Pool<'py>>,
}

impl<'py> Arguments<'py> {
    pub(crate) fn read(gpu: &Gpu, call: &Bound<'py, PyAny>) -> Result<Self> {
        let given = call.extract::<Given<'py>>()?;
        let integers = |name, object, axis: Axis| Tensor::read_integers(gpu, name, object, &[axis]);
        let optional = |name, object, kinds: &[Kind], axes: &[Axis]| {
            Tensor::read_optional(gpu, name, object, kinds, axes)
        };
        let like = |name, object: &Option<_>, other: &Tensor<'_>, kind, width| {
            object
                .as_ref()
                .map(|it| {
                    Tensor::read(gpu, name, it, &[kind], &other.axes_but_for(CACHE_AXES, width))
                })
                .transpose()
        };

        let cu_seqlens_q = integers("cu_seqlens_q", &given.cu_seqlens_q, ("batch + 1", None))?;
        let q_axes = [("batch", None), ("tokens", None), ("heads", None), ("dim", None)];
        let q_axes = &q_axes[usize::from(cu_seqlens_q.is_some())..];
        let q = Tensor::read(gpu, "q", &given.q, Kind::QUERIES, q_axes)?;
        let [_, tokens, heads, _] = q.shape;
        let batch = match &cu_seqlens_q {
            None => q.shape[0],
            Some(offsets) => offsets.shape[3].checked_sub(1).ok_or_else(|| {
                Error::wrong_value("cu_seqlens_q is empty, but must have batch + 1 entries")
            })?,
        };
        let sequences = ("batch", Some(batch));

        let outer =
            if given.page_table.is_some() || given.slots { ("pages", None) } else { sequences };
        let first_axis = usize::from(given.cu_seqlens_k.is_some());
        let k_axes = [outer, ("tokens", None), ("heads", None), ("dim", None)];
        let k = Tensor::read(gpu, "k", &given.k, q.kind.of_keys(), &k_axes[first_axis..])?;
        let v = like("v", &given.v, &k, k.kind.of_values(), None)?;

        let queries = [sequences, ("tokens", Some(tokens))];
        let queries = &queries[usize::from(cu_seqlens_q.is_some())..];
        let pool = match (&given.compress_ratio, &v) {
            (None, _) => None,
            (Some(_), None) => Some(Pool::read(gpu, &call.extract()?, batch, &k, queries)?),
            (Some(_), Some(_)) => {
                return Err(Error::wrong_value("v is given, but must be None with `compressed`"));
            }
        };

        let head_values = |name, object: &Option<Bound<'py, PyAny>>, kinds| {
            let Some(object) = object else { return Ok(None) };
            let axes = [sequences, ("heads", Some(heads))];
            Tensor::read(gpu, name, object, kinds, &axes[usize::from(rank(object) == 1)..])?
                .without_gaps()
                .map(Some)
        };
        let scores =
            |row| [("batch", None), ("heads", None), ("queries", None), ("keys", Some(row))];
        let floats = [Kind::F32, q.kind.of_output()];
        let (keys, table_axes) = (k.shape[1], [sequences, ("pages", None)]);
        Ok(Self {
            kv_lens: integers("kv_lens", &given.kv_lens, sequences)?,
            page_table: optional("page_table", &given.page_table, &[Kind::I32], &table_axes)?,
            cu_seqlens_k: integers(
                "cu_seqlens_k",
                &given.cu_seqlens_k,
                ("batch + 1", Some(batch + 1)),
            )?,
            sinks: head_values("sinks", &given.sinks, &floats[..])?,
            alibi_slopes: head_values("alibi_slopes", &given.alibi_slopes, &floats[..1])?,
            bias: optional("bias", &given.bias, &floats, &scores(keys))?,
            mask: optional("mask", &given.mask, &[Kind::I32], &scores(keys.div_ceil(32)))?,
            lists: Lists::read(
                gpu,
                [("indices", &given.indices), ("index_lens", &given.index_lens)],
                queries,
            )?,
            names_slots: given.slots,
            q_pe: like("q_pe", &given.q_pe, &q, q.kind, Some(PE_DIM))?,
            k_pe: like("k_pe", &given.k_pe, &k, k.kind, Some(PE_DIM))?,
            left_padding: integers("left_padding", &given.left_padding, sequences)?,
            pool,
            batch,
            q,
            k,
            v,
            cu_seqlens_q,
        })
    }

    pub(crate) fn has_packed_queries(&self) -> bool {
        self.cu_seqlens_q.is_some()
    }

    /// The axes of the LSE.
    pub(crate) fn lse_axes(&self) -> Vec<Axis> {
        let [batch, tokens, heads, _] = self.q.shape.map(Some);
        if self.has_packed_queries() {
            vec![("heads", heads), ("tokens", tokens)]
        } else {
            vec![("batch", batch), ("heads", heads), ("tokens", tokens)]
        }
    }

    /// The axes of the output. If the values are in the keys, its width decides theirs.
    pub(crate) fn out_axes(&self) -> Vec<Axis> {
        self.q
            .axes_but_for(["batch", "tokens", "heads", "dim"], self.v.as_ref().map(|v| v.shape[3]))
    }

    /// The problem, with its output as `[batch, tokens, heads, dim]` and its LSE as
    /// `[batch, heads, tokens]`, or both packed.
    pub(crate) fn problem(&self, options: &Options, out: &Tensor<'_>) -> Result<Problem> {
        let Self { batch, q, k, v, .. } = self;
        let [_, tokens, heads, dim] = q.shape;
        let dim = dim + self.q_pe.as_ref().map_or(0, |_| PE_DIM);
        let mut problem = formats::declare(
            Problem::new(q.dtype(), heads, dim, self.cache()),
            k,
            self.k_pe.as_ref(),
        )?
        .with_batch(*batch)
        .with_kv_heads(k.shape[2])
        .with_value_dim(out.shape[3])
        .with_lse_layout(Layout::Bhsd)
        .with_left_padding(self.left_padding.is_some())
        .with_q_strides(q.row_strides()?)
        .with_out_strides(out.row_strides()?);
        problem = if self.has_packed_queries() {
            // With no sequence nothing runs, and Python has zeroed the output.
            problem.with_packed_queries(tokens).with_zeroed_padding(*batch > 0)
        } else {
            problem.with_q_len(tokens)
        };
        problem = match v.as_ref().map(|v| (v, self.transposed_strides(v))) {
            None => problem.with_values_in_keys(),
            Some((_, Some(strides))) => problem.with_v_transposed_strides(strides),
            Some((v, None)) => problem.with_v_strides(v.row_strides()?),
        };
        if let Some(q_pe) = &self.q_pe {
            problem = problem.with_q_pe_strides(q_pe.row_strides()?);
        }
        if let Some(count) = self.lists.count() {
            problem = problem.with_indices(count);
        }
        if let Some(shape) = self.lists.lens_shape {
            problem = problem.with_index_lens(shape);
        }
        if let Some(pool) = &self.pool {
            let pool = pool.describe(problem.row_format())?;
            problem = problem.with_compressed(pool);
        }
        if let Some(table) = &self.page_table {
            table.check_contiguous_rows()?;
            problem = problem.with_page_table_stride(table.strides[2]);
        }
        if let Some(sinks) = &self.sinks {
            problem = problem.with_sinks(sinks.head_values()).with_sink_type(float_type(sinks));
        }
        if let Some(slopes) = &self.alibi_slopes {
            problem = problem.with_alibi_slopes(slopes.head_values());
        }
        self.with_scores(options.apply(problem)?)
    }

    /// The address of every input.
    pub(crate) fn pointers(&self, memory: &mut Memory<'_>) -> Result<Pointers> {
        let mut pointers = Pointers::default();
        pointers.q = memory.address(&self.q)?;
        pointers.k = memory.address(&self.k)?;
        pointers.v = memory.address(&self.v)?;
        pointers.kv_lens = memory.address(&self.kv_lens)?;
        pointers.page_table = memory.address(&self.page_table)?;
        pointers.cu_seqlens_q = memory.address(&self.cu_seqlens_q)?;
        pointers.cu_seqlens_k = memory.address(&self.cu_seqlens_k)?;
        pointers.sinks = memory.address(&self.sinks)?;
        pointers.alibi_slopes = memory.address(&self.alibi_slopes)?;
        pointers.bias = memory.address(&self.bias)?;
        pointers.mask = memory.address(&self.mask)?;
        pointers.indices = memory.address(&self.lists.entries)?;
        pointers.index_lens = memory.address(&self.lists.lens)?;
        pointers.q_pe = memory.address(&self.q_pe)?;
        pointers.k_pe = memory.address(&self.k_pe)?;
        pointers.left_padding = memory.address(&self.left_padding)?;
        if let Some(pool) = &self.pool {
            pool.add_pointers(&mut pointers, memory)?;
        }
        Ok(pointers)
    }

    fn cache(&self) -> Cache {
        let [outer, tokens, ..] = self.k.shape;
        match (&self.page_table, &self.cu_seqlens_k) {
            _ if self.names_slots => Cache::slots(outer, tokens),
            (Some(table), _) => Cache::paged(outer, tokens, table.shape[3]),
            (None, Some(_)) => Cache::packed(tokens),
            (None, None) => Cache::dense(tokens),
        }
    }

    fn is_dense(&self) -> bool {
        self.page_table.is_none() && self.cu_seqlens_k.is_none()
    }

    /// The strides of V, if it is a dense cache in which tokens are contiguous.
    fn transposed_strides(&self, v: &Tensor<'_>) -> Option<TransposedStrides> {
        let [batch, token, head, dim] = v.strides;
        let tokens_are_contiguous = token == 1 || v.shape[1] == 1;
        (self.is_dense() && tokens_are_contiguous && !v.has_contiguous_rows())
            .then(|| TransposedStrides::new(batch, head, dim))
    }

    fn with_scores(&self, mut problem: Problem) -> Result<Problem> {
        // Their rows were checked against K's token axis, which bounds only a dense cache's keys.
        if (self.bias.is_some() || self.mask.is_some()) && !self.is_dense() {
            return Err(Error::wrong_value("a bias or mask needs a dense cache"));
        }
        let extents = [self.batch, self.q.shape[2], problem.q_len()];
        if let Some(bias) = &self.bias {
            problem = problem.with_bias(float_type(bias), bias.score_strides(extents)?);
        }
        if let Some(mask) = &self.mask {
            problem = problem.with_mask(mask.score_strides(extents)?);
        }
        Ok(problem)
    }
}

fn float_type(tensor: &Tensor<'_>) -> BiasType {
    if tensor.kind == Kind::F32 { BiasType::F32 } else { BiasType::Output }
}
