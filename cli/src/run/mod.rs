//! `fmha run`: attention from one safetensors file to another.

mod args;
mod compute;
mod entries;
mod input_file;
mod output_file;

use anyhow::{Context, Result};
use fmha::Problem;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

pub use args::{Args, TENSORS_HELP};

use crate::device::Choice;
use crate::{limits, progress};
use compute::{Inputs, Outputs};
use entries::Entries;
use input_file::InputFile;
use output_file::OutputFile;

pub fn main(args: &Args) -> Result<()> {
    let in_input = || args.input.display().to_string();
    let in_output = || format!("cannot write {}", args.out.display());

    // Everything that the header alone can show is refused before any tensor is read.
    args.refuse_unsupported()?;
    let file = InputFile::open(&args.input).with_context(in_input)?;
    let entries = Entries::of(&file).with_context(in_input)?;
    let problem = entries.problem(args)?;
    let total_bytes = check_sizes(&file, &problem)?;
    let output = OutputFile::prepare(&args.out, &args.input).with_context(in_output)?;
    let opened = (args.device != Choice::Reference).then(|| args.device.open()).transpose()?;
    if let Some(opened) = &opened {
        opened.device.supports(&problem)?;
        let on_device = format!("the tensors on {}", opened.name);
        limits::check(&on_device, total_bytes, opened.device.info().memory_bytes)?;
    }

    let inputs = progress::during("reading", || Inputs::read(&entries, &problem))?;
    if let Some(opened) = &opened
        && args.device == Choice::Auto
    {
        opened.announce();
    }
    let outputs = progress::during("computing", || match &opened {
        Some(opened) => inputs.attend_on(&opened.device, &problem),
        None => inputs.attend_by_reference(&problem),
    })?;
    drop(inputs);
    progress::during("writing", || output.write(&serialize(&entries, &problem, &outputs)?))
        .with_context(in_output)
}

/// Holds the inputs and the outputs to their limit, and gives their size together.
fn check_sizes(file: &InputFile, problem: &Problem) -> Result<usize> {
    let sizes = problem.sizes()?;
    let output_bytes = sizes.out * problem.dtype().bytes() + sizes.lse * size_of::<f32>();
    limits::check("the input tensors", file.tensor_bytes(), limits::FILE_BYTES)?;
    limits::check("`out` and `lse`", output_bytes, limits::FILE_BYTES)?;
    Ok(file.tensor_bytes() + output_bytes)
}

fn serialize(entries: &Entries<'_>, problem: &Problem, outputs: &Outputs) -> Result<Vec<u8>> {
    let lse_shape = entries.q.shape()[..3].to_vec();
    let out_shape = [&lse_shape[..], &[problem.value_dim()]].concat();
    let out = TensorView::new(entries.q.dtype(), out_shape, bytemuck::cast_slice(&outputs.out))?;
    let lse = TensorView::new(Dtype::F32, lse_shape, bytemuck::cast_slice(&outputs.lse))?;
    Ok(safetensors::serialize([("out", out), ("lse", lse)], None)?)
}
