//! Plans, and running them.

mod device_input;
mod index_input;
mod pointers;
mod scale_input;
mod tensors;

use std::borrow::Cow;
use std::ffi::c_void;
use std::fmt;

pub use pointers::Pointers;
pub use tensors::Tensors;

use crate::dispatch::{Dispatch, Loaded};
use crate::problem::{Checked, Operands};
use crate::{Device, Problem, Result, StepSize, StreamRef, Workspace};

/// A checked [`Problem`] with its kernels loaded, made by [`Device::plan`].
///
/// Running a plan only launches kernels: decode, prefill, or both for a packed batch of short and
/// long sequences. It never allocates, copies, synchronises or loads, so a CUDA graph can capture it.
/// A plan has no state that runs change: threads may share it, each with its own stream and workspace.
///
/// # Input on the device
///
/// Lengths, offsets, page ids and scales are read on the device, where no error can be returned. One
/// that cannot be honoured, such as a length past the cache or a page outside the pool, makes its
/// sequence's output and LSE NaN. The other sequences stay right, and nothing is accessed out of bounds.
/// [`Plan::check`] names the entry.
pub struct Plan {
    device: Device,
    problem: Problem,
    checked: Checked,
    operands: Operands,
    dispatch: Dispatch,
    kernels: Loaded,
}

impl Plan {
    pub(crate) fn new(
        device: Device,
        problem: Problem,
        checked: Checked,
        dispatch: Dispatch,
        kernels: Loaded,
    ) -> Self {
        Self { device, problem, operands: checked.operands(), checked, dispatch, kernels }
    }

    /// The problem that it computes.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The size of the smallest workspace that a run accepts.
    pub fn workspace_bytes(&self) -> usize {
        self.dispatch.workspace_bytes()
    }

    /// The [names](crate::KernelInfo::name) of the attention kernels that a run launches, in order.
    /// Small kernels that go with them, such as split-KV's combine, are left out.
    pub fn kernel_names(&self) -> Vec<&'static str> {
        self.dispatch.kernel_names()
    }

    /// Queues attention on `stream`, after checking each tensor's type, size and device.
    ///
    /// It returns before the work is done. As with any kernel, results are undefined if work on
    /// another stream writes these tensors meanwhile. Runs that share a [`Workspace`] take turns.
    pub fn run<'a>(
        &self,
        stream: impl Into<StreamRef<'a>>,
        tensors: Tensors<'_>,
        workspace: &mut Workspace,
    ) -> Result<()> {
        let stream = stream.into();
        self.device.check_owns("stream", stream.origin)?;
        self.device.check_owns("workspace", workspace.buffer().device().origin())?;
        let step = self.in_step(tensors.step_size(&self.checked))?;
        let pointers = Pointers {
            workspace: workspace.address(),
            workspace_bytes: workspace.bytes(),
            ..tensors.pointers(&self.device, &step.operands)?
        };
        workspace.claim(stream)?;
        // SAFETY: the stream and all the memory belong to this context, each tensor is large enough,
        // and the workspace's other runs come first. Freeing a buffer waits for the work that uses it.
        stream.launch_using(tensors.views(), || unsafe {
            self.launch(stream.handle, &step, &pointers)
        })
    }

    /// Queues attention on a `CUstream`, where null is the default stream.
    ///
    /// It checks that the tensors present are those that the problem calls for, that addresses are
    /// aligned, and that the workspace is large enough.
    ///
    /// # Safety
    /// - `stream` is a live stream of the plan's context.
    /// - Each address is memory of that context with at least as many elements as
    ///   [`Problem::sizes`] gives for the run's [extents](Pointers::step), and stays allocated until the work is done.
    /// - The outputs and the workspace overlap neither each other nor any input.
    /// - The workspace's first [`Workspace::HEADER_BYTES`] were zeroed before its first run, and
    ///   nothing but runs, one at a time, has written to it since. With a
    ///   [`workspace_header`](Pointers::workspace_header), that holds for the header instead.
    pub unsafe fn run_raw(&self, stream: *mut c_void, pointers: &Pointers) -> Result<()> {
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promises.
        unsafe { self.launch(stream, &self.in_step(pointers.step)?, pointers) }
    }

    /// Makes the checks of [`Plan::run`] on the tensors, then reads back the lengths, offsets, page
    /// tables, lists, scales and score offsets, and names the first that is bad or past the problem's
    /// bounds, as are sinks and slopes that are NaN or +inf. Page ids and block scales
    /// that the lists and the length, causal, window and chunk rules hide from all of a sequence's
    /// queries may hold anything, and so may the page ids of compressed entries that no query sees. No
    /// entry of a list is bad: one out of range is no key.
    ///
    /// This waits for the device, so it is for debugging and for input from outside.
    pub fn check(&self, tensors: &Tensors<'_>) -> Result<()> {
        let step = tensors.step_size(&self.checked);
        let pointers = tensors.pointers(&self.device, &self.in_step(step)?.operands)?;
        // SAFETY: the tensors are borrowed, belong to this context and are large enough.
        unsafe { self.check_raw(&Pointers { step, ..pointers }) }
    }

    /// [`Plan::check`] for device addresses. It needs no workspace.
    ///
    /// # Safety
    /// The lengths, offsets, page tables, lists, scales, score offsets, sinks and slopes, where given, are memory of
    /// the plan's context with at least as many elements as [`Problem::sizes`] gives.
    pub unsafe fn check_raw(&self, pointers: &Pointers) -> Result<()> {
        let step = self.in_step(pointers.step)?;
        step.check(pointers)?;
        // SAFETY: the caller's promise.
        unsafe { device_input::check(self.device.driver(), &step.problem, pointers) }
    }

    fn in_step(&self, size: StepSize) -> Result<Step<'_>> {
        let problem = self.problem.in_step(&self.checked, size)?;
        let operands = match &problem {
            Cow::Borrowed(_) => Cow::Borrowed(&self.operands),
            Cow::Owned(problem) => Cow::Owned(problem.operands()),
        };
        Ok(Step { problem, operands })
    }

    /// # Safety
    /// As for [`Plan::run_raw`].
    unsafe fn launch(
        &self,
        stream: fmha_driver::Stream,
        step: &Step<'_>,
        pointers: &Pointers,
    ) -> Result<()> {
        step.check(pointers)?;
        pointers.check_workspace(self.workspace_bytes())?;
        let smaller = matches!(step.problem, Cow::Owned(_)).then_some(&*step.problem);
        // SAFETY: the caller's promises, and the kernels are those that `dispatch` chose.
        unsafe {
            self.dispatch.launch(self.device.driver(), &self.kernels, stream, smaller, pointers)
        }
    }
}

/// What one run computes, and asks of its tensors. They are borrowed if they are the plan's own.
struct Step<'a> {
    problem: Cow<'a, Checked>,
    operands: Cow<'a, Operands>,
}

impl Step<'_> {
    fn check(&self, pointers: &Pointers) -> Result<()> {
        pointers.check_tensors(&self.operands)?;
        self.problem.check_lengths(pointers.kv_lens != 0, pointers.last_page_lens != 0)
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Plan")
            .field("device", &self.device)
            .field("problem", &self.problem)
            .field("kernels", &self.kernel_names())
            .finish_non_exhaustive()
    }
}
