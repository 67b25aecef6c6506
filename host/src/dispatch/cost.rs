//! Estimates of time, where two kernels could do the same work or share the GPU.

use fmha_abi::{Config, WARPGROUP_ROWS};

use super::Target;
use super::route::Route;
use super::sparse::compressed_columns;
use crate::Splits;
use crate::problem::Checked;

/// A row costs this much more in a sparse kernel under stream-K, which cannot skip tiles for each row block.
const STREAM_K_COST: f64 = 1.25;

/// Whether the persistent `route` beats `decode`. It is quicker for each row, but cannot split keys over
/// idle SMs. Times are counted in rows by keys.
pub(super) fn persistent_pays(
    target: Target<'_>,
    problem: &Checked,
    route: Route,
    decode: Route,
) -> bool {
    if problem.splits != Splits::Balanced {
        return true;
    }
    let Config { rows: block_rows, sparse, .. } = route.config;
    let (sequences, tokens) = problem
        .shape
        .packed_queries
        .map_or((problem.shape.batch, problem.q_len), |tokens| (1, tokens));
    let blocks = |block_rows: u32| match problem.has_lists() {
        true => tokens as f64 * f64::from(problem.shape.gqa_rows(1).div_ceil(block_rows)),
        false => f64::from(problem.shape.gqa_rows(tokens as u32).div_ceil(block_rows)),
    };
    let heads_per_sm =
        sequences as f64 * problem.shape.kv_heads as f64 / f64::from(target.device.sm_count);
    // A CTA of decode takes about as long with few rows as with many.
    let cost = if sparse {
        f64::from(block_rows) * STREAM_K_COST
    } else {
        f64::from(WARPGROUP_ROWS) * target.tuning().decode_cost
    };
    let keys = reach(problem) as f64;
    let prefill = (heads_per_sm * blocks(block_rows)).ceil() * f64::from(block_rows) * keys;
    let decode = heads_per_sm * blocks(decode.config.rows) * keys * cost;
    prefill <= decode + target.tuning().combine_cost_in_keys * f64::from(block_rows)
}

/// About the most keys that one query sees.
fn reach(problem: &Checked) -> usize {
    let window =
        problem.rules.window_left.zip(problem.rules.right_edge()).map(|(left, right)| left + right);
    let limit = window.into_iter().chain(problem.rules.chunk).min();
    let keys =
        limit.map_or(problem.max_len, |limit| (limit + problem.rules.prefix).min(problem.max_len));
    problem.indices.unwrap_or(keys) + compressed_columns(problem, problem.max_len)
}

/// How many SMs decode should take, if prefill can run beside it on the rest. One is bound by memory
/// and the other by arithmetic, so together they take little longer than the slower alone.
pub(super) fn decode_sms_beside_prefill(
    target: Target<'_>,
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
    let relative_time =
        prefill_rows / (problem.shape.batch as f64 * target.tuning().rows_at_memory_speed);
    let share = (1.0 - relative_time).max(target.tuning().sms_that_fill_memory);
    Some((f64::from(target.device.sm_count) * share).ceil() as u32)
}
