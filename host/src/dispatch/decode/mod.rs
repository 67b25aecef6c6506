//! The launch of a decode kernel.

mod grid;
mod memory;

use fmha_abi::{Job, Params};
use fmha_driver::{DeviceInfo, Launch};

use self::grid::{Grid, Work};
use self::memory::{SharedMemory, WorkspaceLayout};
use super::cache::CacheAccess;
use super::call::{Call, Helper, Task};
use super::params;
use super::route::Route;
use super::small::small_launch;
use crate::Result;
use crate::kernels::Embedded;
use crate::problem::Checked;

/// A call that uses `sms` of the multiprocessors.
pub(super) fn call(device: &DeviceInfo, sms: u32, problem: &Checked, route: Route) -> Result<Call> {
    let tiling = route.variant.tiling;
    let work = Work::of(problem, route)?;
    let grid = Grid::choose(sms, work, tiling, problem.splits)?;
    let shared = SharedMemory::lay_out(device.max_shared_bytes, tiling, work, &grid);
    let workspace = WorkspaceLayout::lay_out(tiling, work, &grid);
    let caches = CacheAccess::both(problem, tiling);
    let common = params::without_addresses(problem, route, work.blocks, &caches);

    let join_kernel = Embedded::find(device.capability, Job::Join(route.variant.element));
    let helper = join_kernel.zip(workspace.split_table).map(|(kernel, split_table)| {
        let quartets = work.blocks.in_batch * work.blocks.rows * tiling.dim / 4;
        let task = Task::Join { dim: tiling.dim, split_table };
        Helper { kernel, launch: small_launch(quartets.into()), task }
    });
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: grid.blocks(),
            cluster: grid.cluster(),
            threads: tiling.threads(),
            shared_bytes: shared.bytes,
            early_start: true,
        },
        params: Params { sharing: grid.sharing, rings: shared.rings, ..common },
        caches,
        workspace_bytes: workspace.bytes,
        helper,
    })
}
