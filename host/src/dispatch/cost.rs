//! Estimates of time, where two kernels could do the same work or share the GPU.

use fmha_abi::{GROUP_ROWS, Tiling};
use fmha_driver::DeviceInfo;

use super::route::Route;
use super::sparse::compressed_slots;
use crate::Splits;
use crate::problem::Checked;

/// A row costs about this much more in a decode kernel than in prefill.
const DECODE_COST: f64 = 1.6;
/// Or this much more in one kernel, if its keys are shared out and it cannot skip tiles block by block.
const SHARING_COST: f64 = 1.25;
/// Merging split keys takes as long as a block of prefill does for this many keys.
const MERGE_COST_IN_KEYS: f64 = 900.0;
/// Prefill computes about so many rows for each key in the time that decode takes to read one.
const ROWS_AT_MEMORY_SPEED: f64 = 180.0;
/// Decode needs this share of the SMs to keep memory busy.
const SMS_THAT_FILL_MEMORY: f64 = 0.6;

/// Whether prefill beats decode. It is quicker for each row, but cannot spread one block's keys over
/// idle SMs. Times are counted in rows by keys.
pub(super) fn prefill_pays(
    device: &DeviceInfo,
    problem: &Checked,
    route: Route,
    decode: Route,
) -> bool {
    if problem.splits != Splits::Balanced {
        return true;
    }
    let Tiling { rows: block_rows, sparse, .. } = route.variant.tiling;
    let (sequences, tokens) = problem
        .shape
        .packed_queries
        .map_or((problem.shape.batch, problem.q_len), |tokens| (1, tokens));
    let blocks = |block_rows: u32| match problem.has_lists() {
        true => tokens as f64 * f64::from(problem.shape.gqa_rows(1).div_ceil(block_rows)),
        false => f64::from(problem.shape.gqa_rows(tokens as u32).div_ceil(block_rows)),
    };
    let lanes_per_sm =
        sequences as f64 * problem.shape.kv_heads as f64 / f64::from(device.sm_count);
    // A decode block takes about as long with few rows as with many.
    let cost = if sparse {
        f64::from(block_rows) * SHARING_COST
    } else {
        f64::from(GROUP_ROWS) * DECODE_COST
    };
    let keys = reach(problem) as f64;
    let prefill = (lanes_per_sm * blocks(block_rows)).ceil() * f64::from(block_rows) * keys;
    let decode = lanes_per_sm * blocks(decode.variant.tiling.rows) * keys * cost;
    prefill <= decode + MERGE_COST_IN_KEYS * f64::from(block_rows)
}

/// About the most keys that one query sees.
fn reach(problem: &Checked) -> usize {
    let window =
        problem.rules.window_left.zip(problem.rules.right_edge()).map(|(left, right)| left + right);
    let limit = window.into_iter().chain(problem.rules.chunk).min();
    let keys =
        limit.map_or(problem.max_len, |limit| (limit + problem.rules.prefix).min(problem.max_len));
    problem.indices.unwrap_or(keys) + compressed_slots(problem, problem.max_len)
}

/// How many SMs decode should take, if prefill can run beside it on the rest. One is bound by memory
/// and the other by arithmetic, so together they take little longer than the slower alone.
pub(super) fn decode_sms_beside_prefill(
    device: &DeviceInfo,
    problem: &Checked,
    routes: &[Route],
) -> Option<u32> {
    // With a mask, another kernel stands between the two.
    let is_pair =
        matches!(routes, [_, long] if long.has_prefill_kernel()) && problem.scores.mask.is_none();
    let tokens = problem.shape.packed_queries.filter(|_| is_pair)?;
    // Both times grow with the number of keys, which is not known yet, and cancels.
    let prefill_rows =
        f64::from(problem.shape.gqa_rows(tokens.saturating_sub(problem.shape.batch) as u32));
    let relative_time = prefill_rows / (problem.shape.batch as f64 * ROWS_AT_MEMORY_SPEED);
    let share = (1.0 - relative_time).max(SMS_THAT_FILL_MEMORY);
    Some((f64::from(device.sm_count) * share).ceil() as u32)
}
