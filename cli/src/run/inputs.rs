//! The tensors of `fmha run`, read into memory.

use std::convert::identity;

use anyhow::{Result, bail};
use fmha::{Error, Problem, reference};

use super::entries::Entries;
use super::input_file::Entry;
use super::lengths::Lengths;
use super::numbers::narrow;
use super::{lists, scales, scores};
use crate::tensors::Elements::{self, Bytes, Floats, Ints};
use crate::tensors::Named;

/// Tensors that fit their problem, with every length and visible page id in range.
pub fn read(entries: &Entries<'_>, problem: &Problem, lengths: Lengths) -> Result<Named<Elements>> {
    let floats = |entry: Option<Entry<'_>>, rule, allowed: fn(f32) -> bool| {
        entry.map(|entry| entry.read_floats_that_are(rule, allowed).map(Floats)).transpose()
    };
    let lists =
        |entry: Option<Entry<'_>>| entry.map(|it| lists::read(&it, &lengths).map(Ints)).transpose();
    let table =
        |entry: Option<Entry<'_>>| entry.map(|it| it.read_integers(narrow).map(Ints)).transpose();
    let rows = |entry: Option<Entry<'_>>| entry.as_ref().map(Entry::read_elements).transpose();

    // These come first, so that a bad one is refused before the cache is read.
    let [q_scale, k_scale, v_scale] = scales::read(entries, problem)?.map(|it| it.map(Floats));
    let small = Named {
        q_scale,
        k_scale,
        v_scale,
        scale: floats(entries.scale, "finite", f32::is_finite)?,
        sinks: floats(entries.sinks, "finite or -inf", |sink| sink < f32::INFINITY)?,
        alibi_slopes: floats(entries.alibi_slopes, "finite", f32::is_finite)?,
        indices: lists(entries.indices)?,
        compressed_indices: lists(entries.compressed_indices)?,
        index_lens: table(entries.index_lens)?,
        compressed_index_lens: table(entries.compressed_index_lens)?,
        page_table: table(entries.page_table)?,
        compressed_page_table: table(entries.compressed_page_table)?,
        cu_seqlens_q: lengths.cu_seqlens_q.map(Ints),
        cu_seqlens_k: lengths.cu_seqlens_k.map(Ints),
        kv_lens: lengths.kv_lens.map(Ints),
        ..Named::new(Bytes(Vec::new()), Bytes(Vec::new()), |_| None)
    };
    check_pages(entries, problem, &small.for_reference())?;
    Ok(Named {
        q: entries.q.read_elements()?,
        k: entries.k.read_elements()?,
        v: rows(entries.v)?,
        q_pe: rows(entries.q_pe)?,
        k_pe: rows(entries.k_pe)?,
        compressed_k: rows(entries.compressed_k)?,
        score_offsets: entries.score_offsets.map(|it| it.read_floats().map(Floats)).transpose()?,
        bias: entries.bias.map(|bias| scores::read_bias(&bias, problem)).transpose()?,
        mask: entries
            .mask
            .map(|mask| scores::read_packed_mask(&mask, problem).map(Ints))
            .transpose()?,
        ..small
    })
}

/// Names a page id outside its pool as the file has it, which may be too large for an i32.
fn check_pages(
    entries: &Entries<'_>,
    problem: &Problem,
    on_host: &reference::Inputs<'_>,
) -> Result<()> {
    let mut tables =
        [entries.page_table, entries.compressed_page_table].into_iter().flatten().peekable();
    // Without these there is nothing left to check, and the batch may be too long to walk.
    if tables.peek().is_none() && entries.index_lens.or(entries.compressed_index_lens).is_none() {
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
