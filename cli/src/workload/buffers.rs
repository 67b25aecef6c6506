//! A step's tensors on the device.

use anyhow::Result;
use bytemuck::Pod;
use fmha::{Buffer, Cache, Device, Plan, Problem, Stream, Tensors, Workspace};
use fmha_conformance::SetIfSome;

use super::Shape;
use super::data::Data;
use super::lists::Lists;
use crate::elements::DeviceElements;
use crate::half_float;

pub struct Buffers {
    q: DeviceElements,
    /// Both parts of every copy of the cache in turn, filled with the noise from its start.
    pub caches: DeviceElements,
    /// Those of Q, K and V.
    scales: [Option<Buffer<f32>>; 3],
    kv_lens: Option<Buffer<i32>>,
    cu_seqlens_q: Option<Buffer<i32>>,
    pub page_table: Option<Buffer<i32>>,
    alibi_slopes: Option<Buffer<f32>>,
    bias: Option<Bias>,
    pub mask: Option<Buffer<u32>>,
    sinks: Option<Buffer<f32>>,
    pub indices: Option<Buffer<i32>>,
    compressed_page_table: Option<Buffer<i32>>,
    pub compressed_indices: Option<Buffer<i32>>,
    pub out: Buffer<u16>,
    pub lse: Buffer<f32>,
    /// Present only while a step is checked, so that counting is not timed.
    pub skip_counts: Option<Buffer<u32>>,
    workspace: Workspace,
}

enum Bias {
    Input(Buffer<u16>),
    F32(Buffer<f32>),
}

impl Buffers {
    /// The output starts as NaN, so that an unwritten element shows.
    pub fn new(
        device: &Device,
        shape: &Shape,
        plan: &Plan,
        data: &Data,
        copies: usize,
    ) -> Result<Self> {
        let problem = plan.problem();
        let sizes = problem.sizes()?;
        let bias = match (&data.f32_bias, &data.half_bias) {
            (Some(noise), _) => Some(Bias::F32(noise.upload(device, 0, sizes.bias)?)),
            (_, Some(noise)) => Some(Bias::Input(noise.upload(device, 0, sizes.bias)?)),
            _ => None,
        };
        let (q, caches) = q_and_caches(device, shape, problem, data, copies)?;
        let [q_scale, k_scale, v_scale] =
            shape.scaled().map(|has| has.then(|| device.upload(&[1.0])).transpose());
        let is_paged = problem.page_table_stride().is_some();
        let is_pool_paged =
            matches!(problem.compressed().map(|pool| pool.cache()), Some(Cache::Paged { .. }));
        let upload_lists = |lists: &Lists| device.upload(&lists.values);
        let mut out = device.zeros(sizes.out)?;
        out.fill(.., half_float::NAN)?;
        Ok(Self {
            q,
            caches,
            scales: [q_scale?, k_scale?, v_scale?],
            kv_lens: upload_if_any(device, &data.kv_lens)?,
            cu_seqlens_q: upload_if_any(device, &data.cu_seqlens_q)?,
            page_table: is_paged.then(|| device.upload(&data.page_table)).transpose()?,
            alibi_slopes: upload_if_any(device, &data.alibi_slopes)?,
            bias,
            mask: upload_if_any(device, &data.mask)?,
            sinks: upload_if_any(device, &data.sinks)?,
            indices: data.indices.as_ref().map(upload_lists).transpose()?,
            compressed_page_table: is_pool_paged
                .then(|| device.upload(&data.compressed_page_table))
                .transpose()?,
            compressed_indices: data.compressed_indices.as_ref().map(upload_lists).transpose()?,
            out,
            lse: device.zeros(sizes.lse)?,
            skip_counts: None,
            workspace: device.workspace(plan.workspace_bytes())?,
        })
    }

    /// Queues the step on the copy of the cache whose parts start at these elements.
    pub fn launch(&mut self, plan: &Plan, stream: &Stream, starts: [usize; 2]) -> fmha::Result<()> {
        let [k, second] = starts.map(|start| self.caches.view().offset(start));
        let (q, out) = (self.q.view(), &mut self.out);
        let [q_scale, k_scale, v_scale] = self.scales.each_ref().map(Option::as_ref);
        let tensors = match (plan.problem().values_in_keys(), plan.problem().compressed()) {
            (false, _) => Tensors::new(q, k, second, out),
            (true, None) => Tensors::without_v(q, k, out),
            (true, Some(_)) => Tensors::without_v(q, k, out).compressed_k(second),
        };
        let tensors = (tensors.lse(&mut self.lse))
            .set(q_scale, Tensors::q_scale)
            .set(k_scale, Tensors::k_scale)
            .set(v_scale, Tensors::v_scale)
            .set(self.skip_counts.as_mut(), Tensors::skip_counts)
            .set(self.kv_lens.as_ref(), Tensors::kv_lens)
            .set(self.cu_seqlens_q.as_ref(), Tensors::cu_seqlens_q)
            .set(self.page_table.as_ref(), Tensors::page_table)
            .set(self.alibi_slopes.as_ref(), Tensors::alibi_slopes)
            .set(self.mask.as_ref(), Tensors::mask)
            .set(self.sinks.as_ref(), Tensors::sinks)
            .set(self.indices.as_ref(), Tensors::indices)
            .set(self.compressed_page_table.as_ref(), Tensors::compressed_page_table)
            .set(self.compressed_indices.as_ref(), Tensors::compressed_indices);
        let tensors = match &self.bias {
            Some(Bias::Input(bias)) => tensors.bias(bias),
            Some(Bias::F32(bias)) => tensors.bias(bias),
            None => tensors,
        };
        plan.run(stream, tensors, &mut self.workspace)
    }
}

fn q_and_caches(
    device: &Device,
    shape: &Shape,
    problem: &Problem,
    data: &Data,
    copies: usize,
) -> Result<(DeviceElements, DeviceElements)> {
    let sizes = problem.sizes()?;
    let copy_len: usize = super::cache_lens(&sizes).iter().sum();
    let caches_len = copies * copy_len;
    if shape.faint.is_none() {
        return Ok((data.q.upload(device, sizes.q)?, data.caches.upload(device, caches_len)?));
    }
    let in_heads = |heads| move |(at, token)| (0..heads).map(move |head| [at, token, head]);
    let q_rows = (shape.all_queries().flat_map(in_heads(shape.heads)))
        .map(|row| data.q_row(shape, problem, row));
    let k_rows = (0..copies).flat_map(|copy| {
        let keys = (0..shape.batch).flat_map(|at| (0..shape.kv_len(at)).map(move |key| (at, key)));
        (keys.flat_map(in_heads(shape.kv_heads)))
            .map(move |row| data.k_row(shape, problem, copy * copy_len, row))
    });
    Ok((
        data.q.upload_with(device, sizes.q, q_rows)?,
        data.caches.upload_with(device, caches_len, k_rows)?,
    ))
}

fn upload_if_any<T: Pod>(device: &Device, values: &[T]) -> fmha::Result<Option<Buffer<T>>> {
    (!values.is_empty()).then(|| device.upload(values)).transpose()
}
