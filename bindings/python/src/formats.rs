//! What the type and the width of a cache's rows say of its format.

use fmha::{Problem, RowFormat, Strides};

use crate::error::{Error, Result};
use crate::tensor::{Kind, Tensor};

/// The last columns of an MLA head, which may be apart.
pub(crate) const PE_DIM: usize = 64;
/// Those before them, which are also its values.
pub(crate) const LATENT_DIM: usize = 512;

pub(crate) const CACHE_AXES: [&str; 4] = ["batch or pages", "tokens", "heads", "dim"];

/// Declares the format and the strides of `k`, and of its last columns if they are apart.
pub(crate) fn declare(
    problem: Problem,
    k: &Tensor<'_>,
    k_pe: Option<&Tensor<'_>>,
) -> Result<Problem> {
    let wanted = problem.head_dim().saturating_sub(k_pe.map_or(0, |_| PE_DIM));
    let format = match (k.kind, k.shape[3]) {
        (Kind::U8 | Kind::E4m3, 656) => RowFormat::DeepSeekV32,
        (Kind::U8 | Kind::E4m3, 584) => RowFormat::DeepSeekV4,
        (Kind::U8, width) => {
            return Err(wrong_width(k, width, "656 or 584, since uint8 is for DeepSeek's rows"));
        }
        (_, width) if width != wanted => return Err(wrong_width(k, width, wanted)),
        _ => RowFormat::Plain,
    };
    let problem = problem
        .with_cache_dtype(k.dtype())
        .with_row_format(format)
        .with_k_strides(strides(k, format)?);
    Ok(match k_pe {
        Some(k_pe) => problem.with_k_pe_strides(k_pe.row_strides()?),
        None => problem,
    })
}

/// Those of a `cache` in a `format`. A page of DeepSeek-V4's is one run of bytes, whatever its shape says.
pub(crate) fn strides(cache: &Tensor<'_>, format: RowFormat) -> Result<Strides> {
    let strides = cache.row_strides()?;
    if format == RowFormat::DeepSeekV4 && cache.shape[1] > 1 && strides.token != cache.shape[3] {
        let (name, step) = (cache.name, strides.token);
        return Err(Error::wrong_value(format_args!(
            "{name} has {step} bytes from one token to the next, but must have 584"
        )));
    }
    Ok(strides)
}

fn wrong_width(k: &Tensor<'_>, width: usize, wanted: impl std::fmt::Display) -> Error {
    Error::wrong_value(format_args!(
        "{} has {width} on its dim axis, but must have {wanted}",
        k.name
    ))
}
