//! The limits that a problem must keep to.

use super::{
    Align, Cache, CheckedStrides, Counting, Problem, ScoreStrides, Shape, Splits, Strides,
    TransposedStrides, Values,
};
use crate::{DType, Error, Result};

/// Positions, and sums of two of them, fit in an `i32`.
pub(crate) const POSITION_BITS: u32 = 30;
/// Output rows and page ids fit in an `i32`.
pub(crate) const INDEX_BITS: u32 = 31;
/// TMA's limit on a stride in bytes.
const STRIDE_BITS: u32 = 40;
/// TMA's alignment, in bytes.
const STRIDE_ALIGNMENT: usize = 16;
const MAX_HEAD_DIM: usize = 576;
const MAX_HEAD_DIM_WITH_TRANSPOSED_V: usize = 512;
const MAX_VALUE_DIM: usize = 512;
const MAX_SPLITS: usize = 128;

pub(crate) fn below(argument: &'static str, value: usize, bits: u32) -> Result<()> {
    if (value as u64) < 1 << bits {
        Ok(())
    } else {
        Err(Error::invalid(argument, value, format_args!("below 2^{bits}")))
    }
}

fn positive(argument: &'static str, value: usize) -> Result<()> {
    if value > 0 { Ok(()) } else { Err(Error::invalid(argument, value, "at least 1")) }
}

pub(super) fn check_shape(problem: &Problem) -> Result<()> {
    let Shape { batch, heads, kv_heads, head_dim, value_dim, .. } = problem.shape;
    let q_len = problem.most_queries();
    below("batch", batch, INDEX_BITS)?;
    below("q_len", q_len, POSITION_BITS)?;
    positive("heads", heads)?;
    below("heads", heads, INDEX_BITS)?;
    match problem.shape.packed_queries {
        Some(tokens) => {
            below("packed_queries * heads", tokens.saturating_mul(heads), INDEX_BITS)?;
            below("batch * heads", batch.saturating_mul(q_len.min(1) * heads), INDEX_BITS)?;
        }
        None => {
            let rows = batch.saturating_mul(q_len).saturating_mul(heads);
            below("batch * q_len * heads", rows, INDEX_BITS)?;
        }
    }
    check_packed_rows_are_written(problem)?;
    if !heads.is_multiple_of(kv_heads) {
        let allowed = format_args!("a divisor of heads ({heads})");
        return Err(Error::invalid("kv_heads", kv_heads, allowed));
    }
    check_dim("head_dim", head_dim, MAX_HEAD_DIM)?;
    check_value_dim(value_dim)
}

/// With no sequence, or no room for a query, nothing is launched.
fn check_packed_rows_are_written(problem: &Problem) -> Result<()> {
    match problem.shape.packed_queries {
        None if problem.shape.zeroed_padding => {
            Err(Error::invalid("zeroed_padding", true, "false unless queries are packed"))
        }
        Some(1..) if problem.shape.batch == 0 && problem.shape.zeroed_padding => {
            Err(Error::invalid("batch", 0, "at least 1 when there is padding to zero"))
        }
        Some(1..) if problem.shape.batch > 0 && problem.limits().queries == 0 => Err(
            Error::invalid("q_len", 0, "at least 1 for packed queries with a bias, a mask or Sage"),
        ),
        _ => Ok(()),
    }
}

pub(crate) fn check_value_dim(dim: usize) -> Result<()> {
    check_dim("value_dim", dim, MAX_VALUE_DIM)
}

fn check_dim(argument: &'static str, dim: usize, most: usize) -> Result<()> {
    if (8..=most).contains(&dim) && dim.is_multiple_of(8) {
        return Ok(());
    }
    Err(Error::invalid(argument, dim, format_args!("a multiple of 8 from 8 to {most}")))
}

pub(super) fn refuse_transposed(problem: &Problem, allowed: &str) -> Result<()> {
    if problem.kv.v_transposed {
        Err(Error::invalid("v_transposed", true, allowed))
    } else {
        Ok(())
    }
}

