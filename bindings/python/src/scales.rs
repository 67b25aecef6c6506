//! The factors on 8-bit tensors, and the offsets of int8 queries' scores.

use fmha::{DType, Pointers, Problem, Scale};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::formats::CACHE_AXES;
use crate::gpu::Gpu;
use crate::memory::Memory;
use crate::tensor::{Axis, Kind, Tensor, rank};

const NAMES: [&str; 3] = ["q_scale", "k_scale", "v_scale"];
const SETTERS: [fn(Problem, Scale) -> Problem; 3] =
    [Problem::with_q_scale, Problem::with_k_scale, Problem::with_v_scale];

/// Read from the fields of `fmha._launch.Call`, which says what each means.
#[derive(FromPyObject)]
pub(crate) struct GivenScales<'py> {
    q_scale: Option<Bound<'py, PyAny>>,
    k_scale: Option<Bound<'py, PyAny>>,
    v_scale: Option<Bound<'py, PyAny>>,
    k_token_scales: Option<Bound<'py, PyAny>>,
    v_token_scales: Option<Bound<'py, PyAny>>,
    score_offsets: Option<Bound<'py, PyAny>>,
}

/// The same, once they agree with a problem.
pub(crate) struct Scales<'py> {
    factors: [Option<Tensor<'py>>; 3],
    score_offsets: Option<Tensor<'py>>,
}

impl<'py> Scales<'py> {
    /// Also gives back `problem` with the factors declared. `lse_axes` are those of its LSE.
    pub(crate) fn read(
        gpu: &Gpu,
        given: GivenScales<'py>,
        mut problem: Problem,
        k: &Tensor<'_>,
        lse_axes: &[Axis],
    ) -> Result<(Self, Problem)> {
        let GivenScales {
            q_scale,
            k_scale,
            v_scale,
            k_token_scales,
            v_token_scales,
            score_offsets,
        } = given;
        let mut factors = [None, None, None];
        for (index, object) in [q_scale, k_scale, v_scale].iter().enumerate() {
            let Some(object) = object else { continue };
            factors[index] = Some(if problem.dtype() == DType::Int8 {
                let axes = block_axes(&problem, index)?;
                Tensor::read_contiguous(gpu, NAMES[index], object, Kind::F32, &axes)?
            } else {
                let (tensor, shape) = read_factors(gpu, NAMES[index], object, &problem)?;
                if tensor.is_empty() && problem.batch() == 0 {
                    continue;
                }
                problem = SETTERS[index](problem, shape);
                tensor
            });
        }
        for (index, object) in [(1, k_token_scales), (2, v_token_scales)] {
            let Some(object) = object else { continue };
            let scales = read_token_scales(gpu, index - 1, &object, k, factors[index].is_some())?;
            (factors[index], problem) =
                (Some(scales), SETTERS[index](problem, Scale::PerTokenAndHead));
        }
        let score_offsets = score_offsets
            .map(|object| {
                Tensor::read_contiguous(gpu, "score_offsets", &object, Kind::F32, lse_axes)
            })
            .transpose()?;
        Ok((Self { factors, score_offsets }, problem))
    }

    pub(crate) fn add_pointers(
        &self,
        pointers: &mut Pointers,
        memory: &mut Memory<'_>,
    ) -> Result<()> {
        pointers.q_scale = memory.address(&self.factors[0])?;
        pointers.k_scale = memory.address(&self.factors[1])?;
        pointers.v_scale = memory.address(&self.factors[2])?;
        pointers.score_offsets = memory.address(&self.score_offsets)?;
        Ok(())
    }
}

/// Reads the factors on an e4m3 tensor: one, one for each KV head, or one for each sequence's. An axis that is
/// expanded counts as absent.
pub(crate) fn read_factors<'py>(
    gpu: &Gpu,
    name: &'static str,
    object: &Bound<'py, PyAny>,
    problem: &Problem,
) -> Result<(Tensor<'py>, Scale)> {
    let (axes, kv_heads) = ([("batch", None), ("kv_heads", None)], problem.kv_heads());
    let tensor = Tensor::read(
        gpu,
        name,
        object,
        &[Kind::F32],
        &axes[axes.len().saturating_sub(rank(object))..],
    )?;
    let ([.., batch, heads], [.., batch_stride, head_stride]) = (tensor.shape, tensor.strides);
    if batch > 1 && batch_stride != 0 {
        let axes = [("batch", Some(problem.batch())), ("kv_heads", Some(kv_heads))];
        return Ok((
            Tensor::read_contiguous(gpu, name, object, Kind::F32, &axes)?,
            Scale::PerSequenceAndHead,
        ));
    }
    if heads != 1 && heads != kv_heads {
        return Err(Error::wrong_value(format_args!(
            "{name} has {heads} on its kv_heads axis, but must have 1 or {kv_heads}"
        )));
    }
    if heads == 1 || head_stride == 0 {
        return Ok((tensor, Scale::PerTensor));
    }
    tensor.check_contiguous_rows()?;
    Ok((tensor, Scale::PerHead))
}

/// Reads the scale of each row in K, or with a `side` of 1 in V, unless it `has_factors` of another kind.
pub(crate) fn read_token_scales<'py>(
    gpu: &Gpu,
    side: usize,
    object: &Bound<'py, PyAny>,
    k: &Tensor<'_>,
    has_factors: bool,
) -> Result<Tensor<'py>> {
    let (name, axes) =
        (["k_token_scales", "v_token_scales"][side], k.axes_but_for(CACHE_AXES, None));
    if has_factors {
        return Err(Error::wrong_value(format_args!(
            "{name} is given, but must be None beside another descale"
        )));
    }
    Tensor::read_contiguous(gpu, name, object, Kind::F32, &axes[..axes.len() - 1])
}

/// The axes of the block scales of Q, K or V.
fn block_axes(problem: &Problem, index: usize) -> Result<[Axis; 3]> {
    // This refuses int8 queries without Sage, and blocks of no tokens.
    problem.sizes()?;
    let (heads, tokens) = match index {
        0 => (problem.heads(), problem.q_len()),
        _ => (problem.kv_heads(), problem.max_kv_len()),
    };
    let blocks = problem.sage().map(|sage| tokens.div_ceil(sage.blocks()[index]));
    Ok([("batch", Some(problem.batch())), ("heads", Some(heads)), ("blocks", blocks)])
}
