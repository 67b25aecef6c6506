//! Validation: from what the caller said to what the kernels may rely on.

use super::{Align, Cache, HeadValues, Problem, Sizes, Splits, Strides, TransposedStrides};
use crate::{DType, Error, Result};

/// Positions, and sums of two of them, fit in an `i32`.
const POSITION_BITS: u32 = 30;
/// Output rows and page ids fit in an `i32`.
const INDEX_BITS: u32 = 31;
/// TMA's limit on a stride in bytes.
const STRIDE_BITS: u32 = 40;
/// TMA's alignment, in bytes.
const STRIDE_ALIGNMENT: usize = 16;
const MAX_DIM: usize = 256;
const MAX_SPLITS: usize = 128;

/// Where the elements of V are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ValueStrides {
    /// A token's values are contiguous, as in K.
    Rows(Strides),
    /// A dimension's tokens are contiguous. The cache is dense.
    Transposed(TransposedStrides),
}

/// A problem within the documented limits, with every default resolved.
///
/// Every count fits in an `i32`. Strides are in elements, and may be zero for an input, for an axis
/// of one element or for an empty tensor.
#[derive(Clone, Debug)]
pub(crate) struct Checked {
    pub(crate) dtype: DType,
    pub(crate) batch: usize,
    pub(crate) q_len: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    pub(crate) cache: Cache,
    /// The bound on each sequence's length.
    pub(crate) max_len: usize,
    pub(crate) q_strides: Strides,
    pub(crate) k_strides: Strides,
    pub(crate) v_strides: ValueStrides,
    pub(crate) out_strides: Strides,
    pub(crate) lse_strides: Strides,
    /// Zero for a dense cache.
    pub(crate) page_table_stride: usize,
    pub(crate) scale: f32,
    pub(crate) causal: bool,
    pub(crate) align: Align,
    /// Below 2^30: a wider window hides nothing, and becomes `None`.
    pub(crate) window_left: Option<usize>,
    /// Below 2^30, likewise.
    pub(crate) window_right: Option<usize>,
    /// From 1 to 2^30.
    pub(crate) chunk: Option<usize>,
    /// At most `max_len`.
    pub(crate) prefix: usize,
    pub(crate) softcap: Option<f32>,
    pub(crate) sinks: Option<HeadValues>,
    pub(crate) alibi_slopes: Option<HeadValues>,
    pub(crate) splits: Splits,
    pub(crate) sizes: Sizes,
}

impl Checked {
    pub(crate) fn new(problem: &Problem) -> Result<Self> {
        check_shape(problem)?;
        check_cache(problem)?;
        check_options(problem)?;
        let v_strides = match problem.v_transposed_strides() {
            Some(strides) => ValueStrides::Transposed(strides),
            None => ValueStrides::Rows(problem.row_major_v_strides()),
        };
        check_strides(problem, v_strides)?;
        let sizes = Sizes::of(problem, v_strides)?;
        if sizes.out > 0 {
            check_out_rows_are_disjoint(problem)?;
        }

        let max_len = problem.cache.max_len();
        let binding = |reach: Option<usize>| reach.filter(|&reach| reach < 1 << POSITION_BITS);
        Ok(Self {
            dtype: problem.dtype,
            batch: problem.batch,
            q_len: problem.q_len,
            heads: problem.heads,
            kv_heads: problem.kv_heads,
            head_dim: problem.head_dim,
            value_dim: problem.value_dim,
            cache: problem.cache,
            max_len,
            q_strides: problem.q_strides(),
            k_strides: problem.k_strides(),
            v_strides,
            out_strides: problem.out_strides(),
            lse_strides: problem.lse_strides(),
            page_table_stride: problem.page_table_stride().unwrap_or(0),
            scale: problem.scale(),
            causal: problem.causal,
            align: problem.align,
            window_left: binding(problem.window.0),
            window_right: binding(problem.window.1),
            chunk: problem.chunk.map(|chunk| chunk.min(1 << POSITION_BITS)),
            prefix: problem.prefix.min(max_len),
            softcap: problem.softcap,
            sinks: problem.sinks,
            alibi_slopes: problem.alibi_slopes,
            splits: problem.splits,
            sizes,
        })
    }

    /// The position of a query in a sequence of `kv_len` keys. It may be negative.
    pub(crate) fn position(&self, query: usize, kv_len: usize) -> i64 {
        match self.align {
            Align::BottomRight => query as i64 + kv_len as i64 - self.q_len as i64,
            Align::TopLeft => query as i64,
        }
    }
}

fn below(argument: &'static str, value: usize, bits: u32) -> Result<()> {
    if (value as u64) < 1 << bits {
        Ok(())
    } else {
        Err(Error::invalid(argument, value, format_args!("below 2^{bits}")))
    }
}

