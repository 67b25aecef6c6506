//! Strides, lengths, pages and rules, in the form that every kernel takes them.

use bytemuck::Zeroable;
use fmha_abi::{Divisor, Lengths, Paging, Rules, Tensor, UNBOUNDED};

use crate::problem::Checked;
use crate::{Align, Cache, Strides};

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

pub(super) fn lengths(packed_tokens: Option<usize>, max: usize) -> Lengths {
    Lengths { counts: 0, offsets: 0, tokens: packed_tokens.unwrap_or(0) as u32, max: max as u32 }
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

pub(super) fn rules(problem: &Checked) -> Rules {
    let reach = |edge: Option<usize>| edge.map_or(UNBOUNDED, |keys| keys as u32);
    Rules {
        bottom_right: u32::from(problem.align == Align::BottomRight),
        left: reach(problem.window_left),
        right: reach(problem.right_edge()),
        prefix: problem.prefix as u32,
        chunk: problem.chunk.map_or(Divisor::zeroed(), |size| Divisor::new(size as u32)),
    }
}
