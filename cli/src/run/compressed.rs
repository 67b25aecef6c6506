//! The pool of compressed entries that a file's header and `--compress-ratio` describe.

use anyhow::{Context, Result, bail, ensure};
use fmha::{Compressed, Problem};
use fmha_conformance::SetIfSome;

use super::entries::Entries;
use super::{Args, caches, formats, lists};

/// The file's pool, if it has one. `problem` has the shapes of `q` and `k`.
pub fn pool(entries: &Entries<'_>, args: &Args, problem: &Problem) -> Result<Option<Compressed>> {
    let Some(pool) = &entries.compressed_k else {
        if let Some(other) = entries
            .compressed_page_table
            .or(entries.compressed_indices)
            .or(entries.compressed_index_lens)
        {
            bail!("tensor `compressed_k` is missing, and `{}` needs it", other.name);
        }
        ensure!(
            args.compress_ratio.is_none(),
            "tensor `compressed_k` is missing, and --compress-ratio needs it"
        );
        return Ok(None);
    };
    let ratio = (args.compress_ratio.or(args.slots.then_some(1)))
        .context("--compress-ratio is missing, and `compressed_k` needs it")?;
    ensure!(
        entries.v.is_none(),
        "tensor `v` cannot be used with `compressed_k`, whose values are in its keys"
    );

    let (cache, kv_heads) = match &entries.compressed_page_table {
        _ if args.slots => caches::slots(pool, entries, args)?,
        Some(table) => caches::pages(pool, table, args, problem.batch())?,
        None => {
            let other_form = "pages with `compressed_page_table`";
            caches::dense(pool, other_form, args, problem.batch())?
        }
    };
    let (k_heads, dim) = (problem.kv_heads(), entries.k.shape().last().copied().unwrap_or(0));
    ensure!(
        kv_heads == k_heads && pool.shape().last() == Some(&dim),
        pool.wrong_shape(&format!("laid out as `k` is, with Hkv = {k_heads} and D = {dim}"))
    );

    let count =
        entries.compressed_indices.map(|it| lists::count(&it, entries, problem)).transpose()?;
    let lens = entries
        .compressed_index_lens
        .map(|it| lists::lens_shape(&it, entries, problem))
        .transpose()?;
    let compressed = Compressed::new(cache, ratio)
        .set(count, Compressed::with_indices)
        .set(lens, Compressed::with_index_lens);
    Ok(Some(compressed.set(formats::unpadded_pages(problem, cache)?, Compressed::with_strides)))
}
