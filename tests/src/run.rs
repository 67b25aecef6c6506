//! A sample on a device: its buffers, plan, stream and workspace.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use fmha::internal::workspace_buffer;
use fmha::{Buffer, Device, Element, Graph, Plan, Pointers, Problem, Stream, Tensors, Workspace};

use crate::outputs::{LSE_POISON, Outputs};
use crate::sample::{HostTensor, POISON, Sample};

/// Poisoned elements after the output and the LSE, to catch a write past their ends.
const GUARD: usize = 64;

/// A 16-bit tensor that starts `lead` elements into its buffer.
pub struct DeviceTensor {
    pub buffer: Buffer<u16>,
    pub lead: usize,
}

/// The tensors of a [`Sample`], and room for its results.
pub struct Buffers {
    pub q: DeviceTensor,
    pub k: DeviceTensor,
    pub v: Option<DeviceTensor>,
    pub out: DeviceTensor,
    pub lse: Option<Buffer<f32>>,
    pub kv_lens: Option<Buffer<i32>>,
    pub page_table: Option<Buffer<i32>>,
    pub sinks: Option<Buffer<f32>>,
    pub slopes: Option<Buffer<f32>>,
}

/// All that it takes to run a sample.
pub struct Run {
    pub plan: Plan,
    /// Shared, so that a capture can hold it while the rest is borrowed.
    pub stream: Rc<Stream>,
    pub buffers: Buffers,
    pub workspace: Workspace,
}

impl DeviceTensor {
    fn upload(device: &Device, tensor: &HostTensor) -> fmha::Result<Self> {
        Ok(Self { buffer: device.upload(&tensor.buffer)?, lead: tensor.lead })
    }

    fn view(&self) -> fmha::View<'_> {
        self.buffer.view().offset(self.lead)
    }

    fn address(&self) -> u64 {
        self.buffer.address() + (self.lead * size_of::<u16>()) as u64
    }
}

impl Buffers {
    pub fn new(device: &Device, sample: &Sample) -> Result<Self> {
        fn upload<T: Element>(device: &Device, data: Option<&[T]>) -> Result<Option<Buffer<T>>> {
            Ok(data.map(|data| device.upload(data)).transpose()?)
        }
        let sizes = sample.problem.sizes()?;
        let out = device.upload(&vec![POISON; sample.out_lead + sizes.out + GUARD])?;
        let lse = sample.wants_lse.then(|| vec![f32::from_bits(LSE_POISON); sizes.lse + GUARD]);
        Ok(Self {
            q: DeviceTensor::upload(device, &sample.q)?,
            k: DeviceTensor::upload(device, &sample.k)?,
            v: sample.v.as_ref().map(|v| DeviceTensor::upload(device, v)).transpose()?,
            out: DeviceTensor { buffer: out, lead: sample.out_lead },
            lse: upload(device, lse.as_deref())?,
            kv_lens: upload(device, sample.kv_lens.as_deref())?,
            page_table: upload(device, sample.page_table.as_deref())?,
            sinks: upload(device, sample.sinks.as_deref())?,
            slopes: upload(device, sample.slopes.as_deref())?,
        })
    }

    /// Puts another sample of the same problem at the same addresses.
    pub fn refill(&mut self, sample: &Sample) -> Result<()> {
        fn write<T: Element>(buffer: Option<&mut Buffer<T>>, data: Option<&[T]>) -> Result<()> {
            match (buffer, data) {
                (Some(buffer), Some(data)) => Ok(buffer.write(data)?),
                (None, None) => Ok(()),
                _ => bail!("the two samples have different tensors"),
            }
        }
        self.q.buffer.write(&sample.q.buffer)?;
        self.k.buffer.write(&sample.k.buffer)?;
        write(self.v.as_mut().map(|v| &mut v.buffer), sample.v.as_ref().map(|v| &v.buffer[..]))?;
        write(self.kv_lens.as_mut(), sample.kv_lens.as_deref())?;
        write(self.page_table.as_mut(), sample.page_table.as_deref())?;
        write(self.sinks.as_mut(), sample.sinks.as_deref())?;
        write(self.slopes.as_mut(), sample.slopes.as_deref())
    }

