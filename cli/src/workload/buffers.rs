//! A step's tensors on the device.

use anyhow::Result;
use fmha::{BiasType, Buffer, Device, Plan, Problem, Stream, Tensors, Workspace};
use fmha_conformance::{SetIfSome, narrow};

use super::data::Data;
use super::lists::Lists;
use super::{NAN, Shape};
use crate::tensors::{DeviceElements, Named};

pub struct Buffers {
    /// Its K holds both parts of every copy of the cache in turn, filled with the noise from its start.
    pub inputs: Named<DeviceElements>,
    pub out: Buffer<u16>,
    pub lse: Buffer<f32>,
    /// Present only while a step is checked, so that counting is not timed.
    pub skip_counts: Option<Buffer<u32>>,
    page_offsets: Option<Buffer<i32>>,
    workspace: Workspace,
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
        use DeviceElements::{Floats, Halves, Ints};

        let problem = plan.problem();
        let sizes = problem.sizes()?;
        // An empty tensor may always be left out.
        let ints =
            |all: &[i32]| (!all.is_empty()).then(|| device.upload(all).map(Ints)).transpose();
        let floats =
            |all: &[f32]| (!all.is_empty()).then(|| device.upload(all).map(Floats)).transpose();
        let lists = |lists: &Option<Lists>| ints(lists.as_ref().map_or(&[], |it| &it.values));
        let bias =
            problem.bias().zip(data.bias.as_ref()).map(|((element, _), noise)| match element {
                BiasType::F32 => noise.upload(device, 0, sizes.bias).map(Floats),
                _ => noise
                    .map(|x| narrow(problem.out_dtype(), x))
                    .upload(device, 0, sizes.bias)
                    .map(Halves),
            });
        let (q, caches) = q_and_caches(device, shape, problem, data, copies)?;
        let inputs = Named {
            cu_seqlens_q: ints(&data.cu_seqlens_q)?,
            kv_lens: ints(&data.kv_lens)?,
            page_table: ints(&data.page_table)?,
            sinks: floats(&data.sinks)?,
            alibi_slopes: floats(&data.alibi_slopes)?,
            bias: bias.transpose()?,
            mask: ints(bytemuck::cast_slice(&data.mask))?,
            indices: lists(&data.indices)?,
            compressed_page_table: ints(&data.compressed_page_table)?,
            compressed_indices: lists(&data.compressed_indices)?,
            q_scale: floats(&vec![1.0; sizes.q_scale])?,
            k_scale: floats(&vec![1.0; sizes.k_scale])?,
            v_scale: floats(&vec![1.0; sizes.v_scale])?,
            ..Named::new(q, caches, |_| None)
        };
        let (mut out, lse) = (device.zeros(sizes.out)?, device.zeros(sizes.lse)?);
        out.fill(.., NAN)?;
        let workspace = device.workspace(plan.workspace_bytes())?;
        let page_offsets = shape.page_offsets().map(|it| device.upload(&it)).transpose()?;
        Ok(Self { inputs, out, lse, skip_counts: None, page_offsets, workspace })
    }

    /// Queues the step on the copy of the cache whose parts start at these elements.
    pub fn launch(&mut self, plan: &Plan, stream: &Stream, starts: [usize; 2]) -> fmha::Result<()> {
        let mut views = self.inputs.try_map(|tensor| Ok(tensor.view()))?;
        let [k, second] = starts.map(|start| views.k.offset(start));
        views.k = k;
        views.v = (!plan.problem().values_in_keys()).then_some(second);
        views.compressed_k = plan.problem().compressed().map(|_| second);
        let tensors = (views.for_run(&mut self.out).lse(&mut self.lse))
            .set(self.page_offsets.as_ref(), Tensors::page_offsets)
            .set(self.skip_counts.as_mut(), Tensors::skip_counts);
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
        let keys =
            (0..shape.batch()).flat_map(|at| (0..shape.kv_len(at)).map(move |key| (at, key)));
        (keys.flat_map(in_heads(shape.kv_heads)))
            .map(move |row| data.k_row(shape, problem, copy * copy_len, row))
    });
    Ok((
        data.q.upload_with(device, sizes.q, q_rows)?,
        data.caches.upload_with(device, caches_len, k_rows)?,
    ))
}
