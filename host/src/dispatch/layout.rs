//! Strides, lengths, pages and rules, in the form that every kernel takes them.

use bytemuck::Zeroable;
use fmha_abi::{Bias, Divisor, Lengths, MaskRules, Paging, Tensor, UNBOUNDED};

use crate::problem::Checked;
use crate::{Align, Cache, ScoreStrides, Strides};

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
    let keys = match problem.cache {
        Cache::Packed { tokens } => tokens,
        Cache::Dense { .. } | Cache::Paged { .. } => problem.max_len,
    };
    [
        (problem.shape.packed_queries.unwrap_or(problem.q_len), problem.limits.queries),
        (keys, problem.limits.keys),
    ]
    .map(|(tokens, max)| Lengths {
        counts: 0,
        offsets: 0,
        tokens: tokens as u32,
        max: max as u32,
    })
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
