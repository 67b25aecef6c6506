//! A step's tensors on the device.

use bytemuck::Pod;
use fmha::{Buffer, Device, Plan, Stream, Tensors, Workspace};

use super::data::{Data, Q_START};
use crate::half_float;

pub struct Buffers {
    q: Buffer<u16>,
    /// K and V of every copy in turn, filled with the noise from its start.
    pub caches: Buffer<u16>,
    kv_lens: Option<Buffer<i32>>,
    cu_seqlens_q: Option<Buffer<i32>>,
    pub page_table: Option<Buffer<i32>>,
    alibi_slopes: Option<Buffer<f32>>,
    bias: Option<Bias>,
    pub mask: Option<Buffer<u32>>,
    pub out: Buffer<u16>,
    pub lse: Buffer<f32>,
    workspace: Workspace,
}

enum Bias {
    Input(Buffer<u16>),
    F32(Buffer<f32>),
}

impl Buffers {
    /// The output starts as NaN, so that an unwritten element shows.
    pub fn new(device: &Device, plan: &Plan, data: &Data, caches_len: usize) -> fmha::Result<Self> {
        let (problem, noise) = (plan.problem(), &data.noise);
        let sizes = problem.sizes()?;
        let bias = match (sizes.bias, &data.wide_noise) {
            (0, _) => None,
            (len, Some(wide)) => Some(Bias::F32(wide.upload(device, 0, len)?)),
            (len, None) => Some(Bias::Input(noise.upload(device, 0, len)?)),
        };
        let is_paged = problem.page_table_stride().is_some();
        let mut out = device.zeros(sizes.out)?;
        out.fill(.., half_float::NAN)?;
        Ok(Self {
            q: noise.upload(device, Q_START, sizes.q)?,
            caches: noise.upload(device, 0, caches_len)?,
            kv_lens: upload_if_any(device, &data.kv_lens)?,
            cu_seqlens_q: upload_if_any(device, &data.cu_seqlens_q)?,
            page_table: is_paged.then(|| device.upload(&data.page_table)).transpose()?,
            alibi_slopes: upload_if_any(device, &data.alibi_slopes)?,
            bias,
            mask: upload_if_any(device, &data.mask)?,
            out,
            lse: device.zeros(sizes.lse)?,
            workspace: device.workspace(plan.workspace_bytes())?,
        })
    }

    /// Queues the step on the K and V that start at these elements.
    pub fn launch(&mut self, plan: &Plan, stream: &Stream, starts: [usize; 2]) -> fmha::Result<()> {
        let [k, v] = starts.map(|start| self.caches.view().offset(start));
        let mut tensors = Tensors::new(&self.q, k, v, &mut self.out).lse(&mut self.lse);
        if let Some(kv_lens) = &self.kv_lens {
            tensors = tensors.kv_lens(kv_lens);
        }
        if let Some(cu_seqlens_q) = &self.cu_seqlens_q {
            tensors = tensors.cu_seqlens_q(cu_seqlens_q);
        }
        if let Some(page_table) = &self.page_table {
            tensors = tensors.page_table(page_table);
        }
        if let Some(alibi_slopes) = &self.alibi_slopes {
            tensors = tensors.alibi_slopes(alibi_slopes);
        }
        if let Some(mask) = &self.mask {
            tensors = tensors.mask(mask);
        }
        tensors = match &self.bias {
            Some(Bias::Input(bias)) => tensors.bias(bias),
            Some(Bias::F32(bias)) => tensors.bias(bias),
            None => tensors,
        };
        plan.run(stream, tensors, &mut self.workspace)
    }
}

fn upload_if_any<T: Pod>(device: &Device, values: &[T]) -> fmha::Result<Option<Buffer<T>>> {
    (!values.is_empty()).then(|| device.upload(values)).transpose()
}
