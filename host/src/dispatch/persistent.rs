//! The launch of a kernel with the persistent scheduler: as many CTAs as the GPU holds, or fewer if there is less work.

use fmha_abi::{
    Job, Loaders, MAX_WAVES, Params, QUEUE_ENTRY_BYTES, Queue, WORKSPACE_HEADER_BYTES,
    queue_partial_bytes,
};
use fmha_driver::{Launch, Pdl};

use super::access::Access;
use super::call::Call;
use super::helper::{Helper, Task};
use super::params::{self, RowBlocks};
use super::route::Route;
use super::shared_memory::SharedMemory;
use super::tile_lists::Listing;
use super::{Target, cost};
use crate::problem::Checked;
use crate::{Result, kernels};

/// L2 is two halves, each of which keeps its own copy of what its SMs read, and Q and the output
/// pass through it too. So K and V get this fraction of it.
const L2_SHARE: usize = 6;

/// From so many keys for each SM on, a call is long.
const KEYS_TO_KEEP: usize = 1 << 14;

/// The most that partial results may take of the workspace.
const MAX_PARTIAL_BYTES: usize = 40 << 20;

/// A call that leaves the first `taken` bytes of the workspace to another.
pub(super) fn call(
    target: Target<'_>,
    problem: &Checked,
    route: Route,
    taken: usize,
) -> Result<Call> {
    let (config, ctas) = (route.config, target.sms * route.config.ctas_per_sm);
    params::check_scale_counts(problem)?;
    let blocks = RowBlocks::new(problem, route, config.rows)?;
    let access = Access::new(target, problem, config);
    let common = params::without_addresses(problem, route, blocks, &access);
    let most_splits = cost::most_splits(target, problem, config);
    let memory = if route.has_prefill_kernel() {
        SharedMemory::for_prefill(target, config, common.bias.element_bytes)
    } else {
        SharedMemory::for_decode(target, config, blocks.rows, 1, true)
    };
    let listing = Listing::new(target, problem, config, blocks);

    // The workspace has the header, the lists of tiles, the partial results and their table.
    let start = (WORKSPACE_HEADER_BYTES + listing.bytes).max(taken).next_multiple_of(256);
    let partial_bytes = queue_partial_bytes(config.rows, config.value_dim) as usize;
    let combiner = combiner(target, route).filter(|_| most_splits > 1);
    let partials = match combiner {
        Some(_) => ((MAX_PARTIAL_BYTES / partial_bytes) as u32)
            .min(MAX_WAVES * ctas)
            .min(blocks.in_batch.saturating_mul(most_splits)),
        None => 0,
    };
    let split_table = start + partials as usize * partial_bytes;
    // With no warp to spare for it, a queue costs each work tile a microsecond or two.
    let has_queue = config.loaders != Loaders::Cooperative
        || problem.shape.packed_queries.is_some()
        || partials > 0
        || target.sms < target.device.sm_count;
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: if has_queue {
                blocks.in_batch.max(partials).min(ctas / config.ctas()) * config.ctas()
            } else {
                blocks.in_batch
            },
            cluster: config.ctas(),
            threads: config.threads,
            shared_bytes: memory.bytes,
            pdl: Pdl::Off,
        },
        params: Params {
            shared: memory.layout,
            persistent: has_queue.into(),
            queue: queue(target, problem, blocks, partials),
            tile_lists: listing.lists,
            partials: start as u64,
            split_table: if combiner.is_some() { split_table as u64 } else { 0 },
            lazy_max: problem.allows_lazy_rescale().into(),
            ..common
        },
        access,
        workspace_bytes: match partials {
            0 => start,
            _ => split_table + ((1 + partials) * QUEUE_ENTRY_BYTES) as usize,
        },
        helpers: listing.helper.into_iter().chain(combiner).collect(),
    })
}

/// The kernel that combines the route's splits.
fn combiner(target: Target<'_>, Route { config, .. }: Route) -> Option<Helper> {
    let kernel = kernels::find(target.chip, Job::CombineQueue(config.element))?;
    let (blocks, threads) = (target.sms, kernel.threads);
    let launch = Launch { blocks, cluster: 1, threads, shared_bytes: 0, pdl: Pdl::Off };
    Some(Helper { kernel, launch, task: Task::CombineQueue { dim: config.value_dim } })
}

fn queue(target: Target<'_>, problem: &Checked, blocks: RowBlocks, partials: u32) -> Queue {
    let head_bytes = problem.max_len
        * (problem.shape.head_dim + problem.shape.value_dim)
        * problem.format.element_bytes();
    let fitting = (target.device.l2_bytes / L2_SHARE / head_bytes.max(1)) as u32;
    // Where work tiles differ in length, the last run of heads needs enough short ones to even out the long.
    let is_uneven = problem.rules.right_edge().is_some() && 4 * problem.q_len > problem.max_len;
    // Otherwise two, since DRAM serves neighbouring heads of a token together.
    let least = if is_uneven { (2 * target.sms).div_ceil(blocks.per_head) } else { 2 };
    // Keeping K and V in L2 pushes code out, which only a long call over whole prompts makes up for.
    let keys_per_sm = blocks.in_batch as usize * problem.max_len / target.sms as usize;
    let keeps_kv = 2 * problem.q_len > problem.max_len && keys_per_sm >= KEYS_TO_KEEP;
    // Sequences that share a head's bias then read it from L2.
    let by_head =
        problem.scores.bias.is_some_and(|(_, strides)| strides.batch == 0 && strides.head != 0);
    Queue {
        swizzled_heads: fitting.max(least),
        by_head: by_head.into(),
        partials,
        keeps_kv: keeps_kv.into(),
    }
}
