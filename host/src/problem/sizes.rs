//! How large each tensor of a problem is.

use super::{
    BlockScales, Cache, CacheFormat, CheckedStrides, HeadValues, ListLens, PE_DIM, Problem, Role,
    ScaleLayout, ScoreStrides, Shape, Strides, Values, with_tensors,
};
use crate::element::Kind;
use crate::{DType, Error, Result};

/// No device addresses more.
const TENSOR_BYTES_BITS: u32 = 48;

macro_rules! sizes {
    ($($(#[$doc:meta])* $role:ident $name:ident: $use:tt;)*) => {
        /// The fewest elements that each tensor of a [`Problem`] may have: from its first element to
        /// its last, gaps included. Zero for a tensor that the problem cannot have.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Sizes {
            $($(#[$doc])* pub $name: usize,)*
        }

        impl Sizes {
            pub(crate) fn get(&self, role: Role) -> usize {
                match role {
                    $(Role::$role => self.$name,)*
                }
            }
        }
    };
}
with_tensors!(sizes);

impl Sizes {
    pub(super) fn of(problem: &Problem, strides: &CheckedStrides) -> Result<Self> {
        let Shape { batch, heads, kv_heads, value_dim, .. } = problem.shape;
        let (cache, format) = (problem.kv.cache, problem.format());
        let (outer, tokens) = cache.extents(batch);
        let (q_outer, q_tokens) = problem.query_extents();
        let packed_keys = matches!(cache, Cache::Packed { .. });
        let is_csr = matches!(cache, Cache::Csr { .. });
        let max_kv_len = problem.max_kv_len();
        let (k_dtype, v_dtype, out_dtype) =
            (format.k_dtype(), format.v_dtype(), problem.out_dtype());
        let rows =
            |argument, dtype: DType, strides: Strides, [outer, tokens, heads]: [usize; 3], dim| {
                let axes = [(outer, strides.outer), (tokens, strides.token), (heads, strides.head)];
                span(argument, dtype.kind(), &axes, dim)
            };
        let scores = |argument, kind, strides: ScoreStrides, row| {
            let axes =
                [(batch, strides.batch), (heads, strides.head), (problem.q_len(), strides.query)];
            span(argument, kind, &axes, row)
        };
        let head_values = |argument, shape| match shape {
            None => Ok(0),
            Some(HeadValues::PerHead) => Ok(heads),
            Some(HeadValues::PerSequenceAndHead) => {
                span(argument, Kind::F32, &[(batch, heads)], heads)
            }
        };
        let lists = |argument, count: Option<usize>| {
            count.map_or(Ok(0), |count| {
                span(argument, Kind::I32, &[(q_outer * q_tokens, count)], count)
            })
        };
        let factors = |argument, layout, heads| match layout {
            ScaleLayout::Absent => Ok(0),
            ScaleLayout::PerTensor => Ok(1),
            ScaleLayout::PerKvHead => Ok(kv_heads),
            ScaleLayout::PerSequenceAndKvHead => Ok(batch * kv_heads),
            ScaleLayout::PerSlot => {
                let Strides { outer: page, token, head } = strides.token_scales;
                span(argument, Kind::F32, &[(outer, page), (tokens, token), (kv_heads, head)], 1)
            }
            ScaleLayout::PerBlock(BlockScales { count, .. }) => {
                span(argument, Kind::F32, &[(batch * heads, count)], count)
            }
        };
        let keys = |argument, strides: Strides, cache: Cache| match (format, cache.extents(batch)) {
            (CacheFormat::DeepSeek(format), (pages, tokens)) if format.has_footer => {
                span(argument, Kind::U8, &[(pages, strides.outer)], format.page_bytes(tokens))
            }
            (_, (outer, tokens)) => {
                rows(argument, k_dtype, strides, [outer, tokens, kv_heads], problem.k_width())
            }
        };
        let list_lens = |shape| match shape {
            None => 0,
            Some(ListLens::PerSequence) => batch,
            Some(ListLens::PerQuery) => q_outer * q_tokens,
        };
        let (q_dtype, q_extents) = (problem.types.dtype, [q_outer, q_tokens, heads]);
        let [k_scales, v_scales] = format.scales();
        let v_scales = if problem.values_in_keys() { ScaleLayout::Absent } else { v_scales };
        let lse = q_outer * q_tokens * heads;
        let pool = problem.resolved_compressed();
        Ok(Self {
            q: rows("q", q_dtype, strides.q, q_extents, problem.q_width())?,
            k: keys("k", strides.k, cache)?,
            q_pe: strides.q_pe.map_or(Ok(0), |it| rows("q_pe", q_dtype, it, q_extents, PE_DIM))?,
            k_pe: strides
                .k_pe
                .map_or(Ok(0), |it| rows("k_pe", k_dtype, it, [outer, tokens, kv_heads], PE_DIM))?,
            v: match strides.v {
                Values::InKeys => 0,
                Values::Rows(v) => rows("v", v_dtype, v, [outer, tokens, kv_heads], value_dim)?,
                Values::Transposed(v) => {
                    let axes = [(batch, v.batch), (kv_heads, v.head), (value_dim, v.dim)];
                    span("v", v_dtype.kind(), &axes, tokens)?
                }
            },
            out: rows("out", out_dtype, strides.out, q_extents, value_dim)?,
            lse,
            row_max: lse,
            row_sum: lse,
            kv_lens: if matches!(cache, Cache::Slots { .. }) { 0 } else { batch },
            page_table: match cache {
                Cache::Dense { .. } | Cache::Packed { .. } | Cache::Slots { .. } => 0,
                Cache::Csr { entries, .. } => entries,
                Cache::Paged { table_width, .. } => {
                    span("page_table", Kind::I32, &[(batch, strides.page_table)], table_width)?
                }
            },
            page_offsets: if is_csr { batch + 1 } else { 0 },
            last_page_lens: if is_csr { batch } else { 0 },
            left_padding: if problem.counting.left_padding { batch } else { 0 },
            cu_seqlens_q: problem.shape.packed_queries.map_or(0, |_| batch + 1),
            cu_seqlens_k: if packed_keys { batch + 1 } else { 0 },
            indices: lists("indices", problem.kv.indices)?,
            index_lens: list_lens(problem.index_lens()),
            compressed_index_lens: list_lens(pool.and_then(|pool| pool.index_lens)),
            compressed_k: pool
                .map_or(Ok(0), |pool| keys("compressed_k", pool.strides, pool.cache))?,
            compressed_page_table: pool.map_or(Ok(0), |pool| {
                let width = pool.page_table_stride();
                span("compressed_page_table", Kind::I32, &[(batch, width)], width)
            })?,
            compressed_indices: lists("compressed_indices", pool.and_then(|pool| pool.indices))?,
            bias: problem.scores.bias.map_or(Ok(0), |(element, strides)| {
                scores("bias", element.kind(out_dtype), strides, max_kv_len)
            })?,
            mask: problem.scores.mask.map_or(Ok(0), |strides| {
                scores("mask", Kind::U32, strides, max_kv_len.div_ceil(u32::BITS as usize))
            })?,
            tail_mask: lists("tail_mask", Some(problem.scores.tail_words()))?,
            ranges: 2 * batch * problem.rules.ranges,
            scale: usize::from(problem.scores.device_scale),
            sinks: head_values("sinks", problem.sinks)?,
            alibi_slopes: head_values("alibi_slopes", problem.scores.alibi_slopes)?,
            q_scale: factors("q_scale", problem.q_scales(), heads)?,
            k_scale: factors("k_scale", k_scales, kv_heads)?,
            v_scale: factors("v_scale", v_scales, kv_heads)?,
            score_offsets: if problem.types.dtype == DType::Int8 { lse } else { 0 },
            skip_counts: problem.modes.skip_softmax.map_or(0, |_| 2),
        })
    }
}

/// The elements covered by contiguous rows laid out along `axes`, each an extent and a stride.
pub(crate) fn span(
    argument: &'static str,
    kind: Kind,
    axes: &[(usize, usize)],
    row: usize,
) -> Result<usize> {
    if row == 0 || axes.iter().any(|&(extent, _)| extent == 0) {
        return Ok(0);
    }
    let last_row: u128 =
        axes.iter().map(|&(extent, stride)| (extent as u128 - 1) * stride as u128).sum();
    let bytes = (last_row + row as u128) * kind.bytes() as u128;
    match usize::try_from(bytes) {
        Ok(size) if bytes < 1 << TENSOR_BYTES_BITS => Ok(size / kind.bytes()),
        _ => Err(Error::invalid(
            argument,
            format_args!("{bytes} bytes long"),
            format_args!("below 2^{TENSOR_BYTES_BITS} bytes"),
        )),
    }
}
