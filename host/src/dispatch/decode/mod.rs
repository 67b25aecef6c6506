//! The launch of a decode kernel.

mod grid;
mod workspace;

use fmha_abi::{Job, Params, SMALL_THREADS};
use fmha_driver::{DeviceInfo, Launch, Pdl};

use self::grid::{Grid, Work};
use self::workspace::WorkspaceLayout;
use super::access::Access;
use super::call::{Call, Helper, Task};
use super::params;
use super::route::Route;
use super::shared_memory::SharedMemory;
use super::small::small_launch;
use crate::kernels::Embedded;
use crate::problem::Checked;
use crate::{Result, Splits};

/// Threads of the join kernel that fit on an SM.
const JOIN_THREADS_PER_SM: u32 = 3 * SMALL_THREADS;

/// A call that uses `sms` of the multiprocessors, in clusters of at most `max_cluster`.
pub(super) fn call(
    device: &DeviceInfo,
    sms: u32,
    max_cluster: u32,
    problem: &Checked,
    route: Route,
) -> Result<Call> {
    let tiling = route.variant.tiling;
    let work = Work::of(problem, route)?;
    let grid = Grid::choose(sms, max_cluster, work, tiling, problem.splits)?;
    let shared = SharedMemory::for_decode(
        device.max_shared_bytes,
        tiling,
        work.blocks.rows,
        grid.cluster(),
        grid.exclusive,
    );
    let workspace = WorkspaceLayout::lay_out(tiling, work, &grid);
    let access = Access::new(problem, tiling);
    let common = params::without_addresses(problem, route, work.blocks, &access);

    let join_kernel = Embedded::find(device.capability, Job::Join(route.variant.element));
    let helper = join_kernel.zip(workspace.split_table).map(|(kernel, split_table)| {
        let all = work.blocks.in_batch * work.blocks.rows * tiling.value_dim / 4;
        let quartets = if all > device.sm_count * JOIN_THREADS_PER_SM { 4 } else { 1 };
        let task = Task::Join { dim: tiling.value_dim, quartets, split_table };
        Helper { kernel, launch: small_launch((all / quartets).into()), task }
    });
    // A lazy maximum depends on the other rows of a warp, and so on how rows are cut into blocks.
    let is_lazy = problem.allows_lazy_rescale() && problem.splits != Splits::BatchInvariant;
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: grid.blocks(),
            cluster: grid.cluster(),
            threads: tiling.threads(),
            shared_bytes: shared.bytes,
            pdl: Pdl::Off,
        },
        params: Params {
            sharing: grid.sharing,
            rings: shared.rings,
            lazy_maximum: is_lazy.into(),
            ..common
        },
        access,
        workspace_bytes: workspace.bytes,
        helper,
    })
}
