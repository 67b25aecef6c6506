//! Attention over the tensors of `fmha run`.

use anyhow::Result;
use fmha::{Buffer, DType, Device, Element, Problem, Tensors, reference};
use fmha_conformance::SetIfSome;

use super::inputs::Inputs;
use crate::elements::{self, DeviceElements, Elements};
use crate::skipped::Skipped;
use crate::{half_float, limits};

pub struct Outputs {
    pub out: Vec<u16>,
    pub lse: Vec<f32>,
    pub row_stats: Option<RowStats>,
    /// Present with Skip-Softmax.
    pub skipped: Option<Skipped>,
}

pub struct RowStats {
    pub max: Vec<f32>,
    pub sum: Vec<f32>,
}

/// Computes in f64, and rounds once at the end. It has no tiles, and so skips none.
pub fn by_reference(problem: &Problem, inputs: &Inputs, row_stats: bool) -> Result<Outputs> {
    use reference::Inputs as Slices;

    let Inputs { q, k, v, lengths, .. } = inputs;
    let [q_scale, k_scale, v_scale] = inputs.scales.each_ref().map(Option::as_deref);
    let slices = elements::reference_inputs([q, k], v.as_ref(), inputs.compressed_k.as_ref())
        .set(q_scale, Slices::q_scale)
        .set(k_scale, Slices::k_scale)
        .set(v_scale, Slices::v_scale)
        .set(inputs.score_offsets.as_deref(), Slices::score_offsets)
        .set(lengths.cu_seqlens_q.as_deref(), Slices::cu_seqlens_q)
        .set(lengths.cu_seqlens_k.as_deref(), Slices::cu_seqlens_k)
        .set(lengths.kv_lens.as_deref(), Slices::kv_lens)
        .set(inputs.page_table.as_deref(), Slices::page_table)
        .set(inputs.sinks.as_deref(), Slices::sinks)
        .set(inputs.alibi_slopes.as_deref(), Slices::alibi_slopes)
        .set(inputs.bias.floats.as_deref(), Slices::bias)
        .set(inputs.bias.halves.as_deref(), Slices::bias)
        .set(inputs.mask.as_deref(), Slices::mask)
        .set(inputs.scale.as_deref(), Slices::scale)
        .set(inputs.indices.as_deref(), Slices::indices)
        .set(inputs.compressed_page_table.as_deref(), Slices::compressed_page_table)
        .set(inputs.compressed_indices.as_deref(), Slices::compressed_indices);
    let exact = reference::attention(problem, &slices)?;

    let to_half = |&value| half_float::round(problem.out_dtype(), value);
    let to_f32 = |values: &[f64]| limits::collect(values.iter().map(|&value| value as f32));
    Ok(Outputs {
        out: limits::collect(exact.out.iter().map(to_half))?,
        lse: to_f32(&exact.lse)?,
        row_stats: if row_stats {
            Some(RowStats { max: to_f32(&exact.row_max)?, sum: to_f32(&exact.row_sum)? })
        } else {
            None
        },
        skipped: problem.skip_softmax().map(|_| Skipped { tiles: 0, seen: 0 }),
    })
}