/// Refuses the first of these `options` that is set.
pub(super) fn refuse_any<const N: usize>(
    options: [(&'static str, bool); N],
    allowed: &str,
) -> Result<()> {
    let set = options.into_iter().find(|&(_, is_set)| is_set);
    set.map_or(Ok(()), |(argument, _)| Err(Error::invalid(argument, "set", allowed)))
}

pub(super) fn check_cache(problem: &Problem) -> Result<()> {
    let refuse_table = |allowed| match problem.strides.page_table {
        Some(stride) => Err(Error::invalid("page_table_stride", stride, allowed)),
        None => Ok(()),
    };
    let capacity = problem.kv.cache.max_len();
    match problem.kv.cache {
        Cache::Dense { max_len } => {
            refuse_table("unset for a dense cache")?;
            below("max_len", max_len, POSITION_BITS)?;
        }
        Cache::Paged { pages, page_size, .. } => {
            refuse_transposed(problem, "false for a paged cache")?;
            below("pages", pages, INDEX_BITS)?;
            positive("page_size", page_size)?;
            below("page_size", page_size, POSITION_BITS)?;
            below("table_width * page_size", capacity, POSITION_BITS)?;
            below("page_table_stride", problem.strides.page_table.unwrap_or(0), INDEX_BITS)?;
        }
        Cache::Csr { pages, page_size, .. } => {
            refuse_table("unset for a CSR table")?;
            refuse_transposed(problem, "false for a paged cache")?;
            below("pages", pages, INDEX_BITS)?;
            positive("page_size", page_size)?;
            below("page_size", page_size, POSITION_BITS)?;
            below("entries * page_size", capacity, POSITION_BITS)?;
        }
        Cache::Slots { pages, page_size } => {
            refuse_table("unset for a cache of slots")?;
            below("pages", pages, INDEX_BITS)?;
            positive("page_size", page_size)?;
            below("page_size", page_size, POSITION_BITS)?;
            below("pages * page_size", capacity, POSITION_BITS)?;
        }
        Cache::Packed { tokens } => {
            refuse_table("unset for a packed cache")?;
            refuse_transposed(problem, "false for a packed cache")?;
            below("tokens", tokens, INDEX_BITS)?;
        }
    }
    if problem.max_kv_len() > capacity {
        let allowed = format_args!("at most {capacity}, which the cache holds for one sequence");
        return Err(Error::invalid("max_kv_len", problem.max_kv_len(), allowed));
    }
    below("max_kv_len", problem.max_kv_len(), POSITION_BITS)
}

pub(super) fn check_counting(problem: &Problem) -> Result<()> {
    let Counting { appended_keys, left_padding } = problem.counting;
    if appended_keys > problem.max_kv_len() {
        let allowed = format_args!("at most {}, the most keys of a sequence", problem.max_kv_len());
        return Err(Error::invalid("appended_keys", appended_keys, allowed));
    }
    match problem.kv.cache {
        _ if !left_padding => Ok(()),
        Cache::Dense { .. } | Cache::Paged { .. } => {
            refuse_transposed(problem, "false with left padding")
        }
        Cache::Csr { .. } | Cache::Packed { .. } | Cache::Slots { .. } => {
            Err(Error::invalid("left_padding", true, "false unless the cache is dense or paged"))
        }
    }
}

/// Both go by a key's position, in kernels that walk the keys in order.
pub(super) fn check_tail_mask_and_ranges(problem: &Problem) -> Result<()> {
    let (tail_mask, ranges) = (problem.scores.tail_mask, problem.rules.ranges);
    below("tail_mask", tail_mask, POSITION_BITS)?;
    below("batch * ranges", problem.shape.batch.max(1).saturating_mul(ranges), INDEX_BITS)?;
    if ranges > 0 && problem.rules.align != Align::BottomRight {
        return Err(Error::invalid("align", "top left", "bottom right with ranges"));
    }
    let is_sparse = problem.kv.indices.is_some() || problem.kv.compressed.is_some();
    for (argument, count) in [("tail_mask", tail_mask), ("ranges", ranges)] {
        if count > 0 && is_sparse {
            return Err(Error::invalid(argument, count, "0 with lists or a compressed pool"));
        }
    }
    Ok(())
}

/// Where V is, against the dims.
pub(super) fn check_values(problem: &Problem) -> Result<()> {
    let Shape { head_dim, value_dim, .. } = problem.shape;
    if problem.kv.values_in_keys {
        refuse_transposed(problem, "false when values are in keys")?;
        if problem.strides.v.is_some() {
            return Err(Error::invalid("v_strides", "set", "unset when values are in keys"));
        }
        if value_dim > head_dim {
            let allowed = format_args!("at most head_dim ({head_dim}) when values are in keys");
            return Err(Error::invalid("value_dim", value_dim, allowed));
        }
    }
    if problem.kv.v_transposed && head_dim > MAX_HEAD_DIM_WITH_TRANSPOSED_V {
        let allowed = format_args!("at most {MAX_HEAD_DIM_WITH_TRANSPOSED_V} when V is transposed");
        return Err(Error::invalid("head_dim", head_dim, allowed));
    }
    Ok(())
}

pub(super) fn check_compressed(problem: &Problem) -> Result<()> {
    let Some(pool) = problem.resolved_compressed() else { return Ok(()) };
    if !problem.kv.values_in_keys {
        return Err(Error::invalid("values_in_keys", false, "true with a compressed pool"));
    }
    let by_position = [
        ("bias", problem.scores.bias.is_some()),
        ("mask", problem.scores.mask.is_some()),
        ("alibi_slopes", problem.scores.alibi_slopes.is_some()),
    ];
    refuse_any(by_position, "unset with a compressed pool")?;
    if problem.rules.prefix > 0 {
        return Err(Error::invalid("prefix", problem.rules.prefix, "0 with a compressed pool"));
    }
    if !(1..=1 << POSITION_BITS).contains(&pool.ratio) {
        let allowed = format_args!("from 1 to 2^{POSITION_BITS}");
        return Err(Error::invalid("compress_ratio", pool.ratio, allowed));
    }
    match pool.cache {
        Cache::Dense { max_len } => below("compressed_max_len", max_len, POSITION_BITS)?,
        Cache::Paged { pages, page_size, .. } | Cache::Slots { pages, page_size } => {
            below("compressed_pages", pages, INDEX_BITS)?;
            positive("compressed_page_size", page_size)?;
            below("compressed_page_size", page_size, POSITION_BITS)?;
            let capacity = pool.cache.max_len();
            below("compressed_table_width * compressed_page_size", capacity, POSITION_BITS)?;
        }
        Cache::Csr { .. } => {
            return Err(Error::invalid("compressed_cache", "CSR", "dense, paged or of slots"));
        }
        Cache::Packed { .. } => {
            return Err(Error::invalid("compressed_cache", "packed", "dense, paged or of slots"));
        }
    }
    pool.indices.map_or(Ok(()), |count| check_list_length("compressed_indices", count))
}

fn check_list_length(argument: &'static str, count: usize) -> Result<()> {
    if count < 1 << POSITION_BITS {
        return Ok(());
    }
    let allowed = format_args!("below 2^{POSITION_BITS}");
    Err(Error::invalid(argument, format_args!("{count} long for each query"), allowed))
}

pub(super) fn check_options(problem: &Problem) -> Result<()> {
    if let Some(count) = problem.kv.indices {
        refuse_transposed(problem, "false with indices")?;
        check_list_length("indices", count)?;
    }
    if let Some(scale) = problem.scale
        && problem.scores.device_scale
    {
        return Err(Error::invalid("scale", scale, "unset when runs give it on the device"));
    }
    if problem.sinks.is_some() || problem.scores.alibi_slopes.is_some() {
        // The kernels count their bytes in 32 bits.
        below("heads", problem.shape.heads, POSITION_BITS)?;
    }
    if !problem.scale().is_finite() {
        return Err(Error::invalid("scale", problem.scale(), "finite"));
    }
    // A subnormal cap has no finite reciprocal.
    if let Some(softcap) = problem.scores.softcap
        && !(softcap.is_normal() && softcap > 0.0)
    {
        let allowed = "positive, finite and not subnormal";
        return Err(Error::invalid("softcap", format_args!("{softcap:?}"), allowed));
    }
    if let Splits::Fixed(splits) = problem.modes.splits
        && !(1..=MAX_SPLITS).contains(&splits)
    {
        return Err(Error::invalid("splits", splits, format_args!("from 1 to {MAX_SPLITS}")));
    }
    problem.rules.chunk.map_or(Ok(()), |chunk| positive("chunk", chunk))
}

pub(crate) fn check_row_strides(
    argument: &'static str,
    strides: Strides,
    dtype: DType,
) -> Result<()> {
    let axes = [("outer", strides.outer), ("token", strides.token), ("head", strides.head)];
    check_axes(argument, axes, dtype.bytes(), STRIDE_ALIGNMENT / dtype.bytes())
}

pub(super) fn check_strides(problem: &Problem, strides: &CheckedStrides) -> Result<()> {
    let (k_dtype, v_dtype) = (problem.format().k_dtype(), problem.format().v_dtype());
    let check_scores = |argument, ScoreStrides { batch, head, query }, element_bytes| {
        check_axes(argument, [("batch", batch), ("head", head), ("query", query)], element_bytes, 1)
    };

    if let Some((element, strides)) = problem.scores.bias {
        check_scores("bias_strides", strides, element.kind(problem.out_dtype()).bytes())?;
    }
    if let Some(strides) = problem.scores.mask {
        check_scores("mask_strides", strides, size_of::<u32>())?;
    }
    check_row_strides("q_strides", strides.q, problem.types.dtype)?;
    check_row_strides("k_strides", strides.k, k_dtype)?;
    check_row_strides("out_strides", strides.out, problem.out_dtype())?;
    for (argument, strides, dtype) in [
        ("compressed_strides", problem.compressed_strides(), k_dtype),
        ("q_pe_strides", strides.q_pe, problem.types.dtype),
        ("k_pe_strides", strides.k_pe, k_dtype),
    ] {
        strides.map_or(Ok(()), |strides| check_row_strides(argument, strides, dtype))?;
    }
    match strides.v {
        Values::Rows(_) | Values::InKeys if problem.strides.transposed_v.is_some() => {
            Err(Error::invalid("v_transposed_strides", "set", "unset when V is not transposed"))
        }
        Values::Transposed(_) if problem.strides.v.is_some() => {
            Err(Error::invalid("v_strides", "set", "unset when V is transposed"))
        }
        Values::InKeys => Ok(()),
        Values::Rows(strides) => check_row_strides("v_strides", strides, v_dtype),
        Values::Transposed(TransposedStrides { batch, head, dim }) => {
            let axes = [("batch", batch), ("head", head), ("dim", dim)];
            check_axes("v_transposed_strides", axes, v_dtype.bytes(), 1)
        }
    }
}

fn check_axes(
    argument: &'static str,
    axes: [(&str, usize); 3],
    element_bytes: usize,
    multiple: usize,
) -> Result<()> {
    axes.into_iter().try_for_each(|(axis, stride)| {
        let allowed = if stride.saturating_mul(element_bytes) as u64 >= 1 << STRIDE_BITS {
            format!("below 2^{STRIDE_BITS} bytes")
        } else if !stride.is_multiple_of(multiple) {
            format!("a multiple of {multiple} elements ({STRIDE_ALIGNMENT} bytes)")
        } else {
            return Ok(());
        };
        Err(Error::invalid(argument, format_args!("{stride} on the {axis} axis"), allowed))
    })
}

/// For a tensor that is written. It is not empty and its size has been checked, so nothing overflows.
pub(crate) fn check_rows_are_disjoint(
    argument: &'static str,
    strides: Strides,
    [outer, tokens, heads]: [usize; 3],
    dim: usize,
) -> Result<()> {
    let axes = [
        (strides.outer, outer, "outer"),
        (strides.token, tokens, "token"),
        (strides.head, heads, "head"),
    ];
    check_axes_are_disjoint(argument, axes, dim)
}

/// The same along any `axes`, each a stride, an extent and a name.
pub(crate) fn check_axes_are_disjoint<const N: usize>(
    argument: &'static str,
    mut axes: [(usize, usize, &str); N],
    dim: usize,
) -> Result<()> {
    axes.sort_unstable();
    let mut reach = dim;
    for (stride, extent, axis) in axes {
        if extent > 1 && stride < reach {
            return Err(Error::invalid(
                argument,
                format_args!("{stride} on the {axis} axis"),
                format_args!("at least {reach}, so that rows do not overlap"),
            ));
        }
        reach += stride * (extent - 1);
    }
    Ok(())
}
