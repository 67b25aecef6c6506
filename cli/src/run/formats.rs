//! What the types and widths of a file's rows say: DeepSeek's formats, and MLA's parts apart.

use anyhow::{Result, bail, ensure};
use fmha::{Cache, Problem, RowFormat, Strides};
use safetensors::Dtype;

use super::entries::Entries;

const PE_DIM: usize = 64;

/// The columns of a head, of which `q` has so many.
pub fn head_dim(entries: &Entries<'_>, q_width: usize) -> usize {
    q_width + entries.q_pe.map_or(0, |_| PE_DIM)
}

/// Checks the width of `k`, and the parts that are apart. `problem` has the other extents of `q` and `k`.
pub fn add(entries: &Entries<'_>, problem: Problem) -> Result<Problem> {
    for (pe, rest) in [(entries.q_pe, entries.q), (entries.k_pe, entries.k)] {
        let Some(pe) = pe else { continue };
        ensure!(
            pe.dtype() == rest.dtype(),
            pe.wrong_type(&format!("{}'s {}", rest.name, rest.type_name()))
        );
        let shape = [&rest.shape()[..rest.shape().len() - 1], &[PE_DIM]].concat();
        ensure!(
            pe.shape() == shape,
            pe.wrong_shape(&format!("{shape:?}, to match `{}`", rest.name))
        );
    }
    let (k, dim) = (entries.k, problem.head_dim());
    let format = match (k.dtype(), k.shape().last()) {
        (Dtype::U8, Some(656)) => RowFormat::DeepSeekV32,
        (Dtype::U8, Some(584)) => RowFormat::DeepSeekV4,
        (Dtype::U8, _) => {
            bail!(k.wrong_shape("[..., 656] or [..., 584], since u8 is for DeepSeek's rows"))
        }
        (_, width) => {
            let (wanted, less) = entries
                .k_pe
                .map_or((dim, ""), |_| (dim.saturating_sub(PE_DIM), " less `k_pe`'s 64"));
            ensure!(
                width == Some(&wanted),
                k.wrong_shape(&format!("[..., D] with q's D = {dim}{less}"))
            );
            RowFormat::Plain
        }
    };
    let problem = (problem.with_row_format(format))
        .with_q_pe_apart(entries.q_pe.is_some())
        .with_k_pe_apart(entries.k_pe.is_some());
    Ok(match unpadded_pages(&problem, problem.cache())? {
        Some(strides) => problem.with_k_strides(strides),
        None => problem,
    })
}

/// The strides of a `cache` of DeepSeek-V4's rows, whose pages a file does not pad.
pub fn unpadded_pages(problem: &Problem, cache: Cache) -> Result<Option<Strides>> {
    if problem.row_format() != RowFormat::DeepSeekV4 {
        return Ok(None);
    }
    let tokens = match cache {
        Cache::Paged { page_size, .. } | Cache::Slots { page_size, .. } => page_size,
        _ => cache.max_len(),
    };
    ensure!(
        tokens.is_multiple_of(2),
        "a page or sequence has {tokens} rows of 584 bytes, but must have an even number"
    );
    Ok(Some(Strides::new(584 * tokens, 0, 0)))
}

/// The columns of `k` that are values, unless an option says.
pub fn default_value_dim(entries: &Entries<'_>, problem: &Problem) -> usize {
    let is_latent = problem.row_format() != RowFormat::Plain || entries.k_pe.is_some();
    if is_latent { problem.head_dim().min(512) } else { problem.head_dim() }
}
