//! The launch of a prefill kernel: one block for each SM, or fewer if there is less work.

use fmha_abi::{MAX_QUERY_SLOTS, MAX_STAGES, Order, Params, Rings, Tiling, WORKSPACE_HEADER_BYTES};
use fmha_driver::{DeviceInfo, Launch};

use super::cache::CacheAccess;
use super::call::Call;
use super::params::{self, RowBlocks};
use super::route::Route;
use crate::Result;
use crate::problem::Checked;

/// L2 is two halves, each of which keeps its own copy of what its SMs read, and Q and the output
/// pass through it too. So K and V get this fraction of it.
const L2_SHARE: usize = 3;

/// Four tiles of K and of V cover any latency.
const WANTED_SLOTS: u32 = 4;

const _: () = assert!(2 * WANTED_SLOTS <= MAX_STAGES);

pub(super) fn call(device: &DeviceInfo, problem: &Checked, route: Route) -> Result<Call> {
    let tiling = route.variant.tiling;
    let blocks = RowBlocks::new(problem, route, tiling.rows)?;
    let caches = CacheAccess::both(problem, tiling);
    let common = params::without_addresses(problem, route, blocks, &caches);
    let bias_bytes = tiling.rows * tiling.keys * common.bias.element_bytes;
    let rings = rings(tiling, device.max_shared_bytes - bias_bytes);
    Ok(Call {
        kernel: route.kernel,
        launch: Launch {
            blocks: blocks.in_batch.min(device.sm_count),
            cluster: 1,
            threads: tiling.threads(),
            shared_bytes: rings.bias + bias_bytes,
            early_start: true,
        },
        params: Params {
            rings,
            order: order(device, problem, blocks),
            slack: fmha_abi::MAX_SLACK,
            ..common
        },
        caches,
        workspace_bytes: WORKSPACE_HEADER_BYTES,
        join: None,
    })
}

/// Starts from the least that works, and adds slots in the order of their use while there is room.
fn rings(tiling: Tiling, room: u32) -> Rings {
    let groups = tiling.groups();
    let mut slots = [groups, 2, 2];
    let mut grow = |ring: usize, count: u32| {
        let mut more = slots;
        more[ring] = count;
        if tiling.shared_bytes(more) <= room {
            slots = more;
        }
    };
    grow(0, (2 * groups).min(MAX_QUERY_SLOTS));
    for count in 3..=WANTED_SLOTS {
        grow(1, count);
        grow(2, count);
    }
    let [query_slots, key_slots, value_slots] = slots;
    let bias = tiling.shared_bytes(slots);
    Rings { query_slots, key_slots, value_slots, warp_inbox: 0, cluster_inbox: 0, bias }
}

fn order(device: &DeviceInfo, problem: &Checked, blocks: RowBlocks) -> Order {
    let lane_bytes =
        problem.max_len * (problem.head_dim + problem.value_dim) * problem.dtype.bytes();
    let fitting = (device.l2_bytes / L2_SHARE / lane_bytes.max(1)) as u32;
    // Where items differ in length, the last section needs enough short ones to even out the long.
    let is_uneven = problem.causal || problem.window_right.is_some();
    let least = if is_uneven { (2 * device.sm_count).div_ceil(blocks.per_head) } else { 1 };
    // Sequences that share a head's bias then read it from L2.
    let by_head = problem.bias.is_some_and(|(_, strides)| strides.batch == 0 && strides.head != 0);
    Order { section: fitting.max(least), by_head: by_head.into() }
}