    pub fn tensors(&mut self) -> Tensors<'_> {
        let v = self.v.as_ref().unwrap_or(&self.k);
        let out = self.out.buffer.view_mut().offset(self.out.lead);
        let mut tensors = Tensors::new(self.q.view(), self.k.view(), v.view(), out);
        if let Some(lse) = &mut self.lse {
            tensors = tensors.lse(lse);
        }
        if let Some(kv_lens) = &self.kv_lens {
            tensors = tensors.kv_lens(kv_lens);
        }
        if let Some(page_table) = &self.page_table {
            tensors = tensors.page_table(page_table);
        }
        if let Some(sinks) = &self.sinks {
            tensors = tensors.sinks(sinks);
        }
        if let Some(slopes) = &self.slopes {
            tensors = tensors.alibi_slopes(slopes);
        }
        tensors
    }

    /// Reads the results, and poisons them again for the next run.
    pub fn take_outputs(&mut self, problem: &Problem) -> Result<Outputs> {
        let out = self.out.buffer.to_vec()?;
        self.out.buffer.write(&vec![POISON; out.len()])?;
        let lse = self.lse.as_ref().map(Buffer::to_vec).transpose()?;
        if let Some(lse) = &mut self.lse {
            lse.write(&vec![f32::from_bits(LSE_POISON); lse.len()])?;
        }
        Ok(Outputs { problem: problem.clone(), out, out_lead: self.out.lead, lse })
    }
}

impl Run {
    pub fn new(device: &Device, sample: &Sample) -> Result<Self> {
        Self::with_buffers(device, &sample.problem, Buffers::new(device, sample)?)
    }

    pub fn with_buffers(device: &Device, problem: &Problem, buffers: Buffers) -> Result<Self> {
        let plan = device.plan(problem)?;
        let workspace = spoilt_workspace(device, plan.workspace_bytes())?;
        Ok(Self { plan, stream: Rc::new(device.stream()?), buffers, workspace })
    }

    /// Runs a valid sample once and judges the result.
    pub fn verified(device: &Device, sample: &Sample) -> Result<Outputs> {
        let verify = || -> Result<Outputs> {
            let mut run = Self::new(device, sample)?;
            run.plan.check(&run.buffers.tensors())?;
            let outputs = run.once()?;
            outputs.judge(sample)?;
            Ok(outputs)
        };
        verify().with_context(|| format!("on {} SMs", device.info().sm_count))
    }

    pub fn launch(&mut self) -> fmha::Result<()> {
        self.plan.run(&*self.stream, self.buffers.tensors(), &mut self.workspace)
    }

    /// Waits for what was launched, checks the workspace and takes the results.
    pub fn finish(&mut self) -> Result<Outputs> {
        self.stream.synchronize()?;
        expect_zero_header(&mut self.workspace)?;
        self.buffers.take_outputs(self.plan.problem())
    }

    pub fn once(&mut self) -> Result<Outputs> {
        self.launch()?;
        self.finish()
    }

    /// Records one run.
    pub fn capture(&mut self) -> Result<Graph> {
        Ok(Rc::clone(&self.stream).capture(|| self.launch())?)
    }

    /// The arguments for [`Plan::run_raw`].
    pub fn pointers(&self) -> Pointers {
        let Buffers { q, k, v, out, lse, kv_lens, page_table, sinks, slopes } = &self.buffers;
        let v = v.as_ref().unwrap_or(k);
        let mut pointers = Pointers::new(q.address(), k.address(), v.address(), out.address());
        pointers.lse = lse.as_ref().map_or(0, Buffer::address);
        pointers.kv_lens = kv_lens.as_ref().map_or(0, Buffer::address);
        pointers.page_table = page_table.as_ref().map_or(0, Buffer::address);
        pointers.sinks = sinks.as_ref().map_or(0, Buffer::address);
        pointers.alibi_slopes = slopes.as_ref().map_or(0, Buffer::address);
        pointers.workspace = self.workspace.address();
        pointers.workspace_bytes = self.workspace.bytes();
        pointers
    }
}

/// A workspace whose body reads as NaN, or as a huge count.
pub fn spoilt_workspace(device: &Device, bytes: usize) -> Result<Workspace> {
    let mut workspace = device.workspace(bytes)?;
    workspace_buffer(&mut workspace).fill(Workspace::HEADER_BYTES.min(bytes).., 0xff)?;
    Ok(workspace)
}

pub fn expect_zero_header(workspace: &mut Workspace) -> Result<()> {
    let mut header = vec![0; Workspace::HEADER_BYTES.min(workspace.bytes())];
    workspace_buffer(workspace).read_at(0, &mut header)?;
    match header.iter().position(|&byte| byte != 0) {
        Some(index) => bail!("byte {index} of the workspace header was left at {}", header[index]),
        None => Ok(()),
    }
}
