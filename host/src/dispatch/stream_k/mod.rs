//! The launch of a kernel with the stream-K scheduler.

mod grid;

use fmha_abi::{
    AUXILIARY_THREADS, Job, Params, SPLIT_ENTRY_BYTES, WORKSPACE_HEADER_BYTES, workspace_row_bytes,
};
use fmha_driver::{Launch, Pdl};

use self::grid::{Grid, Work};
use super::access::Access;
use super::auxiliary::auxiliary_launch;
use super::call::Call;
use super::helper::{Helper, Task};
use super::route::Route;
use super::shared_memory::SharedMemory;
use super::{Target, params};
use crate::problem::Checked;
use crate::{Result, Splits, kernels};

/// Threads of the combine kernel that fit on an SM.
const COMBINE_THREADS_PER_SM: u32 = 3 * AUXILIARY_THREADS;

/// A call that uses `sms` of the multiprocessors.
pub(super) fn call(target: Target<'_>, sms: u32, problem: &Checked, route: Route) -> Result<Call> {
    let (config, work) = (route.config, Work::of(problem, route)?);
    // To the grid, a pair of CTAs is one.
    let grid = Grid::choose(target, sms / config.ctas(), work, config, problem.splits)?;
    let blocks = work.blocks;
    let shared =
        SharedMemory::for_decode(target, config, blocks.rows, grid.cluster(), grid.is_exclusive);
    let access = Access::new(target, problem, config);

    // The workspace has the header, the partial results, and the split table if a combine kernel follows.
    let partial_bytes = (blocks.rows * workspace_row_bytes(config.value_dim)) as usize;
    let split_table = WORKSPACE_HEADER_BYTES + grid.partials(work) * partial_bytes;
    let combiner =
        kernels::find(target.chip, Job::Combine(config.element)).filter(|_| grid.is_combined_later);
    let entries = if combiner.is_some() { blocks.in_batch as usize } else { 0 };
    let helper = combiner.map(|kernel| {
        let all = blocks.in_batch * blocks.rows * config.value_dim / 4;
        let vectors = if all > target.sms * COMBINE_THREADS_PER_SM { 4 } else { 1 };
        let task = Task::Combine { dim: config.value_dim, vectors };
        Helper { kernel, launch: auxiliary_launch((all / vectors).into()), task }
    });
    // A lazy row max depends on the other rows of a warp, and so on how rows are cut into blocks.
    let is_lazy = problem.allows_lazy_rescale() && problem.splits != Splits::BatchInvariant;
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: grid.ctas() * config.ctas(),
            cluster: grid.cluster() * config.ctas(),
            threads: config.threads,
            shared_bytes: shared.bytes,
            pdl: Pdl::Off,
        },
        params: Params {
            stream_k: grid.stream_k,
            partials: WORKSPACE_HEADER_BYTES as u64,
            split_table: if helper.is_some() { split_table as u64 } else { 0 },
            shared: shared.layout,
            lazy_max: is_lazy.into(),
            ..params::without_addresses(problem, route, blocks, &access)
        },
        access,
        workspace_bytes: split_table + entries * SPLIT_ENTRY_BYTES as usize,
        helpers: helper.into_iter().collect(),
    })
}