fn positive(argument: &'static str, value: usize) -> Result<()> {
    if value > 0 { Ok(()) } else { Err(Error::invalid(argument, value, "at least 1")) }
}

fn check_shape(problem: &Problem) -> Result<()> {
    let &Problem { batch, q_len, heads, kv_heads, head_dim, value_dim, .. } = problem;
    below("batch", batch, INDEX_BITS)?;
    below("q_len", q_len, POSITION_BITS)?;
    positive("heads", heads)?;
    below("heads", heads, INDEX_BITS)?;
    below("batch * q_len * heads", batch.saturating_mul(q_len).saturating_mul(heads), INDEX_BITS)?;
    if !heads.is_multiple_of(kv_heads) {
        let allowed = format_args!("a divisor of heads ({heads})");
        return Err(Error::invalid("kv_heads", kv_heads, allowed));
    }
    for (argument, dim) in [("head_dim", head_dim), ("value_dim", value_dim)] {
        if !(8..=MAX_DIM).contains(&dim) || !dim.is_multiple_of(8) {
            let allowed = format_args!("a multiple of 8 from 8 to {MAX_DIM}");
            return Err(Error::invalid(argument, dim, allowed));
        }
    }
    Ok(())
}

fn check_cache(problem: &Problem) -> Result<()> {
    match problem.cache {
        Cache::Dense { max_len } => {
            if let Some(stride) = problem.page_table_stride {
                return Err(Error::invalid("page_table_stride", stride, "unset for a dense cache"));
            }
            below("max_len", max_len, POSITION_BITS)
        }
        Cache::Paged { pages, page_size, .. } => {
            if problem.v_transposed {
                return Err(Error::invalid("v_transposed", true, "false for a paged cache"));
            }
            below("pages", pages, INDEX_BITS)?;
            positive("page_size", page_size)?;
            below("page_size", page_size, POSITION_BITS)?;
            below("table_width * page_size", problem.cache.max_len(), POSITION_BITS)?;
            below("page_table_stride", problem.page_table_stride.unwrap_or(0), INDEX_BITS)
        }
    }
}

fn check_options(problem: &Problem) -> Result<()> {
    if !problem.scale().is_finite() {
        return Err(Error::invalid("scale", problem.scale(), "finite"));
    }
    // A subnormal cap has no finite reciprocal.
    if let Some(softcap) = problem.softcap
        && !(softcap.is_normal() && softcap > 0.0)
    {
        let allowed = "positive, finite and not subnormal";
        return Err(Error::invalid("softcap", format_args!("{softcap:?}"), allowed));
    }
    if let Splits::Fixed(splits) = problem.splits
        && !(1..=MAX_SPLITS).contains(&splits)
    {
        return Err(Error::invalid("splits", splits, format_args!("from 1 to {MAX_SPLITS}")));
    }
    problem.chunk.map_or(Ok(()), |chunk| positive("chunk", chunk))
}

fn check_strides(problem: &Problem, v_strides: ValueStrides) -> Result<()> {
    let element_bytes = problem.dtype.bytes();
    let check = |argument, axes: [(&str, usize); 3], multiple: usize| {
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
    };
    let check_rows = |argument, Strides { outer, token, head }| {
        let axes = [("outer", outer), ("token", token), ("head", head)];
        check(argument, axes, STRIDE_ALIGNMENT / element_bytes)
    };

    check_rows("q_strides", problem.q_strides())?;
    check_rows("k_strides", problem.k_strides())?;
    check_rows("out_strides", problem.out_strides())?;
    match v_strides {
        ValueStrides::Rows(_) if problem.v_transposed_strides.is_some() => {
            Err(Error::invalid("v_transposed_strides", "set", "unset when V is not transposed"))
        }
        ValueStrides::Transposed(_) if problem.v_strides.is_some() => {
            Err(Error::invalid("v_strides", "set", "unset when V is transposed"))
        }
        ValueStrides::Rows(strides) => check_rows("v_strides", strides),
        ValueStrides::Transposed(TransposedStrides { batch, head, dim }) => {
            check("v_transposed_strides", [("batch", batch), ("head", head), ("dim", dim)], 1)
        }
    }
}

/// The output is not empty and its size has been checked, so nothing here overflows.
fn check_out_rows_are_disjoint(problem: &Problem) -> Result<()> {
    let strides = problem.out_strides();
    let mut axes = [
        (strides.outer, problem.batch, "outer"),
        (strides.token, problem.q_len, "token"),
        (strides.head, problem.heads, "head"),
    ];
    axes.sort_unstable();
    let mut reach = problem.value_dim;
    for (stride, extent, axis) in axes {
        if extent > 1 && stride < reach {
            return Err(Error::invalid(
                "out_strides",
                format_args!("{stride} on the {axis} axis"),
                format_args!("at least {reach}, so that rows do not overlap"),
            ));
        }
        reach += stride * (extent - 1);
    }
    Ok(())
}
