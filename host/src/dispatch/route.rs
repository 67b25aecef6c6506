//! Which kernel serves which sequences, by their number of queries.

use fmha_abi::{
    DECODE_TOKENS, Family, GROUP_ROWS, Job, Scores, Storage, Tiling, Variant, WARP_ROWS,
};
use fmha_driver::DeviceInfo;

use super::cost::prefill_pays;
use crate::kernels::{self, Embedded};
use crate::problem::Checked;
use crate::{DType, Error, Result, Splits};

/// A kernel, and the sequences that it serves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) kernel: &'static Embedded,
    pub(super) variant: Variant,
    /// Their least and most queries, if all keep to the problem's bound.
    pub(super) served: [u32; 2],
    /// Whether blocks take whole blocks of rows from a queue, and do not share out the keys.
    pub(super) is_queued: bool,
}

impl Route {
    /// The most rows that a sequence has for one KV head.
    pub(super) fn rows(&self, problem: &Checked) -> u32 {
        problem.shape.gqa_rows(self.served[1])
    }

    /// Whether it also takes the sequences that pass the problem's bound.
    pub(super) fn serves_the_longest(&self, problem: &Checked) -> bool {
        self.served[1] == problem.q_len as u32
    }

    /// The most queries that it may meet in a sequence.
    pub(super) fn most_queries(&self, problem: &Checked) -> u32 {
        if self.serves_the_longest(problem) {
            problem.limits.queries as u32
        } else {
            self.served[1]
        }
    }

    /// Whether its kernel serves nothing but prefill.
    pub(super) fn has_prefill_kernel(&self) -> bool {
        self.variant.tiling.is_prefill()
    }
}

/// The routes of a problem: one, or two for a packed batch that may hold short and long sequences.
pub(super) fn choose(device: &DeviceInfo, problem: &Checked) -> Result<Vec<Route>> {
    if problem.is_sage() {
        let refusal = || Error::unsupported("sage", "set", "only attention without it on this GPU");
        return Ok(vec![prefill_kernel(device, problem).ok_or_else(refusal)?]);
    }
    let q_len = problem.q_len as u32;
    let decode = |rows| {
        decode_kernel(device, problem, rows).ok_or_else(|| {
            Error::unsupported("head_dim", problem.shape.head_dim, "only narrower heads")
        })
    };
    let group = problem.shape.gqa_rows(1);
    let (short, many_rows) = (decode(group)?, decode(GROUP_ROWS)?);
    let prefill = prefill_route(device, problem, many_rows);
    // In batch-invariant mode a decode step goes to a decode kernel, whatever else is in the batch.
    let (most_short, long) = if problem.splits == Splits::BatchInvariant {
        (DECODE_TOKENS, prefill.unwrap_or(many_rows))
    } else if problem.shape.gqa_rows(q_len) <= GROUP_ROWS {
        (0, decode(problem.shape.gqa_rows(q_len))?)
    } else {
        let long = prefill
            .filter(|&route| prefill_pays(device, problem, route, many_rows))
            .unwrap_or(many_rows);
        let most_short = match problem.shape.packed_queries {
            _ if long.variant.tiling.sparse && !long.has_prefill_kernel() => DECODE_TOKENS,
            Some(_) => (WARP_ROWS / group).max(1).min(q_len - 1),
            None => 0,
        };
        (most_short, long)
    };
    let is_one_route = short.kernel.spec == long.kernel.spec && !long.is_queued;
    Ok(if most_short > 0 && q_len <= most_short {
        vec![short]
    } else if most_short == 0 || problem.shape.packed_queries.is_none() || is_one_route {
        vec![long]
    } else {
        vec![
            Route { served: [1, most_short], ..short },
            Route { served: [most_short + 1, q_len], ..long },
        ]
    })
}

/// The narrowest decode kernel, and a sparse one only if no other will do. Among those, the one with the
/// fewest rows that hold `rows`, or else the most.
fn decode_kernel(device: &DeviceInfo, problem: &Checked, rows: u32) -> Option<Route> {
    candidates(device, problem).filter(|route| !route.is_queued).min_by_key(|route| {
        let tiling = route.variant.tiling;
        (tiling.dim, tiling.sparse, rows.div_ceil(tiling.rows), tiling.rows)
    })
}

/// The narrowest prefill kernel, and a plain one if that will do.
fn prefill_kernel(device: &DeviceInfo, problem: &Checked) -> Option<Route> {
    let is_plain = problem.scale_folds_into_exp() && problem.scores.are_plain();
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
        (_, Storage::Words) => !problem.format.is_8_bit(),
        (_, Storage::Widened) => true,
        (_, Storage::Bytes) => problem.format.is_8_bit() && !problem.dtype.is_8_bit(),
    };
    // A kernel with plain scores that can skip always does.
    let has_skipping = match problem.skip_factor() {
        Some(_) => variant.skips,
        None => !variant.skips || variant.scores == Scores::Full,
    };
    has_types
        && has_skipping
        && variant.element == problem.out_dtype.element()
        && variant.sage == problem.is_sage()
        && variant.v_transposed == problem.strides.v_rows().is_none()
        && dim as usize >= problem.shape.head_dim
        && value_dim as usize >= problem.shape.value_dim
        && (sparse || (problem.indices.is_none() && problem.compressed.is_none()))
}
