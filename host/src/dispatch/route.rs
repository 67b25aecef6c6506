//! Which kernel serves which sequences, by their number of queries.

use fmha_abi::{Family, GROUP_ROWS, Job, Scores, Storage, Tiling, Variant, WARP_ROWS};
use fmha_driver::DeviceInfo;

use super::questions::{group, has_options, has_tame_scale};
use super::sparse::{compressed_slots, has_lists};
use crate::kernels::{self, Embedded};
use crate::problem::{Checked, ValueStrides};
use crate::{DType, Error, Result, Splits};

/// Up to so many queries are a decode step, which is right for any score. In batch-invariant mode
/// they go to a decode kernel whatever else is in the batch.
const DECODE_TOKENS: u32 = 16;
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

/// A kernel, and the sequences that it serves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) kernel: &'static Embedded,
    pub(super) variant: Variant,
    /// Their least and most queries.
    pub(super) served: [u32; 2],
    /// Whether blocks take whole blocks of rows from a queue, and do not share out the keys.
    pub(super) is_queued: bool,
}

impl Route {
    /// The most rows that a sequence has for one KV head.
    pub(super) fn rows(&self, problem: &Checked) -> u32 {
        rows(problem, self.served[1])
    }

    /// Whether its kernel serves nothing but prefill.
    pub(super) fn has_prefill_kernel(&self) -> bool {
        self.variant.tiling.is_prefill()
    }
}

/// The routes of a problem: one, or two for a packed batch that may hold short and long sequences.
pub(super) fn choose(device: &DeviceInfo, problem: &Checked) -> Result<Vec<Route>> {
    if problem.sage.is_some() {
        let refusal = || Error::unsupported("sage", "set", "only attention without it on this GPU");
        return Ok(vec![prefill_kernel(device, problem).ok_or_else(refusal)?]);
    }
    let q_len = problem.q_len as u32;
    let decode = |rows| {
        decode_kernel(device, problem, rows)
            .ok_or_else(|| Error::unsupported("head_dim", problem.head_dim, "only narrower heads"))
    };
    let group = rows(problem, 1);
    let (short, many_rows) = (decode(group)?, decode(GROUP_ROWS)?);
    let prefill = prefill_route(device, problem, many_rows);
    let (most_short, long) = if problem.splits == Splits::BatchInvariant {
        (DECODE_TOKENS, prefill.unwrap_or(many_rows))
    } else if rows(problem, q_len) <= GROUP_ROWS {
        (0, decode(rows(problem, q_len))?)
    } else {
        let long =
            prefill.filter(|&route| pays(device, problem, route, many_rows)).unwrap_or(many_rows);
        let most_short = match problem.packed_queries {
            _ if long.variant.tiling.sparse && !long.has_prefill_kernel() => DECODE_TOKENS,
            Some(_) => (WARP_ROWS / group).max(1).min(q_len - 1),
            None => 0,
        };
        (most_short, long)
    };
    let is_one_route = short.kernel.spec == long.kernel.spec && !long.is_queued;
    Ok(if most_short > 0 && q_len <= most_short {
        vec![short]
    } else if most_short == 0 || problem.packed_queries.is_none() || is_one_route {
        vec![long]
    } else {
        vec![
            Route { served: [1, most_short], ..short },
            Route { served: [most_short + 1, q_len], ..long },
        ]
    })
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
        matches!(routes, [_, long] if long.has_prefill_kernel()) && problem.mask.is_none();
    let tokens = problem.packed_queries.filter(|_| is_pair)?;
    // Both times grow with the number of keys, which is not known yet, and cancels.
    let prefill_rows = f64::from(rows(problem, tokens.saturating_sub(problem.batch) as u32));
    let relative_time = prefill_rows / (problem.batch as f64 * ROWS_AT_MEMORY_SPEED);
    let share = (1.0 - relative_time).max(SMS_THAT_FILL_MEMORY);
    Some((f64::from(device.sm_count) * share).ceil() as u32)
}

/// Query tokens times the heads that share a KV head.
fn rows(problem: &Checked, tokens: u32) -> u32 {
    // Only an empty batch may have more, and then nothing runs.
    (tokens as usize).saturating_mul(group(problem)).clamp(1, 1 << 31) as u32
}

