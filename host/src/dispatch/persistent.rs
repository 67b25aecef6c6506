//! The launch of a kernel with the persistent scheduler: one CTA for each SM, or fewer if there is less work.

use fmha_abi::{BoundMaskParams, Divisor, Job, L2Swizzle, Params, Tensor, WORKSPACE_HEADER_BYTES};
use fmha_driver::{DeviceInfo, Launch, Pdl};

use super::Target;
use super::access::Access;
use super::auxiliary::auxiliary_launch;
use super::call::{Call, Helper, Task};
use super::params::{self, RowBlocks};
use super::route::Route;
use super::shared_memory::SharedMemory;
use crate::problem::{Checked, INDEX_BITS, below};
use crate::{Result, kernels};

/// L2 is two halves, each of which keeps its own copy of what its SMs read, and Q and the output
/// pass through it too. So K and V get this fraction of it.
const L2_SHARE: usize = 6;

pub(super) fn call(target: Target<'_>, problem: &Checked, route: Route) -> Result<Call> {
    let (device, config) = (target.device, route.config);
    params::check_scale_counts(problem)?;
    let blocks = RowBlocks::new(problem, route, config.rows)?;
    let access = Access::new(problem, config);
    let common = params::without_addresses(problem, route, blocks, &access);
    let memory = if route.has_prefill_kernel() {
        SharedMemory::for_prefill(target, config, common.bias.element_bytes)
    } else {
        SharedMemory::for_decode(target, config, blocks.rows, 1, true)
    };
    let (helper, bounds_bytes) = bound_mask(target, problem, common.mask)?.unzip();
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: blocks.in_batch.min(device.sm_count),
            cluster: 1,
            threads: config.threads,
            shared_bytes: memory.bytes,
            pdl: Pdl::Off,
        },
        params: Params {
            shared: memory.layout,
            persistent: 1,
            swizzle: swizzle(device, problem, blocks),
            lazy_max: problem.allows_lazy_rescale().into(),
            ..common
        },
        access,
        workspace_bytes: WORKSPACE_HEADER_BYTES + bounds_bytes.unwrap_or(0),
        helper,
    })
}

/// The kernel that bounds each row of the mask, if there is one, and the size of what it writes.
fn bound_mask(
    target: Target<'_>,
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
    let kernel = kernels::find(target.chip, Job::BoundMask);
    let helper = |kernel| Helper { kernel, launch: auxiliary_launch(rows * 32), task };
    Ok(kernel.map(|kernel| (helper(kernel), (rows * ENTRY_BYTES) as usize)))
}

fn swizzle(device: &DeviceInfo, problem: &Checked, blocks: RowBlocks) -> L2Swizzle {
    let head_bytes = problem.max_len
        * (problem.shape.head_dim + problem.shape.value_dim)
        * problem.format.element_bytes();
    let fitting = (device.l2_bytes / L2_SHARE / head_bytes.max(1)) as u32;
    // Where work tiles differ in length, the last run of heads needs enough short ones to even out the long.
    let is_uneven = problem.rules.right_edge().is_some();
    let least = if is_uneven { (2 * device.sm_count).div_ceil(blocks.per_head) } else { 1 };
    // Sequences that share a head's bias then read it from L2.
    let by_head =
        problem.scores.bias.is_some_and(|(_, strides)| strides.batch == 0 && strides.head != 0);
    L2Swizzle { heads: fitting.max(least), by_head: by_head.into() }
}
