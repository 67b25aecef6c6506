//! `fmha run`: attention from one safetensors file to another.

mod args;
mod caches;
mod compressed;
mod compute;
mod entries;
mod formats;
mod input_file;
mod inputs;
mod lengths;
mod lists;
mod numbers;
mod output_file;
mod scales;
mod scores;
mod shapes;

use anyhow::{Context, Error, Result, anyhow};
use fmha::{DType, Problem};
use safetensors::Dtype;
use safetensors::tensor::TensorView;

pub use args::{Args, TENSORS_HELP};

use crate::device::Choice;
use crate::options::Layout;
use crate::{limits, progress};
use compute::{Outputs, PER_ROW};
use entries::Entries;
use input_file::InputFile;
use lengths::Lengths;
use output_file::OutputFile;

pub fn main(args: &Args) -> Result<()> {
    let in_input = || args.input.display().to_string();
    let in_output = || format!("cannot write {}", args.out.display());

    // Everything that the header and the lengths can show is refused before the rest is read.
    let file = InputFile::open(&args.input).with_context(in_input)?;
    let entries = Entries::of(&file).with_context(in_input)?;
    let (problem, lengths) = describe(&file, &entries, args)
        .map_err(|error| suggest_layout(error, &file, &entries, args))?;
    let total_bytes = check_sizes(&file, &entries, &problem, args)?;
    let output = OutputFile::prepare(&args.out, &args.input).with_context(in_output)?;
    let opened = (args.device != Choice::Reference).then(|| args.device.open()).transpose()?;
    if let Some(opened) = &opened {
        opened.device.supports(&problem)?;
        let on_device = format!("the tensors on {}", opened.name);
        limits::check(&on_device, total_bytes, opened.device.info().memory_bytes)?;
    }

    let inputs = progress::during("reading", || inputs::read(&entries, &problem, lengths))?;
    args.idle(&entries).for_each(progress::note);
    if let Some(opened) = &opened
        && args.device == Choice::Auto
    {
        opened.announce();
    }
    let outputs = progress::during("computing", || match &opened {
        Some(opened) => compute::on_device(&opened.device, &problem, &inputs, args.row_stats),
        None => compute::by_reference(&problem, &inputs, args.row_stats),
    })?;
    drop(inputs);
    progress::during("writing", || output.write(&serialize(&entries, &problem, &outputs)?))
        .with_context(in_output)?;
    if let Some(skipped) = outputs.skipped {
        progress::note(format_args!("{skipped}"));
    }
    Ok(())
}

/// Checks the whole problem. It reads only the lengths, and those only if the file is within its
/// limit.
fn describe(file: &InputFile, entries: &Entries<'_>, args: &Args) -> Result<(Problem, Lengths)> {
    let problem = shapes::problem(entries, args)?;
    limits::check("the input tensors", file.tensor_bytes(), limits::FILE_BYTES)?;
    let lengths = Lengths::read(entries, &problem)?;
    let problem = lengths.bound(problem);
    lists::check_padding(entries, &problem)?;
    let problem = scales::add(entries, problem)?;
    Ok((scores::add_bias_and_mask(entries, problem)?, lengths))
}

/// Adds to the error of [`describe`] if the other layout has none.
fn suggest_layout(error: Error, file: &InputFile, entries: &Entries<'_>, args: &Args) -> Error {
    let (layout, advice) = match args.options.layout {
        Layout::Bshd => (Layout::Bhsd, "--layout bhsd, which has heads before tokens as SDPA does"),
        Layout::Bhsd => (Layout::Bshd, "--layout bshd, the default, which has tokens before heads"),
    };
    let mut other = args.clone();
    other.options.layout = layout;
    match describe(file, entries, &other) {
        Ok(_) => anyhow!("{error:#}; the shapes fit {advice}"),
        Err(_) => error,
    }
}

/// Holds what is made from the inputs to its limit, and gives the memory that a device needs.
fn check_sizes(
    file: &InputFile,
    entries: &Entries<'_>,
    problem: &Problem,
    args: &Args,
) -> Result<usize> {
    let mut input_bytes = file.tensor_bytes();
    // Both may grow: each short row of a mask takes a word, and a single column is repeated.
    let held = [
        entries
            .bias
            .map(|bias| (bias, "as the kernels read it", scores::bias_bytes(&bias, problem))),
        entries
            .mask
            .map(|mask| (mask, "packed into words", scores::packed_mask_bytes(&mask, problem))),
    ];
    for (tensor, form, bytes) in held.into_iter().flatten() {
        limits::check(&format!("`{}`, {form},", tensor.name), bytes, limits::FILE_BYTES)?;
        input_bytes = input_bytes - tensor.bytes() + bytes;
    }
    let sizes = problem.sizes()?;
    let row_bytes = size_of::<f32>() * if args.row_stats { 3 } else { 1 };
    let output_bytes = sizes.out * problem.out_dtype().bytes() + sizes.lse * row_bytes;
    limits::check("the output tensors", output_bytes, limits::FILE_BYTES)?;
    Ok(input_bytes + output_bytes)
}

fn out_type(problem: &Problem) -> Dtype {
    if problem.out_dtype() == DType::F16 { Dtype::F16 } else { Dtype::BF16 }
}

fn serialize(entries: &Entries<'_>, problem: &Problem, outputs: &Outputs) -> Result<Vec<u8>> {
    let row_shape = entries.row_shape();
    let out_shape = [row_shape, &[problem.value_dim()]].concat();
    let out = TensorView::new(out_type(problem), out_shape, bytemuck::cast_slice(&outputs.out))?;

    let mut tensors = vec![("out", out)];
    for (name, values) in PER_ROW.into_iter().zip(&outputs.per_row) {
        let view = TensorView::new(Dtype::F32, row_shape.to_vec(), bytemuck::cast_slice(values))?;
        tensors.push((name, view));
    }
    let counts = outputs.skipped.map(|skipped| [skipped.tiles, skipped.seen].map(i64::from));
    if let Some(counts) = &counts {
        let view = TensorView::new(Dtype::I64, vec![counts.len()], bytemuck::cast_slice(counts))?;
        tensors.push(("skip_counts", view));
    }
    Ok(safetensors::serialize(tensors, None)?)
}
