//! Strides, lengths, pages and rules, in the form that every kernel takes them.

use bytemuck::Zeroable;
use fmha_abi::{Bias, Blocks, Divisor, Lengths, MaskRules, Paging, Scale, Tensor, UNBOUNDED};

use crate::problem::{BlockScales, CacheFormat, Checked, Counting, LATENT_DIM, ScaleLayout};
use crate::{Align, Cache, Pointers, ScoreStrides, Strides};

/// A tensor that has no address yet.
pub(super) fn tensor(strides: Strides, element_bytes: usize) -> Tensor {
    let bytes = |stride: usize| (stride * element_bytes) as u64;
    Tensor {
        address: 0,
        outer: bytes(strides.outer),
        row: bytes(strides.token),
        head: bytes(strides.head),
    }
}

/// The bias or the mask, likewise.
fn table(strides: ScoreStrides, element_bytes: usize) -> Tensor {
    tensor(Strides::new(strides.batch, strides.query, strides.head), element_bytes)
}

pub(super) fn bias(problem: &Checked) -> Bias {
    let Some((kind, strides)) = problem.scores.bias else { return Bias::zeroed() };
    let bytes = kind.kind(problem.out_dtype).bytes();
    Bias { tensor: table(strides, bytes), element_bytes: bytes as u32, aligned: 0 }
}

pub(super) fn mask(problem: &Checked) -> Tensor {
    problem.scores.mask.map_or(Tensor::zeroed(), |strides| table(strides, size_of::<u32>()))
}

/// The lengths of the queries, and of the keys.
pub(super) fn lengths(problem: &Checked) -> [Lengths; 2] {
    let Counting { appended_keys, left_padding } = problem.counting;
    let lengths = |tokens: usize, max: usize| Lengths {
        tokens: tokens as u32,
        max: max as u32,
        ..Lengths::zeroed()
    };
    let keys = match problem.cache {
        Cache::Packed { tokens } => tokens,
        Cache::Csr { entries, .. } => entries,
        cache if left_padding => cache.max_len() - appended_keys,
        Cache::Dense { .. } | Cache::Paged { .. } => problem.max_len,
        Cache::Slots { .. } => problem.limits.keys,
    };
    let unit = if let Cache::Csr { page_size, .. } = problem.cache { page_size } else { 1 };
    [
        lengths(problem.shape.packed_queries.unwrap_or(problem.q_len), problem.limits.queries),
        Lengths {
            added: appended_keys as u32,
            unit: unit as u32,
            has_padding: left_padding.into(),
            ..lengths(keys, problem.limits.keys)
        },
    ]
}

/// Those of the `keys`, with the addresses of whichever tensors a run gives for them.
pub(super) fn keys_at(keys: Lengths, pointers: &Pointers) -> Lengths {
    let Pointers { kv_lens, last_page_lens, left_padding, .. } = *pointers;
    let offsets = pointers.cu_seqlens_k | pointers.page_offsets | left_padding;
    if offsets == 0 {
        return Lengths { counts: kv_lens, ..keys };
    }
    // A count that is masked out is still read.
    let all_of_it = Lengths { offsets, ends: offsets + 4, counts: offsets, room_mask: !0, ..keys };
    if left_padding != 0 {
        Lengths { ends: kv_lens, spare: keys.added, ..all_of_it }
    } else if last_page_lens != 0 {
        let added = keys.unit.wrapping_neg();
        Lengths { counts: last_page_lens, count_mask: !0, added, ..all_of_it }
    } else if kv_lens != 0 {
        Lengths { counts: kv_lens, room_mask: 0, count_mask: !0, ..all_of_it }
    } else {
        all_of_it
    }
}

/// The factors on a tensor with so many `heads`, of which `kv_heads` may have their own.
pub(super) fn scale(layout: ScaleLayout, heads: usize, kv_heads: usize) -> Scale {
    let (outer, head, block) = match layout {
        ScaleLayout::Absent | ScaleLayout::PerTensor | ScaleLayout::PerSlot => (0, 0, 1),
        ScaleLayout::PerKvHead => (0, 1, 1),
        ScaleLayout::PerSequenceAndKvHead => (kv_heads, 1, 1),
        ScaleLayout::PerBlock(BlockScales { tokens, count }) => (heads * count, count, tokens),
    };
    Scale { outer: outer as u32, head: head as u32, block_log2: block.ilog2(), ..Scale::zeroed() }
}

/// How a block-scaled cache is cut.
pub(super) fn blocks(format: CacheFormat) -> Blocks {
    match format {
        CacheFormat::DeepSeek(format) => Blocks {
            columns_log2: format.block.ilog2(),
            has_byte_scales: format.has_footer.into(),
            quantised_columns: format.quantised() as u32,
            rest_offset: format.pe_offset() as u32,
        },
        // One block covers the widest row.
        _ => Blocks {
            columns_log2: LATENT_DIM.ilog2(),
            quantised_columns: UNBOUNDED,
            ..Blocks::zeroed()
        },
    }
}

/// The [side tensor](fmha_abi::Params::k_side) of a `cache` whose `rows` lie so. Its address is an offset from that of
/// the tensor that holds it.
pub(super) fn side(problem: &Checked, cache: Cache, rows: Strides) -> Tensor {
    match (problem.format, problem.strides.k_pe) {
        (CacheFormat::DeepSeek(format), _) => {
            let (offset, strides) = format.scales(rows, cache.extents(1).1);
            Tensor { address: offset as u64, ..tensor(strides, 1) }
        }
        (CacheFormat::PerToken, _) => tensor(problem.strides.token_scales, size_of::<f32>()),
        (format, Some(strides)) => tensor(strides, format.element_bytes()),
        (_, None) => Tensor::zeroed(),
    }
}

/// A tensor with so many i32 for each query token, and no gaps.
pub(super) fn per_token(problem: &Checked, len: usize) -> Tensor {
    let outer = if problem.shape.packed_queries.is_some() { 0 } else { problem.q_len * len };
    tensor(Strides::new(outer, len, 0), size_of::<i32>())
}

/// The pages of K and V.
pub(super) fn main_paging(problem: &Checked) -> Paging {
    paging(problem.cache, problem.shape.batch, Some(problem.strides.page_table))
}

/// The rows of the page table are `table_stride` entries apart, or else follow one another.
pub(super) fn paging(cache: Cache, batch: usize, table_stride: Option<usize>) -> Paging {
    let (pages, page_size, table_stride) = match cache {
        Cache::Dense { .. } => (batch, 1, 0),
        Cache::Packed { .. } => (1, 1, 0),
        Cache::Csr { pages, page_size, .. } | Cache::Slots { pages, page_size } => {
            (pages, page_size, 0)
        }
        Cache::Paged { pages, page_size, table_width } => {
            (pages, page_size, table_stride.unwrap_or(table_width))
        }
    };
    Paging {
        table: 0,
        table_stride: 4 * table_stride as u64,
        page_size: Divisor::new(page_size as u32),
        pages: pages as u32,
    }
}

pub(super) fn rules(problem: &Checked) -> MaskRules {
    let reach = |edge: Option<usize>| edge.map_or(UNBOUNDED, |keys| keys as u32);
    MaskRules {
        bottom_right: u32::from(problem.rules.align == Align::BottomRight),
        left: reach(problem.rules.window_left),
        right: reach(problem.rules.right_edge()),
        prefix: problem.rules.prefix as u32,
        chunk: problem.rules.chunk.map_or(Divisor::zeroed(), |size| Divisor::new(size as u32)),
    }
}
