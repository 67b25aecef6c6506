//! The tensors of `fmha run`, read into memory.

use std::convert::identity;

use anyhow::{Result, bail};
use fmha::{Error, Problem, reference};
use fmha_conformance::SetIfSome;

use super::entries::Entries;
use super::input_file::Entry;
use super::lengths::Lengths;
use super::numbers::narrow;
use super::{lists, scales, scores};
use crate::elements::Elements;

/// Tensors that fit their problem, with every length and visible page id in range.
pub struct Inputs {
    pub q: Elements,
    pub k: Elements,
    /// With none, values are in keys.
    pub v: Option<Elements>,
    pub lengths: Lengths,
    pub page_table: Option<Vec<i32>>,
    pub sinks: Option<Vec<f32>>,
    pub alibi_slopes: Option<Vec<f32>>,
    pub bias: scores::Bias,
    /// A bit for each key.
    pub mask: Option<Vec<u32>>,
    pub scale: Option<Vec<f32>>,
    pub indices: Option<Vec<i32>>,
    pub compressed_k: Option<Elements>,
    pub compressed_page_table: Option<Vec<i32>>,
    pub compressed_indices: Option<Vec<i32>>,
    /// Those of Q, K and V.
    pub scales: [Option<Vec<f32>>; 3],
    pub score_offsets: Option<Vec<f32>>,
}

impl Inputs {
    pub fn read(entries: &Entries<'_>, problem: &Problem, lengths: Lengths) -> Result<Self> {
        // These come first, so that a bad one is refused before the cache is read.
        let scale = read_floats(entries.scale, "finite", f32::is_finite)?;
        let sinks = read_floats(entries.sinks, "finite or -inf", |sink| sink < f32::INFINITY)?;
        let alibi_slopes = read_floats(entries.alibi_slopes, "finite", f32::is_finite)?;
        let scales = scales::read(entries, problem)?;
        let read_lists = |entry: Entry<'_>| lists::read(&entry, &lengths);
        let indices = entries.indices.map(read_lists).transpose()?;
        let compressed_indices = entries.compressed_indices.map(read_lists).transpose()?;
        let read_page_table = |table: Entry<'_>| table.read_integers(narrow);
        let page_table = entries.page_table.map(read_page_table).transpose()?;
        let compressed_page_table =
            entries.compressed_page_table.map(read_page_table).transpose()?;
        let on_host = reference::Inputs::default()
            .set(lengths.kv_lens.as_deref(), reference::Inputs::kv_lens)
            .set(page_table.as_deref(), reference::Inputs::page_table)
            .set(lengths.cu_seqlens_q.as_deref(), reference::Inputs::cu_seqlens_q)
            .set(lengths.cu_seqlens_k.as_deref(), reference::Inputs::cu_seqlens_k)
            .set(indices.as_deref(), reference::Inputs::indices)
            .set(compressed_page_table.as_deref(), reference::Inputs::compressed_page_table)
            .set(compressed_indices.as_deref(), reference::Inputs::compressed_indices);
        check_pages(entries, problem, &on_host)?;

        let bias = entries.bias.map(|bias| scores::read_bias(&bias, problem)).transpose()?;
        Ok(Self {
            q: entries.q.read_elements()?,
            k: entries.k.read_elements()?,
            v: entries.v.as_ref().map(Entry::read_elements).transpose()?,
            lengths,
            page_table,
            scale,
            indices,
            compressed_k: entries.compressed_k.as_ref().map(Entry::read_elements).transpose()?,
            compressed_page_table,
            compressed_indices,
            scales,
            score_offsets: entries.score_offsets.as_ref().map(Entry::read_floats).transpose()?,
            sinks,
            alibi_slopes,
            bias: bias.unwrap_or_default(),
            mask: entries.mask.map(|mask| scores::read_packed_mask(&mask, problem)).transpose()?,
        })
    }
}

fn read_floats(
    entry: Option<Entry<'_>>,
    rule: &str,
    allowed: fn(f32) -> bool,
) -> Result<Option<Vec<f32>>> {
    entry.map(|entry| entry.read_floats_that_are(rule, allowed)).transpose()
}

/// Names a page id outside its pool as the file has it, which may be too large for an i32.
fn check_pages(
    entries: &Entries<'_>,
    problem: &Problem,
    on_host: &reference::Inputs<'_>,
) -> Result<()> {
    let mut tables =
        [entries.page_table, entries.compressed_page_table].into_iter().flatten().peekable();
    // Without a table there is nothing left to check, and the batch may be too long to walk.
    if tables.peek().is_none() {
        return Ok(());
    }
    let checked = on_host.check_indices(problem);
    if let Err(Error::BadPage { argument, sequence, entry, pages, .. }) = checked
        && let Some(table) = tables.find(|table| table.name == argument)
    {
        let value = table.read_integers(identity)?[sequence * table.shape()[1] + entry];
        bail!("{argument}[{sequence}][{entry}] is {value}, but the pool has {pages} pages");
    }
    Ok(checked?)
}
