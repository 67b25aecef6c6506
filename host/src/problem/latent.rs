//! The limits of the forms that DeepSeek's models are served in: parts apart, their formats, and lists of slots.

use std::fmt::Display;

use super::limits::{refuse_any, refuse_transposed};
use super::{Cache, DeepSeek, LATENT_DIM, PE_DIM, POSITION_BITS, Problem, below};
use crate::{DType, Error, Result};

pub(super) fn check(problem: &Problem) -> Result<()> {
    let kv = &problem.kv;
    if kv.q_pe_apart {
        check_16_bits("dtype", problem.dtype(), "with q_pe apart")?;
        expect("head_dim", problem.head_dim(), LATENT_DIM + PE_DIM, "with q_pe apart")?;
        refuse_transposed(problem, "false with q_pe apart")?;
    }
    if kv.k_pe_apart {
        check_16_bits("cache_dtype", problem.cache_dtype(), "with k_pe apart")?;
        check_latent(problem, LATENT_DIM + PE_DIM, "with k_pe apart")?;
        refuse_any([("compressed", kv.compressed.is_some())], "unset with k_pe apart")?;
    }
    DeepSeek::of(problem.row_format()).map_or(Ok(()), |format| check_format(problem, format))?;
    check_lists(problem)
}

fn check_format(problem: &Problem, format: DeepSeek) -> Result<()> {
    let with = &format!("with the row format {:?}", problem.row_format());
    expect("dtype", problem.dtype(), DType::Bf16, with)?;
    expect("cache_dtype", problem.cache_dtype(), DType::E4m3, with)?;
    check_latent(problem, format.head_dim, with)?;
    refuse_any([("k_scale", problem.k_scale().is_some())], "unset when rows hold their scales")?;
    if !format.has_footer {
        return Ok(());
    }
    expect("kv_heads", problem.kv_heads(), 1, with)?;
    if let Cache::Packed { .. } = problem.cache() {
        return Err(Error::invalid("cache", "packed", format_args!("dense or in pages {with}")));
    }
    let pool = problem.resolved_compressed().map(|it| ("compressed_strides", it.cache, it.strides));
    for (argument, cache, strides) in
        pool.into_iter().chain([("k_strides", problem.cache(), problem.k_strides())])
    {
        let (pages, tokens) = cache.extents(problem.batch());
        if pages > 1 && strides.outer < format.page_bytes(tokens) {
            let allowed =
                format_args!("at least {}, a page's rows and scales", format.page_bytes(tokens));
            return Err(Error::invalid(
                argument,
                format_args!("{} on the outer axis", strides.outer),
                allowed,
            ));
        }
    }
    Ok(())
}

fn check_latent(problem: &Problem, head_dim: usize, with: &str) -> Result<()> {
    expect("head_dim", problem.head_dim(), head_dim, with)?;
    expect("value_dim", problem.value_dim(), LATENT_DIM, with)?;
    expect("values_in_keys", problem.values_in_keys(), true, with)
}

fn check_lists(problem: &Problem) -> Result<()> {
    let (kv, pool) = (&problem.kv, problem.resolved_compressed());
    let main =
        (["indices", "index_lens", "pages * page_size"], kv.cache, kv.indices, kv.index_lens);
    let names =
        ["compressed_indices", "compressed_index_lens", "compressed_pages * compressed_page_size"];
    let second = pool.map(|pool| (names, pool.cache, pool.indices, pool.index_lens));
    for ([indices, index_lens, slots], cache, count, lens) in second.into_iter().chain([main]) {
        refuse_any([(index_lens, lens.is_some() && count.is_none())], "unset without lists")?;
        if let Cache::Slots { .. } = cache {
            count.ok_or_else(|| Error::invalid(indices, "unset", "set for a cache of slots"))?;
            below(slots, cache.max_len(), POSITION_BITS)?;
        }
    }
    let Cache::Slots { .. } = kv.cache else { return Ok(()) };
    if pool.is_some_and(|pool| !matches!(pool.cache, Cache::Slots { .. })) {
        return Err(Error::invalid(
            "compressed_cache",
            "read by position",
            "of slots, as the main cache is",
        ));
    }
    let (rules, scores) = (&problem.rules, &problem.scores);
    let by_position = [
        ("causal", rules.causal),
        ("window", problem.window() != (None, None)),
        ("chunk", rules.chunk.is_some()),
        ("bias", scores.bias.is_some()),
        ("mask", scores.mask.is_some()),
        ("alibi_slopes", scores.alibi_slopes.is_some()),
        ("appended_keys", problem.counting.appended_keys > 0),
    ];
    refuse_any(by_position, "unset for a cache of slots, whose keys have no position")
}

fn check_16_bits(argument: &'static str, dtype: DType, with: &str) -> Result<()> {
    match dtype.is_8_bit() {
        true => Err(Error::invalid(argument, dtype, format_args!("bf16 or f16 {with}"))),
        false => Ok(()),
    }
}

fn expect<T: PartialEq + Display>(
    argument: &'static str,
    found: T,
    wanted: T,
    with: &str,
) -> Result<()> {
    match found == wanted {
        true => Ok(()),
        false => Err(Error::invalid(argument, found, format_args!("{wanted} {with}"))),
    }
}
