//! The launch of a kernel that takes its work from a queue: one block for each SM, or fewer if there is less work.

use fmha_abi::{BoundMaskParams, Divisor, Job, Order, Params, Tensor, WORKSPACE_HEADER_BYTES};
use fmha_driver::{DeviceInfo, Launch, Pdl};

use super::access::Access;
use super::call::{Call, Helper, Task};
use super::params::{self, RowBlocks};
use super::route::Route;
use super::shared_memory::SharedMemory;
use super::small::small_launch;
use crate::Result;
use crate::kernels::Embedded;
use crate::problem::{Checked, INDEX_BITS, below};

/// L2 is two halves, each of which keeps its own copy of what its SMs read, and Q and the output
/// pass through it too. So K and V get this fraction of it.
const L2_SHARE: usize = 6;

pub(super) fn call(device: &DeviceInfo, problem: &Checked, route: Route) -> Result<Call> {
    let tiling = route.variant.tiling;
    params::check_scale_counts(problem)?;
    let blocks = RowBlocks::new(problem, route, tiling.rows)?;
    let access = Access::new(problem, tiling);
    let common = params::without_addresses(problem, route, blocks, &access);
    let memory = if route.has_prefill_kernel() {
        SharedMemory::for_prefill(device.max_shared_bytes, tiling, common.bias.element_bytes)
    } else {
        SharedMemory::for_decode(device.max_shared_bytes, tiling, blocks.rows, 1, true)
    };
    let (helper, bounds_bytes) = bound_mask(device, problem, common.mask)?.unzip();
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: blocks.in_batch.min(device.sm_count),
            cluster: 1,
            threads: tiling.threads(),
            shared_bytes: memory.bytes,
            pdl: Pdl::Off,
        },
        params: Params {
            rings: memory.rings,
            queued: 1,
            order: order(device, problem, blocks),
            lazy_maximum: problem.allows_lazy_rescale().into(),
            ..common
        },
        access,
        workspace_bytes: WORKSPACE_HEADER_BYTES + bounds_bytes.unwrap_or(0),
        helper,
    })
}

/// The kernel that bounds each row of the mask, if there is one, and the size of what it writes.
fn bound_mask(
    device: &DeviceInfo,
    problem: &Checked,
    mask: Tensor,
) -> Result<Option<(Helper, usize)>> {
    const ENTRY_BYTES: u64 = 8;
    // The tiles of a list are not in the order of the keys.
    if problem.scores.mask.is_none() || problem.is_empty() || problem.indices.is_some() {
        return Ok(None);
    }
    // Each axis follows the last in the table. One that the mask broadcasts has a single entry.
    let mut rows = 1;
    let mut axis = |stride: u64, extent: usize| {
        let (extent, step) = if stride == 0 { (1, 0) } else { (extent as u32, rows * ENTRY_BYTES) };
        rows *= u64::from(extent);
        (extent, step)
    };
    let (queries, row) = axis(mask.row, problem.q_len);
    let (heads, head) = axis(mask.head, problem.shape.heads);
    let (batch, outer) = axis(mask.outer, problem.shape.batch);
    below("the mask's count of rows", rows as usize, INDEX_BITS)?;
    let task = Task::BoundMask(BoundMaskParams {
        mask,
        bounds: Tensor { address: 0, outer, row, head },
        batch,
        heads: Divisor::new(heads),
        queries: Divisor::new(queries),
        words: problem.max_len.div_ceil(32) as u32,
    });
    let kernel = Embedded::find(device.capability, Job::BoundMask);
    let helper = |kernel| Helper { kernel, launch: small_launch(rows * 32), task };
    Ok(kernel.map(|kernel| (helper(kernel), (rows * ENTRY_BYTES) as usize)))
}

fn order(device: &DeviceInfo, problem: &Checked, blocks: RowBlocks) -> Order {
    let lane_bytes = problem.max_len
        * (problem.shape.head_dim + problem.shape.value_dim)
        * problem.format.element_bytes();
    let fitting = (device.l2_bytes / L2_SHARE / lane_bytes.max(1)) as u32;
    // Where items differ in length, the last section needs enough short ones to even out the long.
    let is_uneven = problem.rules.right_edge().is_some();
    let least = if is_uneven { (2 * device.sm_count).div_ceil(blocks.per_head) } else { 1 };
    // Sequences that share a head's bias then read it from L2.
    let by_head =
        problem.scores.bias.is_some_and(|(_, strides)| strides.batch == 0 && strides.head != 0);
    Order { section: fitting.max(least), by_head: by_head.into() }
}
