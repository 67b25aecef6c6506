//! The tensors of `fmha run` in memory, and attention over them.

use anyhow::{Result, bail};
use fmha::{Device, Error, Problem, Tensors, internal, reference};

use super::entries::Entries;
use super::input_file::Entry;
use crate::half_float;

/// Tensors that fit their problem, with every length and visible page id in range.
pub struct Inputs {
    q: Vec<u16>,
    k: Vec<u16>,
    /// With none, V is a view of K.
    v: Option<Vec<u16>>,
    kv_lens: Option<Vec<i32>>,
    page_table: Option<Vec<i32>>,
    sinks: Option<Vec<f32>>,
    alibi_slopes: Option<Vec<f32>>,
}

pub struct Outputs {
    pub out: Vec<u16>,
    pub lse: Vec<f32>,
}

impl Inputs {
    pub fn read(entries: &Entries<'_>, problem: &Problem) -> Result<Self> {
        // These come first, so that a bad one is refused before the cache is read.
        let kv_lens = entries.kv_lens.map(read_indices).transpose()?;
        let page_table = entries.page_table.map(read_indices).transpose()?;
        if let Some(kv_lens) = &kv_lens {
            let page_table = page_table.as_deref().unwrap_or_default();
            internal::check_lengths_and_pages(problem, kv_lens, page_table)
                .or_else(|error| restate(error, entries))?;
        }
        Ok(Self {
            q: entries.q.read()?,
            k: entries.k.read()?,
            v: entries.v.map(|v| v.read()).transpose()?,
            kv_lens,
            page_table,
            sinks: entries.sinks.map(|sinks| sinks.read()).transpose()?,
            alibi_slopes: entries.alibi_slopes.map(|slopes| slopes.read()).transpose()?,
        })
    }

    /// Computes in f64, and rounds once at the end.
    pub fn attend_by_reference(&self, problem: &Problem) -> Result<Outputs> {
        let mut inputs =
            reference::Inputs::new(&self.q, &self.k, self.v.as_ref().unwrap_or(&self.k));
        if let Some(kv_lens) = &self.kv_lens {
            inputs = inputs.kv_lens(kv_lens);
        }
        if let Some(page_table) = &self.page_table {
            inputs = inputs.page_table(page_table);
        }
        if let Some(sinks) = &self.sinks {
            inputs = inputs.sinks(sinks);
        }
        if let Some(slopes) = &self.alibi_slopes {
            inputs = inputs.alibi_slopes(slopes);
        }
        let exact = reference::attention(problem, &inputs)?;
        Ok(Outputs {
            out: exact.out.iter().map(|&value| half_float::round(problem.dtype(), value)).collect(),
            lse: exact.lse.iter().map(|&value| value as f32).collect(),
        })
    }

    pub fn attend_on(&self, device: &Device, problem: &Problem) -> Result<Outputs> {
        let (plan, sizes) = (device.plan(problem)?, problem.sizes()?);
        let (q, k) = (device.upload(&self.q)?, device.upload(&self.k)?);
        let v = upload(device, self.v.as_deref())?;
        let kv_lens = upload(device, self.kv_lens.as_deref())?;
        let page_table = upload(device, self.page_table.as_deref())?;
        let sinks = upload(device, self.sinks.as_deref())?;
        let slopes = upload(device, self.alibi_slopes.as_deref())?;
        let (mut out, mut lse) = (device.zeros(sizes.out)?, device.zeros(sizes.lse)?);
        let mut workspace = device.workspace(plan.workspace_bytes())?;

        let mut tensors = Tensors::new(&q, &k, v.as_ref().unwrap_or(&k), &mut out).lse(&mut lse);
        if let Some(kv_lens) = &kv_lens {
            tensors = tensors.kv_lens(kv_lens);
        }
        if let Some(page_table) = &page_table {
            tensors = tensors.page_table(page_table);
        }
        if let Some(sinks) = &sinks {
            tensors = tensors.sinks(sinks);
        }
        if let Some(slopes) = &slopes {
            tensors = tensors.alibi_slopes(slopes);
        }
        let stream = device.stream()?;
        plan.run(&stream, tensors, &mut workspace)?;
        stream.synchronize()?;
        Ok(Outputs { out: out.to_vec()?, lse: lse.to_vec()? })
    }
}

fn upload<T: fmha::Element>(
    device: &Device,
    data: Option<&[T]>,
) -> Result<Option<fmha::Buffer<T>>> {
    Ok(data.map(|data| device.upload(data)).transpose()?)
}

/// Reads lengths or page ids as i32. One that does not fit becomes -1, which is never valid either,
/// and is harmless in a page-table entry that no query sees.
fn read_indices(entry: Entry<'_>) -> Result<Vec<i32>> {
    Ok(entry.read_integers()?.into_iter().map(|index| index.try_into().unwrap_or(-1)).collect())
}

/// Gives a bad length or page id as the file has it, before it was narrowed.
fn restate(error: Error, entries: &Entries<'_>) -> Result<()> {
    match (error, entries.kv_lens, entries.page_table) {
        (Error::BadLength { sequence, max, .. }, Some(kv_lens), _) => {
            let value = kv_lens.read_integers()?[sequence];
            bail!("kv_lens[{sequence}] is {value}, but must be from 0 to {max}")
        }
        (Error::BadPage { sequence, entry, pages, .. }, _, Some(table)) => {
            let value = table.read_integers()?[sequence * table.shape()[1] + entry];
            bail!("page_table[{sequence}][{entry}] is {value}, but the pool has {pages} pages")
        }
        (error, ..) => Err(error.into()),
    }
}
