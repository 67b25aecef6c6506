//! The tensors of an attention call, checked against each other, and the problem that they pose.

use fmha::{BiasType, Cache, Layout, Pointers, Problem, TransposedStrides};
use pyo3::intern;
use pyo3::prelude::*;

use crate::compressed::Pool;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::options::Options;
use crate::tensor::{Axis, Kind, Tensor};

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
    /// `None` if there is no pool. Otherwise the pool reads its own fields.
    compress_ratio: Option<Bound<'py, PyAny>>,
}

/// The same tensors, once their devices, types and shapes agree.
pub(crate) struct Arguments<'py> {
    batch: usize,
    pub(crate) q: Tensor<'py>,
    k: Tensor<'py>,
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
    indices: Option<Tensor<'py>>,
    pool: Option<Pool<'py>>,
}

impl<'py> Arguments<'py> {
    pub(crate) fn read(gpu: &Gpu, call: &Bound<'py, PyAny>) -> Result<Self> {
        let given = call.extract::<Given<'py>>()?;
        let integers = |name, object, axis: Axis| Tensor::read_integers(gpu, name, object, &[axis]);
        let optional = |name, object: &Option<_>, kinds: &[Kind], axes: &[Axis]| {
            object.as_ref().map(|object| Tensor::read(gpu, name, object, kinds, axes)).transpose()
        };

        let cu_seqlens_q = integers("cu_seqlens_q", &given.cu_seqlens_q, ("batch + 1", None))?;
        let q_axes = [("batch", None), ("tokens", None), ("heads", None), ("dim", None)];
        let q_axes = &q_axes[usize::from(cu_seqlens_q.is_some())..];
        let q = Tensor::read(gpu, "q", &given.q, Kind::QUERIES, q_axes)?;
        let [_, tokens, heads, dim] = q.shape;
        let batch = match &cu_seqlens_q {
            None => q.shape[0],
            Some(offsets) => offsets.shape[3].checked_sub(1).ok_or_else(|| {
                Error::wrong_value("cu_seqlens_q is empty, but must have batch + 1 entries")
            })?,
        };
        let sequences = ("batch", Some(batch));

        let outer = if given.page_table.is_some() { ("pages", None) } else { sequences };
        let first_axis = usize::from(given.cu_seqlens_k.is_some());
        let k_axes = [outer, ("tokens", None), ("heads", None), ("dim", Some(dim))];
        let k = Tensor::read(gpu, "k", &given.k, q.kind.of_keys(), &k_axes[first_axis..])?;
        let v =
            optional("v", &given.v, &[k.kind.of_values()], &value_axes(k_axes, &k)[first_axis..])?;

        let list_axes = [sequences, ("tokens", Some(tokens)), ("count", None)];
        let list_axes = &list_axes[usize::from(cu_seqlens_q.is_some())..];
        let pool = match (&given.compress_ratio, &v) {
            (None, _) => None,
            (Some(_), None) => Some(Pool::read(gpu, &call.extract()?, batch, &k, list_axes)?),
            (Some(_), Some(_)) => {
                return Err(Error::wrong_value("v is given, but must be None with `compressed`"));
            }
        };

        let head_values = |name, object: &Option<Bound<'py, PyAny>>| {
            let Some(object) = object else { return Ok(None) };
            let is_shared = object.getattr(intern!(object.py(), "ndim")).and_then(|n| n.eq(1));
            let axes = [sequences, ("heads", Some(heads))];
            let axes = &axes[usize::from(is_shared.unwrap_or(false))..];
            Tensor::read_contiguous(gpu, name, object, Kind::F32, axes).map(Some)
        };
        let scores =
            |row| [("batch", None), ("heads", None), ("queries", None), ("keys", Some(row))];
        let (keys, table_axes) = (k.shape[1], [sequences, ("pages", None)]);
        Ok(Self {
            kv_lens: integers("kv_lens", &given.kv_lens, sequences)?,
            page_table: optional("page_table", &given.page_table, &[Kind::I32], &table_axes)?,
            cu_seqlens_k: integers(
                "cu_seqlens_k",
                &given.cu_seqlens_k,
                ("batch + 1", Some(batch + 1)),
            )?,
            sinks: head_values("sinks", &given.sinks)?,
            alibi_slopes: head_values("alibi_slopes", &given.alibi_slopes)?,
            bias: optional("bias", &given.bias, &[Kind::F32, q.kind.of_output()], &scores(keys))?,
            mask: optional("mask", &given.mask, &[Kind::I32], &scores(keys.div_ceil(32)))?,
            indices: Tensor::read_integers(gpu, "indices", &given.indices, list_axes)?,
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
            vec![("tokens", tokens), ("heads", heads)]
        } else {
            vec![("batch", batch), ("heads", heads), ("tokens", tokens)]
        }
    }

