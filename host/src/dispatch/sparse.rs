//! The parameters of lists and of the compressed pool. The kernels' `mask` module explains the terms.

use bytemuck::Zeroable;
use fmha_abi::{Compressed, Config, Divisor, List};

use super::layout::{paging, per_token};
use crate::problem::{Checked, CheckedCompressed};

/// The most entries that a sequence of so many `keys` has.
fn capacity(pool: CheckedCompressed, keys: usize) -> usize {
    pool.cache.max_len().min(keys / pool.ratio)
}

/// The most columns of S that the pool takes, likewise.
pub(super) fn compressed_columns(problem: &Checked, keys: usize) -> usize {
    problem.compressed.map_or(0, |pool| pool.indices.unwrap_or(capacity(pool, keys)))
}

/// The most tiles that a row block reads: the pool's, and the cache's.
pub(super) fn tiles(problem: &Checked, config: Config, keys: usize) -> [u32; 2] {
    [compressed_columns(problem, keys), problem.indices.unwrap_or(keys)]
        .map(|columns| (columns as u32).div_ceil(config.keys))
}

pub(super) fn list(problem: &Checked, len: Option<usize>) -> List {
    let Some(len) = len else { return List::zeroed() };
    List { tensor: per_token(problem, len), len: len as u32, given: 1 }
}

pub(super) fn compressed(problem: &Checked, cache: fmha_abi::Cache) -> Compressed {
    let Some(pool) = problem.compressed else { return Compressed::zeroed() };
    Compressed {
        ratio: Divisor::new(pool.ratio as u32),
        capacity: capacity(pool, problem.limits.keys) as u32,
        list: list(problem, pool.indices),
        paging: paging(pool.cache, problem.shape.batch, None),
        cache,
    }
}