pub fn on_device(
    device: &Device,
    problem: &Problem,
    inputs: &Inputs,
    row_stats: bool,
) -> Result<Outputs> {
    let (plan, sizes) = (device.plan(problem)?, problem.sizes()?);
    let (q, k) = (inputs.q.upload(device)?, inputs.k.upload(device)?);
    let upload_elements = |tensor: &Elements| tensor.upload(device);
    let v = inputs.v.as_ref().map(upload_elements).transpose()?;
    let [q_scale, k_scale, v_scale] =
        inputs.scales.each_ref().map(|scale| upload(device, scale.as_deref()));
    let (q_scale, k_scale, v_scale) = (q_scale?, k_scale?, v_scale?);
    let score_offsets = upload(device, inputs.score_offsets.as_deref())?;
    let cu_seqlens_q = upload(device, inputs.lengths.cu_seqlens_q.as_deref())?;
    let cu_seqlens_k = upload(device, inputs.lengths.cu_seqlens_k.as_deref())?;
    let kv_lens = upload(device, inputs.lengths.kv_lens.as_deref())?;
    let page_table = upload(device, inputs.page_table.as_deref())?;
    let sinks = upload(device, inputs.sinks.as_deref())?;
    let alibi_slopes = upload(device, inputs.alibi_slopes.as_deref())?;
    let f32_bias = upload(device, inputs.bias.floats.as_deref())?;
    let half_bias = upload(device, inputs.bias.halves.as_deref())?;
    let mask = upload(device, inputs.mask.as_deref())?;
    let scale = upload(device, inputs.scale.as_deref())?;
    let indices = upload(device, inputs.indices.as_deref())?;
    let compressed_k = inputs.compressed_k.as_ref().map(upload_elements).transpose()?;
    let compressed_page_table = upload(device, inputs.compressed_page_table.as_deref())?;
    let compressed_indices = upload(device, inputs.compressed_indices.as_deref())?;

    let (mut out, mut lse) = (device.zeros(sizes.out)?, device.zeros(sizes.lse)?);
    let statistic = || row_stats.then(|| device.zeros(sizes.lse)).transpose();
    let (mut row_max, mut row_sum) = (statistic()?, statistic()?);
    let mut skip_counts =
        problem.skip_softmax().map(|_| device.zeros(sizes.skip_counts)).transpose()?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;

    let tensors = match &v {
        Some(v) => Tensors::new(q.view(), k.view(), v.view(), &mut out),
        None => Tensors::without_v(q.view(), k.view(), &mut out),
    };
    let tensors = tensors
        .set(q_scale.as_ref(), Tensors::q_scale)
        .set(k_scale.as_ref(), Tensors::k_scale)
        .set(v_scale.as_ref(), Tensors::v_scale)
        .set(score_offsets.as_ref(), Tensors::score_offsets)
        .set(cu_seqlens_q.as_ref(), Tensors::cu_seqlens_q)
        .set(cu_seqlens_k.as_ref(), Tensors::cu_seqlens_k)
        .set(kv_lens.as_ref(), Tensors::kv_lens)
        .set(page_table.as_ref(), Tensors::page_table)
        .set(sinks.as_ref(), Tensors::sinks)
        .set(alibi_slopes.as_ref(), Tensors::alibi_slopes)
        .set(f32_bias.as_ref(), Tensors::bias)
        .set(half_bias.as_ref(), Tensors::bias)
        .set(mask.as_ref(), Tensors::mask)
        .set(scale.as_ref(), Tensors::scale)
        .set(indices.as_ref(), Tensors::indices)
        .set(compressed_k.as_ref().map(DeviceElements::view), Tensors::compressed_k)
        .set(compressed_page_table.as_ref(), Tensors::compressed_page_table)
        .set(compressed_indices.as_ref(), Tensors::compressed_indices)
        .set(row_max.as_mut(), Tensors::row_max)
        .set(row_sum.as_mut(), Tensors::row_sum)
        .set(skip_counts.as_mut(), Tensors::skip_counts)
        .lse(&mut lse);
    if problem.dtype() == DType::Int8 {
        // Only the library knows which blocks hold a visible key, and so need a sound scale.
        plan.check(&tensors)?;
    }
    let stream = device.stream()?;
    plan.run(&stream, tensors, &mut workspace)?;
    stream.synchronize()?;

    Ok(Outputs {
        out: out.to_vec()?,
        lse: lse.to_vec()?,
        row_stats: match row_max.zip(row_sum) {
            Some((max, sum)) => Some(RowStats { max: max.to_vec()?, sum: sum.to_vec()? }),
            None => None,
        },
        skipped: skip_counts.as_ref().map(Skipped::read).transpose()?,
    })
}

fn upload<T: Element>(device: &Device, data: Option<&[T]>) -> Result<Option<Buffer<T>>> {
    Ok(data.map(|data| device.upload(data)).transpose()?)
}
