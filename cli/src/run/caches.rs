//! The cache that a tensor of keys describes. Each kind comes with its number of heads.

use anyhow::{Result, bail, ensure};
use fmha::Cache;

use super::Args;
use super::entries::Entries;
use super::input_file::Entry;

/// The error for a wrong rank also offers `other_form`.
pub fn dense(k: &Entry<'_>, other_form: &str, args: &Args, batch: usize) -> Result<(Cache, usize)> {
    let axes = args.options.layout.shape_text(["B", "Sk", "Hkv", "D"]);
    let extents = k.extents(&format!("{axes}, or {other_form}"))?;
    let [sequences, tokens, kv_heads, _] = args.options.layout.arrange(extents);
    ensure!(sequences == batch, k.wrong_shape(&format!("{axes} with q's B = {batch}")));
    Ok((Cache::dense(tokens), kv_heads))
}

pub fn paged(
    entries: &Entries<'_>,
    args: &Args,
    table: &Entry<'_>,
    batch: usize,
) -> Result<(Cache, usize)> {
    let cache = pages(&entries.k, table, args, batch)?;
    ensure!(entries.kv_lens.is_some(), "tensor `kv_lens` is missing, and `page_table` needs it");
    ensure!(!args.v_transposed, "--v-transposed is for a dense cache, not for `page_table`");
    Ok(cache)
}

pub fn pages(
    k: &Entry<'_>,
    table: &Entry<'_>,
    args: &Args,
    batch: usize,
) -> Result<(Cache, usize)> {
    let axes = args.options.layout.shape_text(["pages", "page", "Hkv", "D"]);
    let extents = k.extents(&format!("{axes}, since there is a `{}`", table.name))?;
    let [pages, page_size, kv_heads, _] = args.options.layout.arrange(extents);

    table.check_integers()?;
    let expected = format!("[B,n] with q's B = {batch}");
    let [rows, table_width] = table.extents(&expected)?;
    ensure!(rows == batch, table.wrong_shape(&expected));
    Ok((Cache::paged(pages, page_size, table_width), kv_heads))
}

pub fn slots(k: &Entry<'_>, entries: &Entries<'_>, args: &Args) -> Result<(Cache, usize)> {
    let by_position =
        [entries.page_table, entries.compressed_page_table, entries.kv_lens, entries.cu_seqlens_k];
    if let Some(other) = by_position.into_iter().flatten().next() {
        bail!("tensor `{}` cannot be used with --slots", other.name);
    }
    let axes = args.options.layout.shape_text(["pages", "page", "Hkv", "D"]);
    let extents = k.extents(&format!("{axes} with --slots"))?;
    let [pages, page_size, kv_heads, _] = args.options.layout.arrange(extents);
    Ok((Cache::slots(pages, page_size), kv_heads))
}

pub fn packed(
    entries: &Entries<'_>,
    args: &Args,
    cu_seqlens: &Entry<'_>,
    batch: usize,
) -> Result<(Cache, usize)> {
    if let Some(other) = entries.page_table.or(entries.kv_lens) {
        bail!("tensor `{}` cannot be used with `cu_seqlens_k`", other.name);
    }
    ensure!(!args.v_transposed, "--v-transposed is for a dense cache, not for `cu_seqlens_k`");
    let [tokens, kv_heads, _] = entries.k.extents("[Tk,Hkv,D], since there is a `cu_seqlens_k`")?;

    cu_seqlens.check_integers()?;
    let expected = format!("[B+1] with q's B = {batch}");
    let [edges] = cu_seqlens.extents(&expected)?;
    ensure!(edges.checked_sub(1) == Some(batch), cu_seqlens.wrong_shape(&expected));
    Ok((Cache::packed(tokens), kv_heads))
}
