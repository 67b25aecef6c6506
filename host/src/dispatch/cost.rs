//! Estimates of time, where two kernels could do the same work or share the GPU.

use fmha_abi::{Config, MAX_WAVES, WARPGROUP_ROWS};

use super::Target;
use super::route::Route;
use super::sparse::compressed_columns;
use crate::problem::Checked;
use crate::{Cache, Splits};

/// A row costs this much more in a sparse kernel under stream-K, which cannot skip tiles for each row block.
const STREAM_K_COST: f64 = 1.25;

/// Past so many waves of equal row blocks, the SMs that idle in the last one matter little.
const EVEN_WAVES: f64 = 2.5;

/// Estimates of prefill's time are rough, so small CTAs must promise this fraction of it.
const CLEARLY_LESS: f64 = 0.92;

/// A bound on the splits of a row block in this prefill kernel, or 1 if no lengths would make them pay.
/// The kernel decides from the real ones.
pub(super) fn most_splits(target: Target<'_>, problem: &Checked, config: Config) -> u32 {
    let (shape, cost_in_tiles) = (&problem.shape, target.tuning().splitting_cost_in_tiles);
    let tiles = reach(problem).div_ceil(config.keys as usize);
    let is_allowed = config.splits_in_queue
        && problem.splits == Splits::Balanced
        && problem.skip_factor().is_none()
        && !problem.is_empty();
    if !is_allowed || tiles < cost_in_tiles {
        return 1;
    }
    let waves = |sequences: usize, tokens: usize| {
        let blocks = sequences
            * shape.kv_heads
            * shape.gqa_rows(tokens as u32).div_ceil(config.rows) as usize;
        blocks as f64 / f64::from(target.sms * config.ctas_per_sm)
    };
    let has_context = problem.max_len >= problem.q_len + cost_in_tiles / 2 * config.keys as usize;
    let seen = if problem.rules.right_edge().is_some() { 0.5 } else { 1.0 };
    let pays_in_prompts =
        |waves: f64| tiles as f64 * (1.0 - waves * seen) > cost_in_tiles as f64 * (1.0 + waves);
    let may_pay = match (shape.packed_queries, problem.cache) {
        // Whole prompts have as many row blocks as KV tiles, so enough of them balance themselves.
        (Some(tokens), Cache::Packed { .. }) if !has_context => pays_in_prompts(waves(1, tokens)),
        (None, _) if !has_context => pays_in_prompts(waves(shape.batch, problem.q_len)),
        // One sequence may be far longer than the others, and in a packed batch have few queries too.
        (None, _) if shape.batch > 1 => waves(1, problem.q_len) < f64::from(MAX_WAVES),
        (None, _) => waves(1, problem.q_len) < EVEN_WAVES,
        (Some(_), _) => true,
    };
    if may_pay { tiles as u32 } else { 1 }
}

/// Whether a prefill kernel with `small` CTAs beats the `large` one. It is slower for each row, but leaves
/// fewer rows and keys empty, and fewer SMs idle at the end.
pub(super) fn small_ctas_pay(
    target: Target<'_>,
    problem: &Checked,
    small: Config,
    large: Config,
) -> bool {
    // For the same bits, the choice must not follow the batch.
    problem.splits != Splits::BatchInvariant
        && most_splits(target, problem, large) == 1
        && prefill_time(target, problem, small)
            < CLEARLY_LESS * prefill_time(target, problem, large)
}

/// The time of prefill that does not split, in rows by keys by columns.
fn prefill_time(target: Target<'_>, problem: &Checked, config: Config) -> f64 {
    let (shape, tuning) = (&problem.shape, target.tuning());
    // The lengths in a packed tensor differ, and on average leave half of their last tile empty. A long
    // sequence outweighs many short ones.
    let typical = |all: usize, bound: usize| {
        all.div_ceil(shape.batch.max(1)).max(bound * bound / all.max(1)).min(bound)
    };
    let padded = |packed: Option<usize>, bound: usize, per_token: usize, tile: u32| {
        let tiles = |tokens: usize| (tokens * per_token) as f64 / f64::from(tile);
        packed.map_or(tiles(bound).ceil(), |all| (tiles(typical(all, bound)) + 0.5).max(1.0))
    };
    let packed_keys = match problem.cache {
        Cache::Packed { tokens } => Some(tokens),
        _ => None,
    };
    let per_head = padded(shape.packed_queries, problem.q_len, shape.group_size(), config.rows);
    let keys = padded(packed_keys, reach(problem), 1, config.keys) * f64::from(config.keys);
    let per_sm = per_head * (shape.batch * shape.kv_heads) as f64 / f64::from(target.sms);
    let per_sm = match shape.packed_queries.is_none() && problem.rules.right_edge().is_none() {
        true => per_sm.ceil(),
        false => per_sm + 0.25,
    };
    let per_sm = per_sm.max(tuning.least_ctas_per_sm);
    let key_cost = if config.is_small { tuning.small_cta_cost } else { 1.0 };
    let columns = f64::from(config.head_dim) + tuning.softmax_cost_in_columns;
    per_sm * f64::from(config.rows) * (keys * key_cost + tuning.work_tile_cost_in_keys) * columns
}

/// Whether the persistent `route` beats `decode`. It is quicker for each row, but has larger row blocks, and may
/// be unable to split keys over idle SMs. Times are counted in rows by keys.
pub(super) fn persistent_pays(
    target: Target<'_>,
    problem: &Checked,
    route: Route,
    decode: Route,
) -> bool {
    let may_split = most_splits(target, problem, route.config) > 1;
    if problem.splits != Splits::Balanced || (may_split && problem.shape.packed_queries.is_some()) {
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
    let sms = target.sms / route.config.ctas();
    let heads_per_sm = sequences as f64 * problem.shape.kv_heads as f64 / f64::from(sms);
    // A CTA of decode takes about as long with few rows as with many.
    let cost = if sparse {
        f64::from(block_rows) * STREAM_K_COST
    } else {
        f64::from(WARPGROUP_ROWS) * target.tuning().decode_cost
    };
    let keys = reach(problem) as f64;
    let (per_sm, tuning) = (heads_per_sm * blocks(block_rows), target.tuning());
    // Where only decode splits, only decode has to combine.
    let prefill_keys = match may_split {
        true => per_sm * keys + tuning.planning_cost_in_keys,
        false => per_sm.ceil() * keys - tuning.combine_cost_in_keys,
    };
    prefill_keys * f64::from(block_rows) <= heads_per_sm * blocks(decode.config.rows) * keys * cost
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
    Some((f64::from(target.sms) * share).ceil() as u32)
}