/// Whether prefill beats decode. It is quicker for each row, but cannot spread one block's keys over
/// idle SMs. Times are counted in rows by keys.
fn pays(device: &DeviceInfo, problem: &Checked, route: Route, decode: Route) -> bool {
    if problem.splits != Splits::Balanced {
        return true;
    }
    let Tiling { rows: block_rows, sparse, .. } = route.variant.tiling;
    let (sequences, tokens) =
        problem.packed_queries.map_or((problem.batch, problem.q_len), |tokens| (1, tokens));
    let blocks = |block_rows: u32| match has_lists(problem) {
        true => tokens as f64 * f64::from(rows(problem, 1).div_ceil(block_rows)),
        false => f64::from(rows(problem, tokens as u32).div_ceil(block_rows)),
    };
    let lanes_per_sm = sequences as f64 * problem.kv_heads as f64 / f64::from(device.sm_count);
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

/// The narrowest decode kernel, with the fewest rows that hold `rows` or else the most.
fn decode_kernel(device: &DeviceInfo, problem: &Checked, rows: u32) -> Option<Route> {
    candidates(device, problem).filter(|route| !route.is_queued).min_by_key(|route| {
        let tiling = route.variant.tiling;
        (tiling.dim, tiling.sparse, rows.div_ceil(tiling.rows), tiling.rows)
    })
}

/// The narrowest prefill kernel, and a plain one if that will do.
fn prefill_kernel(device: &DeviceInfo, problem: &Checked) -> Option<Route> {
    // Sage has no decode to agree with, so its kernel need not follow the bound on queries.
    let is_plain = (problem.q_len > DECODE_TOKENS as usize || problem.sage.is_some())
        && has_tame_scale(problem)
        && !has_options(problem);
    candidates(device, problem)
        .filter(|route| route.is_queued && (is_plain || route.variant.scores == Scores::Full))
        .min_by_key(|Route { variant: Variant { tiling, scores, skips, .. }, .. }| {
            (tiling.dim, tiling.value_dim, *scores == Scores::Full, *skips)
        })
}

/// That kernel, or else a sparse one as wide as `decode`, which has a queue of its own. Neither splits keys.
fn prefill_route(device: &DeviceInfo, problem: &Checked, decode: Route) -> Option<Route> {
    let queued = candidates(device, problem)
        .find(|Route { variant: Variant { tiling, .. }, .. }| {
            tiling.sparse && tiling.dim == decode.variant.tiling.dim
        })
        .map(|route| Route { is_queued: true, ..route });
    prefill_kernel(device, problem)
        .or(queued)
        .filter(|_| !matches!(problem.splits, Splits::Fixed(2..)))
}

/// About the most keys that one query sees.
fn reach(problem: &Checked) -> usize {
    let window = problem.window_left.zip(problem.right_edge()).map(|(left, right)| left + right);
    let limit = window.into_iter().chain(problem.chunk).min();
    let keys = limit.map_or(problem.max_len, |limit| (limit + problem.prefix).min(problem.max_len));
    problem.indices.unwrap_or(keys) + compressed_slots(problem)
}

/// The attention kernels that run on the device and can compute the problem.
fn candidates(device: &DeviceInfo, problem: &Checked) -> impl Iterator<Item = Route> {
    kernels::ALL.iter().filter(|kernel| kernel.runs_on(device.capability)).filter_map(|kernel| {
        let Job::Attend(variant) = kernel.spec.job else { return None };
        let (served, is_queued) = ([1, problem.q_len as u32], variant.tiling.is_prefill());
        serves(variant, problem).then_some(Route { kernel, variant, served, is_queued })
    })
}

/// Whether a kernel has the problem's types, widths and modes.
fn serves(variant: Variant, problem: &Checked) -> bool {
    let Tiling { family, dim, value_dim, sparse, storage, .. } = variant.tiling;
    let has_types = match (family, storage) {
        (Family::EightBit, _) => variant.sage || problem.dtype == DType::E4m3,
        (_, Storage::Words) => !problem.k_dtype.is_8_bit(),
        (_, Storage::Widened) => true,
        (_, Storage::Bytes) => problem.k_dtype.is_8_bit() && !problem.dtype.is_8_bit(),
    };
    // A kernel with plain scores that can skip always does.
    let has_skipping = match problem.skip_softmax {
        Some(_) => variant.skips,
        None => !variant.skips || variant.scores == Scores::Full,
    };
    has_types
        && has_skipping
        && variant.element == problem.out_dtype.element()
        && variant.sage == problem.sage.is_some()
        && variant.v_transposed == matches!(problem.v_strides, ValueStrides::Transposed(_))
        && dim as usize >= problem.head_dim
        && value_dim as usize >= problem.value_dim
        && (sparse || (problem.indices.is_none() && problem.compressed.is_none()))
}
