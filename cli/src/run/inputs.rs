//! The tensors of `fmha run`, read into memory.

use anyhow::{Result, bail, ensure};
use fmha::{Error, Problem, internal};
use safetensors::Dtype;

use super::entries::Entries;
use super::input_file::Entry;
use super::lengths::{self, Lengths};
use super::scores;

/// Tensors that fit their problem, with every length and visible page id in range.
pub struct Inputs {
    pub q: Vec<u16>,
    pub k: Vec<u16>,
    /// With none, V is a view of K.
    pub v: Option<Vec<u16>>,
    pub lengths: Lengths,
    pub page_table: Option<Vec<i32>>,
    pub sinks: Option<Vec<f32>>,
    pub alibi_slopes: Option<Vec<f32>>,
    /// There is at most one of the two biases.
    pub f32_bias: Option<Vec<f32>>,
    pub half_bias: Option<Vec<u16>>,
    /// A bit for each key.
    pub mask: Option<Vec<u32>>,
    pub scale: Option<Vec<f32>>,
}

impl Inputs {
    pub fn read(entries: &Entries<'_>, problem: &Problem, lengths: Lengths) -> Result<Self> {
        let is_f32 = |bias: &Entry<'_>| bias.dtype() == Dtype::F32;
        Ok(Self {
            // These come first, so that a bad one is refused before the cache is read.
            scale: entries.scale.map(read_scale).transpose()?,
            page_table: (entries.page_table)
                .map(|table| read_page_table(table, problem, &lengths))
                .transpose()?,
            q: entries.q.read()?,
            k: entries.k.read()?,
            v: read(entries.v)?,
            lengths,
            sinks: read(entries.sinks)?,
            alibi_slopes: read(entries.alibi_slopes)?,
            f32_bias: read(entries.bias.filter(is_f32))?,
            half_bias: read(entries.bias.filter(|bias| !is_f32(bias)))?,
            mask: entries.mask.as_ref().map(scores::read_packed_mask).transpose()?,
        })
    }
}

fn read<T: bytemuck::Pod>(entry: Option<Entry<'_>>) -> Result<Option<Vec<T>>> {
    entry.map(|entry| entry.read()).transpose()
}

fn read_scale(entry: Entry<'_>) -> Result<Vec<f32>> {
    let scale = entry.read::<f32>()?;
    ensure!(scale[0].is_finite(), "`scale` is {}, but must be finite", scale[0]);
    Ok(scale)
}

fn read_page_table(table: Entry<'_>, problem: &Problem, lengths: &Lengths) -> Result<Vec<i32>> {
    let as_written = table.read_integers()?;
    let page_table = lengths::narrow(&as_written)?;
    let indices = internal::Indices {
        page_table: &page_table,
        kv_lens: lengths.kv_lens.as_deref().unwrap_or_default(),
        cu_seqlens_q: lengths.cu_seqlens_q.as_deref().unwrap_or_default(),
        cu_seqlens_k: &[],
    };
    match internal::check_indices(problem, &indices) {
        Ok(()) => Ok(page_table),
        Err(Error::BadPage { sequence, entry, pages, .. }) => {
            let value = as_written[sequence * table.shape()[1] + entry];
            bail!("page_table[{sequence}][{entry}] is {value}, but the pool has {pages} pages")
        }
        Err(error) => Err(error.into()),
    }
}
