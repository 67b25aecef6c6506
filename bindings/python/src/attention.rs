//! Plans and launches attention.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::arguments::Arguments;
use crate::error::{Error, Result};
use crate::gpu::Gpu;
use crate::memory::{Memory, pointer};
use crate::options::Options;
use crate::scales::Scales;
use crate::tensor::{Kind, Tensor};

/// Queues a `fmha._launch.Call` on `stream`, writing to `out` and `lse` and adding to `skip_counts`.
///
/// A run uses the stream's workspace. One that is being captured gets its own from the graph's pool, like
/// `out`, so that the graph may replay beside any other work.
#[pyfunction]
pub(crate) fn attention<'py>(
    gpu: &Gpu,
    stream: usize,
    call: &Bound<'py, PyAny>,
    out: &Bound<'py, PyAny>,
    lse: Option<&Bound<'py, PyAny>>,
    skip_counts: Option<&Bound<'py, PyAny>>,
) -> Result<()> {
    let arguments = Arguments::read(gpu, call)?;
    let like = out;
    let out =
        Tensor::read(gpu, "out", out, &[arguments.q.kind.of_output()], &arguments.out_axes())?;
    let lse_axes = arguments.lse_axes();
    let optional = |name, object: Option<_>, kind, axes: &[_]| {
        object.map(|object| Tensor::read_contiguous(gpu, name, object, kind, axes)).transpose()
    };
    let lse = optional("lse", lse, Kind::F32, &lse_axes)?;
    let skip_counts = optional("skip_counts", skip_counts, Kind::I32, &[("counts", Some(2))])?;
    let options = call.extract::<Options>()?;
    if options.bounds_queries() && !arguments.has_packed_queries() {
        return Err(Error::wrong_value("max_q_len is given, but needs cu_seqlens_q"));
    }
    let problem = arguments.problem(&options, &out)?;
    let (scales, problem) = Scales::read(gpu, call.extract()?, problem, &arguments.k, &lse_axes)?;
    // Once its kernels are loaded, a plan is a little arithmetic. Making one for each call leaves no
    // cache to miss, or to grow, when lengths change at every step.
    let plan = options.budgeted(&gpu.device)?.as_ref().unwrap_or(&gpu.device).plan(&problem)?;

    let mut memory = Memory::new(gpu);
    let mut pointers = arguments.pointers(&mut memory)?;
    scales.add_pointers(&mut pointers, &mut memory)?;
    pointers.out = memory.address(&out)?;
    if pointers.out != 0 && [pointers.q, pointers.k, pointers.v].contains(&pointers.out) {
        return Err(Error::wrong_value("out is an input too, but must have memory of its own"));
    }
    pointers.lse = memory.address(&lse)?;
    pointers.skip_counts = memory.address(&skip_counts)?;
    let bytes = plan.workspace_bytes();
    let mut run = |workspace, header| {
        (pointers.workspace, pointers.workspace_bytes) = (workspace, bytes);
        pointers.workspace_header = header;
        // SAFETY: the stream and the tensors are PyTorch's, on the plan's device, and the problem
        // has the tensors' own extents and strides. An output that overlaps an input gets only wrong numbers.
        // PyTorch reuses memory in stream order. The header is zero, and it and the workspace serve only this stream.
        unsafe { plan.run_raw(pointer(stream), &pointers) }
    };
    // CUDA cannot capture the default stream.
    if stream != 0
        // SAFETY: the stream is PyTorch's, and a `Gpu` lives as long as the process.
        && let Some(header) = unsafe { gpu.device.graph_header(pointer(stream)) }?
    {
        let as_bytes =
            [("dtype", like.py().import("torch")?.getattr("uint8")?)].into_py_dict(like.py())?;
        let workspace = like.call_method("new_empty", (bytes,), Some(&as_bytes))?;
        let axes = [("bytes", Some(bytes))];
        let workspace = Tensor::read_contiguous(gpu, "workspace", &workspace, Kind::U8, &axes)?;
        run(memory.address(&workspace)?, header)?;
    } else {
        gpu.with_workspace(stream, bytes, |workspace| run(workspace.address(), 0))?;
    }
    memory.publish([&out].into_iter().chain(&lse).chain(&skip_counts))
}
