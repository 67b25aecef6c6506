//! The launch of a kernel with the stream-K scheduler.

mod grid;

use fmha_abi::{
    AUXILIARY_THREADS, COMBINE_CTAS_PER_SM, Job, KernelSpec, Params, SPLIT_ENTRY_BYTES,
    WORKSPACE_HEADER_BYTES, workspace_row_bytes,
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
const COMBINE_THREADS_PER_SM: u32 = COMBINE_CTAS_PER_SM * AUXILIARY_THREADS;
/// The quads of a warp, which can share the splits of a row.
const MOST_WAYS: u32 = 8;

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
        let rows = blocks.in_batch * blocks.rows;
        combining(target, kernel, rows, config.value_dim, grid.splits_of_a_block)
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

/// The kernel that combines so many `rows` of `dim` columns, which have so many `splits` on average. It is bound by
/// latency, so the work is cut as finely as the GPU has threads for.
fn combining(
    target: Target<'_>,
    kernel: &'static KernelSpec,
    rows: u32,
    dim: u32,
    splits: u32,
) -> Helper {
    let (all, room) = (rows * dim / 4, target.sms * COMBINE_THREADS_PER_SM);
    let vectors = if 2 * all > room { 4 } else { 1 };
    // A thread has two splits of four vectors in flight, or eight of one.
    let ways = splits.div_ceil(8 / vectors).next_power_of_two().min(MOST_WAYS);
    let ways_log2 = ways.min(2 * room / (all / vectors).max(1)).max(1).ilog2();
    let launch = auxiliary_launch(u64::from(all / vectors) << ways_log2);
    Helper { kernel, launch, task: Task::Combine { dim, vectors, ways_log2 } }
}
