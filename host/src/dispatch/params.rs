//! From a problem to the kernel's parameters. Validation has made every count fit in a `u32`.

use fmha_abi::{DecodeParams, Divisor, PerHead, Rules, Tensor, UNBOUNDED};

use super::grid::{Grid, Work};
use super::memory::{SharedMemory, WorkspaceLayout};
use crate::problem::Checked;
use crate::{Align, Cache, HeadValues, Pointers, Strides};

/// About what memory can deliver in the few microseconds between two kernels' loads.
const PREFETCHED_TILES: u32 = 4;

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

/// What stays the same from run to run.
pub(super) fn without_addresses(
    problem: &Checked,
    work: Work,
    grid: &Grid,
    shared: &SharedMemory,
    [k, v]: [fmha_abi::Cache; 2],
) -> DecodeParams {
    let per_head = |values| {
        let per_sequence = values == Some(HeadValues::PerSequenceAndHead);
        PerHead { address: 0, stride: if per_sequence { 4 * problem.heads as u64 } else { 0 } }
    };
    let (pages, page_size) = match problem.cache {
        Cache::Dense { .. } | Cache::Packed { .. } => (problem.batch, 1),
        Cache::Paged { pages, page_size, .. } => (pages, page_size),
    };
    DecodeParams {
        q: tensor(problem.q_strides, problem.dtype.bytes()),
        k,
        v,
        out: tensor(problem.out_strides, problem.dtype.bytes()),
        lse: tensor(problem.lse_strides, size_of::<f32>()),
        sinks: per_head(problem.sinks),
        slopes: per_head(problem.alibi_slopes),
        lengths: 0,
        page_table: 0,
        page_table_stride: 4 * problem.page_table_stride as u64,
        workspace: 0,
        split_table: 0,
        page_size: Divisor::new(page_size as u32),
        pages: pages as u32,
        batch: problem.batch as u32,
        q_len: problem.q_len as u32,
        max_keys: problem.max_len as u32,
        group: Divisor::new((problem.heads / problem.kv_heads) as u32),
        block_rows: work.block_rows,
        row_blocks: Divisor::new(work.row_blocks),
        rules: rules(problem),
        sharing: grid.sharing,
        scale: problem.scale,
        softcap: problem.softcap.unwrap_or(0.0),
        stages: shared.stages,
        warp_inbox: shared.warp_inbox,
        cluster_inbox: shared.cluster_inbox,
        prefetched_tiles: PREFETCHED_TILES,
        padding: 0,
    }
}

fn rules(problem: &Checked) -> Rules {
    let reach = |edge: Option<usize>| edge.map_or(UNBOUNDED, |keys| keys as u32);
    Rules {
        bottom_right: u32::from(problem.align == Align::BottomRight),
        left: reach(problem.window_left),
        right: if problem.causal { 0 } else { reach(problem.window_right) },
        prefix: problem.prefix as u32,
        chunk: problem.chunk.map_or(bytemuck::Zeroable::zeroed(), |size| Divisor::new(size as u32)),
    }
}

pub(super) fn with_addresses(
    mut params: DecodeParams,
    pointers: &Pointers,
    workspace: WorkspaceLayout,
) -> DecodeParams {
    params.q.address = pointers.q;
    params.k.tensor.address = pointers.k;
    params.v.tensor.address = pointers.v;
    params.out.address = pointers.out;
    params.lse.address = pointers.lse;
    params.sinks.address = pointers.sinks;
    params.slopes.address = pointers.alibi_slopes;
    params.lengths = pointers.kv_lens;
    params.page_table = pointers.page_table;
    params.workspace = pointers.workspace;
    params.split_table =
        workspace.split_table.map_or(0, |offset| pointers.workspace + offset as u64);
    params
}
