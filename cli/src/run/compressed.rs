//! The pool of compressed entries that a file's header and `--compress-ratio` describe.

use anyhow::{Context, Result, bail, ensure};
use fmha::{Compressed, Problem};

use super::entries::Entries;
use super::{Args, caches, lists};

/// The file's pool, if it has one. `problem` has the shapes of `q` and `k`.
pub fn pool(entries: &Entries<'_>, args: &Args, problem: &Problem) -> Result<Option<Compressed>> {
    let Some(pool) = &entries.compressed_k else {
        if let Some(other) = entries.compressed_page_table.or(entries.compressed_indices) {
            bail!("tensor `compressed_k` is missing, and `{}` needs it", other.name);
        }
        ensure!(
            args.compress_ratio.is_none(),
            "tensor `compressed_k` is missing, and --compress-ratio needs it"
        );
        return Ok(None);
    };
    let ratio = (args.compress_ratio)
        .context("--compress-ratio is missing, and `compressed_k` needs it")?;
    ensure!(
        entries.v.is_none(),
        "tensor `v` cannot be used with `compressed_k`, whose values are in its keys"
    );

    let (cache, kv_heads) = match &entries.compressed_page_table {
        Some(table) => caches::pages(pool, table, args, problem.batch())?,
        None => {
            let other_form = "pages with `compressed_page_table`";
            caches::dense(pool, other_form, args, problem.batch())?
        }
    };
    let (k_heads, dim) = (problem.kv_heads(), problem.head_dim());
    ensure!(
        kv_heads == k_heads && pool.shape().last() == Some(&dim),
        pool.wrong_shape(&format!("laid out as `k` is, with Hkv = {k_heads} and D = {dim}"))
    );

    let compressed = Compressed::new(cache, ratio);
    Ok(Some(match &entries.compressed_indices {
        Some(indices) => compressed.with_indices(lists::count(indices, entries, problem)?),
        None => compressed,
    }))
}