    /// The axes of the output.
    pub(crate) fn out_axes(&self) -> Vec<Axis> {
        let [batch, tokens, heads, _] = self.q.shape.map(Some);
        let axes =
            [("batch", batch), ("tokens", tokens), ("heads", heads), ("dim", self.value_dim())];
        axes[usize::from(self.has_packed_queries())..].to_vec()
    }

    /// The length of V's rows, unless they are part of K's. Then the output's decide it.
    fn value_dim(&self) -> Option<usize> {
        self.v.as_ref().map(|v| v.shape[3])
    }

    /// The problem, with its output as `[batch, tokens, heads, dim]` and its LSE as
    /// `[batch, heads, tokens]`, or both packed.
    pub(crate) fn problem(&self, options: &Options, out: &Tensor<'_>) -> Result<Problem> {
        let Self { batch, q, k, v, .. } = self;
        let [_, tokens, heads, dim] = q.shape;
        let mut problem = Problem::new(q.dtype(), heads, dim, self.cache())
            .with_cache_dtype(k.dtype())
            .with_batch(*batch)
            .with_kv_heads(k.shape[2])
            .with_value_dim(out.shape[3])
            .with_layout(Layout::Bhsd)
            .with_q_strides(q.row_strides()?)
            .with_k_strides(k.row_strides()?)
            .with_out_strides(out.row_strides()?);
        problem = if self.has_packed_queries() {
            // The output is new. With no sequence nothing runs, and Python has zeroed it.
            problem.with_packed_queries(tokens).with_zeroed_padding(*batch > 0)
        } else {
            problem.with_q_len(tokens)
        };
        problem = match v.as_ref().map(|v| (v, self.transposed_strides(v))) {
            None => problem.with_values_in_keys(),
            Some((_, Some(strides))) => problem.with_v_transposed_strides(strides),
            Some((v, None)) => problem.with_v_strides(v.row_strides()?),
        };
        if let Some(lists) = &self.indices {
            problem = problem.with_indices(lists.shape[3]);
        }
        if let Some(pool) = &self.pool {
            problem = problem.with_compressed(pool.describe()?);
        }
        if let Some(table) = &self.page_table {
            table.check_contiguous_rows()?;
            problem = problem.with_page_table_stride(table.strides[2]);
        }
        if let Some(sinks) = &self.sinks {
            problem = problem.with_sinks(sinks.head_values());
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
        pointers.indices = memory.address(&self.indices)?;
        if let Some(pool) = &self.pool {
            pool.add_pointers(&mut pointers, memory)?;
        }
        Ok(pointers)
    }

    fn cache(&self) -> Cache {
        let [outer, tokens, ..] = self.k.shape;
        match (&self.page_table, &self.cu_seqlens_k) {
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
            let element = if bias.kind == Kind::F32 { BiasType::F32 } else { BiasType::Output };
            problem = problem.with_bias(element, bias.score_strides(extents)?);
        }
        if let Some(mask) = &self.mask {
            problem = problem.with_mask(mask.score_strides(extents)?);
        }
        Ok(problem)
    }
}

/// V has the axes of K, but rows of any length.
pub(crate) fn value_axes(k_axes: [Axis; 4], k: &Tensor<'_>) -> [Axis; 4] {
    std::array::from_fn(|axis| (k_axes[axis].0, (axis < 3).then_some(k.shape[axis])))
}
