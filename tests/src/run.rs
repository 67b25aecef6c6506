//! A sample on a device: its buffers, plan, stream and workspace.

use std::rc::Rc;

use anyhow::{Context, Result, bail};
use fmha::{Device, Graph, Plan, Pointers, Problem, Stream, Workspace};

use crate::buffers::Buffers;
use crate::outputs::Outputs;
use crate::sample::Sample;

/// All that it takes to run a sample.
pub struct Run {
    pub plan: Plan,
    /// Shared, so that a capture can hold it while the rest is borrowed.
    pub stream: Rc<Stream>,
    pub buffers: Buffers,
    pub workspace: Workspace,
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

    /// Replays a graph that was captured from this run, and takes the results.
    pub fn replay(&mut self, graph: &Graph) -> Result<Outputs> {
        // SAFETY: the graph was captured from this run, which owns all that it uses.
        unsafe { graph.replay(&*self.stream) }?;
        self.finish()
    }

    /// The arguments for [`Plan::run_raw`].
    pub fn pointers(&self) -> Pointers {
        let mut pointers = self.buffers.pointers();
        pointers.workspace = self.workspace.address();
        pointers.workspace_bytes = self.workspace.bytes();
        pointers
    }
}

/// A workspace whose body reads as NaN, or as a huge count.
pub fn spoilt_workspace(device: &Device, bytes: usize) -> Result<Workspace> {
    let mut workspace = device.workspace(bytes)?;
    // SAFETY: the header stays zero.
    unsafe { workspace.buffer_mut() }.fill(Workspace::HEADER_BYTES.min(bytes).., 0xff)?;
    Ok(workspace)
}

pub fn expect_zero_header(workspace: &mut Workspace) -> Result<()> {
    let mut header = vec![0; Workspace::HEADER_BYTES.min(workspace.bytes())];
    workspace.buffer().read_at(0, &mut header)?;
    match header.iter().position(|&byte| byte != 0) {
        Some(index) => bail!("byte {index} of the workspace header was left at {}", header[index]),
        None => Ok(()),
    }
}
