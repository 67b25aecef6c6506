//! Attention over the tensors of `fmha run`.

use anyhow::Result;
use fmha::{DType, Device, Problem, Tensors, bf16, f16, reference};
use fmha_conformance::SetIfSome;

use crate::limits;
use crate::skipped::Skipped;
use crate::tensors::{Elements, Named};

pub struct Outputs {
    pub out: Vec<u16>,
    /// The LSE and, if they are wanted, the row max and the row sum, in the order of [`PER_ROW`].
    pub per_row: Vec<Vec<f32>>,
    /// Present with Skip-Softmax.
    pub skipped: Option<Skipped>,
}

/// The names of the outputs with an f32 for each row.
pub const PER_ROW: [&str; 3] = ["lse", "row_max", "row_sum"];

/// Computes in f64, and rounds once at the end. It has no tiles, and so skips none.
pub fn by_reference(
    problem: &Problem,
    inputs: &Named<Elements>,
    row_stats: bool,
) -> Result<Outputs> {
    let exact = reference::attention(problem, &inputs.for_reference())?;
    let to_half = |&value| match problem.out_dtype() {
        DType::F16 => f16::from_f64(value).to_bits(),
        _ => bf16::from_f64(value).to_bits(),
    };
    let to_f32 = |values: &Vec<f64>| limits::collect(values.iter().map(|&value| value as f32));
    let per_row = [exact.lse, exact.row_max, exact.row_sum];
    Ok(Outputs {
        out: limits::collect(exact.out.iter().map(to_half))?,
        per_row: per_row[..if row_stats { 3 } else { 1 }]
            .iter()
            .map(to_f32)
            .collect::<Result<_>>()?,
        skipped: problem.skip_softmax().map(|_| Skipped { tiles: 0, seen: 0 }),
    })
}

pub fn on_device(
    device: &Device,
    problem: &Problem,
    inputs: &Named<Elements>,
    row_stats: bool,
) -> Result<Outputs> {
    let (plan, sizes) = (device.plan(problem)?, problem.sizes()?);
    let inputs = inputs.try_map(|tensor| tensor.upload(device))?;
    let (mut out, mut lse) = (device.zeros(sizes.out)?, device.zeros(sizes.lse)?);
    let statistic = || row_stats.then(|| device.zeros(sizes.lse)).transpose();
    let (mut row_max, mut row_sum) = (statistic()?, statistic()?);
    let mut skip_counts =
        problem.skip_softmax().map(|_| device.zeros(sizes.skip_counts)).transpose()?;
    let mut workspace = device.workspace(plan.workspace_bytes())?;

    let tensors = (inputs.try_map(|tensor| Ok(tensor.view()))?.for_run(&mut out))
        .lse(&mut lse)
        .set(row_max.as_mut(), Tensors::row_max)
        .set(row_sum.as_mut(), Tensors::row_sum)
        .set(skip_counts.as_mut(), Tensors::skip_counts);
    if problem.dtype() == DType::Int8 {
        // Only the library knows which blocks hold a visible key, and so need a sound scale.
        plan.check(&tensors)?;
    }
    let stream = device.stream()?;
    plan.run(&stream, tensors, &mut workspace)?;
    stream.synchronize()?;

    let per_row = [lse].into_iter().chain(row_max).chain(row_sum).map(|values| values.to_vec());
    Ok(Outputs {
        out: out.to_vec()?,
        per_row: per_row.collect::<fmha::Result<_>>()?,
        skipped: skip_counts.as_ref().map(Skipped::read).transpose()?,
    })
}
