//! The parameters of lists and of the compressed pool. The kernels' `mask` module explains the terms.

use bytemuck::Zeroable;
use fmha_abi::{Compressed, Config, Divisor, List};

use super::layout::{paging, per_token, side, tensor};
use crate::problem::{Checked, CheckedCompressed};
use crate::{Cache, ListLens, Strides};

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

/// The lists of a `cache`, if they have a `len`.
pub(super) fn list(
    problem: &Checked,
    cache: Cache,
    len: Option<usize>,
    lens: Option<ListLens>,
) -> List {
    let Some(len) = len else { return List::zeroed() };
    List {
        tensor: per_token(problem, len),
        len: len as u32,
        given: 1,
        slots: if let Cache::Slots { .. } = cache { cache.max_len() as u32 } else { 0 },
        padding: 0,
        lens: match lens {
            Some(ListLens::PerSequence) => tensor(Strides::new(1, 0, 0), size_of::<i32>()),
            Some(ListLens::PerQuery) | None => per_token(problem, 1),
        },
    }
}

pub(super) fn compressed(problem: &Checked, cache: fmha_abi::Cache) -> Compressed {
    let Some(pool) = problem.compressed else { return Compressed::zeroed() };
    Compressed {
        ratio: Divisor::new(pool.ratio as u32),
        capacity: capacity(pool, problem.limits.keys) as u32,
        list: list(problem, pool.cache, pool.indices, pool.index_lens),
        paging: paging(pool.cache, problem.shape.batch, None),
        cache,
        side: side(problem, pool.cache, pool.strides),
    }
}
