//! Which kernel serves which sequences, by their number of queries, and with which scheduler.

use std::cmp::Reverse;

use fmha_abi::{Config, DECODE_TOKENS, Job, KernelSpec, Scores, WARP_ROWS, WARPGROUP_ROWS};

use super::Target;
use super::cost::{persistent_pays, small_ctas_pay};
use super::shared_memory::SharedMemory;
use crate::problem::Checked;
use crate::{Cache, DType, Error, Result, Splits, kernels};

/// How a launch divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scheduler {
    /// Equal shares of all the KV tiles.
    StreamK,
    /// Work tiles from a queue.
    Persistent,
}

/// A kernel, and the sequences that it serves.
#[derive(Clone, Copy, Debug)]
pub(super) struct Route {
    pub(super) kernel: &'static KernelSpec,
    pub(super) config: Config,
    pub(super) scheduler: Scheduler,
    /// Their least and most queries, if all keep to the problem's bound.
    pub(super) served: [u32; 2],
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
        self.config.is_prefill()
    }
}

/// The routes of a problem: one, or two for a packed batch that may hold short and long sequences.
pub(super) fn choose(target: Target<'_>, problem: &Checked) -> Result<Vec<Route>> {
    let kernels = Candidates::new(target, problem);
    if problem.is_sage() {
        let refusal = || Error::unsupported("sage", "set", "only attention without it on this GPU");
        return Ok(vec![kernels.prefill().ok_or_else(refusal)?]);
    }
    let (q_len, group) = (problem.q_len as u32, problem.shape.gqa_rows(1));
    let is_invariant = problem.splits == Splits::BatchInvariant;
    let rows = problem.shape.gqa_rows(q_len);
    if !is_invariant && rows <= WARPGROUP_ROWS && !kernels.may_widen_for(rows) {
        return Ok(vec![kernels.decode(rows)?]);
    }

    let (short, many_rows) = (kernels.decode(group)?, kernels.decode(rows.max(WARPGROUP_ROWS))?);
    // An even batch's drafts fill a pair of CTAs, even where one token's heads do not.
    let is_even = problem.shape.packed_queries.is_none();
    let short = if is_even && many_rows.config.is_pair { many_rows } else { short };
    let pays = |&route: &Route| persistent_pays(target, problem, route, many_rows);
    let long = kernels.persistent(many_rows).filter(pays).unwrap_or(many_rows);
    // Sequences with up to so many queries take the short route.
    let most_short = match problem.shape.packed_queries {
        // For the same bits, a decode step goes to a decode kernel whatever else is in the batch.
        _ if is_invariant || long.config.sparse => DECODE_TOKENS,
        Some(_) if long.has_prefill_kernel() && has_few_keys(problem) => 0,
        Some(_) => (WARP_ROWS / group).max(1).min(q_len - 1),
        None => 0,
    };
    let are_the_same = short.kernel == long.kernel && short.scheduler == long.scheduler;
    Ok(if most_short > 0 && q_len <= most_short {
        vec![short]
    } else if most_short == 0 || problem.shape.packed_queries.is_none() || are_the_same {
        vec![long]
    } else {
        vec![
            Route { served: [1, most_short], ..short },
            Route { served: [most_short + 1, q_len], ..long },
        ]
    })
}

/// Whether a packed batch's short sequences have too few keys to be worth a launch of their own.
fn has_few_keys(problem: &Checked) -> bool {
    match (problem.cache, problem.shape.packed_queries) {
        (Cache::Packed { tokens }, Some(queries)) => tokens <= 2 * queries,
        _ => false,
    }
}

/// Whether a row block can have more rows than one CTA holds, and two CTAs can run together. For the same
/// bits the kernel must depend on neither.
fn suits_a_pair(target: Target<'_>, problem: &Checked) -> bool {
    let tokens = if problem.has_lists() { 1 } else { problem.q_len as u32 };
    problem.shape.gqa_rows(tokens) > WARPGROUP_ROWS
        && target.sms.min(target.max_cluster) >= 2
        && problem.splits != Splits::BatchInvariant
}

/// The attention kernels that fit on the device and can compute the problem.
struct Candidates<'a> {
    target: Target<'a>,
    problem: &'a Checked,
    /// Each with the scheduler that it is made for.
    routes: Vec<Route>,
}

impl<'a> Candidates<'a> {
    fn new(target: Target<'a>, problem: &'a Checked) -> Self {
        let route = |kernel: &'static KernelSpec| match &kernel.job {
            Job::Attend(config)
                if serves(config, problem)
                    && SharedMemory::fits(target, *config)
                    && (!config.is_pair || suits_a_pair(target, problem)) =>
            {
                let scheduler =
                    if config.is_prefill() { Scheduler::Persistent } else { Scheduler::StreamK };
                Some(Route {
                    kernel,
                    config: *config,
                    scheduler,
                    served: [1, problem.q_len as u32],
                })
            }
            _ => None,
        };
        Self { target, problem, routes: kernels::of(target.chip).filter_map(route).collect() }
    }

    fn all(&self) -> impl Iterator<Item = Route> {
        self.routes.iter().copied()
    }

    /// The narrowest decode kernel, and one with every option only if no other will do. Among those, the one with
    /// the fewest rows that hold `rows`, or else the most.
    fn decode(&self, rows: u32) -> Result<Route> {
        let rank = |Route { config, .. }: &Route| {
            let has_every_option = config.sparse && !config.gathers;
            (config.head_dim, has_every_option, rows.div_ceil(config.rows), config.rows)
        };
        let refusal = || match self.problem.skip_factor() {
            Some(factor) => {
                Error::unsupported("skip_softmax", factor, "only attention without it on this GPU")
            }
            None => Error::unsupported(
                "head_dim",
                self.problem.shape.head_dim,
                "only heads that fit in this GPU's shared memory",
            ),
        };
        self.all().filter(|route| !route.has_prefill_kernel()).min_by_key(rank).ok_or_else(refusal)
    }

    /// The narrowest prefill kernel, and the one with the fewest options that it does not need and the longest
    /// tiles; or one with small CTAs, where that is quicker.
    fn prefill(&self) -> Option<Route> {
        let rank = |Route { config, .. }: &Route| {
            let options = (config.scores == Scores::Full, config.skips);
            (config.head_dim, config.value_dim, options, Reverse(config.keys))
        };
        let best = |is_small: bool| {
            let fits = |it: &Route| it.has_prefill_kernel() && it.config.is_small == is_small;
            self.all().filter(fits).min_by_key(rank)
        };
        let large = best(false)?;
        let pays =
            |small: &Route| small_ctas_pay(self.target, self.problem, small.config, large.config);
        best(true).filter(pays).or(Some(large))
    }

    /// Whether that one widens an e4m3 cache, and may beat the three or more blocks that decode would cut `rows` into.
    fn may_widen_for(&self, rows: u32) -> bool {
        rows > 2 * WARP_ROWS
            && self.problem.format.is_8_bit()
            && self.prefill().is_some_and(|it| it.config.widens)
    }

    /// That kernel, or else a sparse one as wide as `decode`, which can run either scheduler.
    fn persistent(&self, decode: Route) -> Option<Route> {
        let sparse = (self.all())
            .filter(|it| it.config.sparse && it.config.head_dim == decode.config.head_dim)
            .min_by_key(|it| (!it.config.gathers, it.config.is_pair != decode.config.is_pair));
        let route = self
            .prefill()
            .or(sparse.map(|route| Route { scheduler: Scheduler::Persistent, ..route }));
        route.filter(|_| !matches!(self.problem.splits, Splits::Fixed(2..)))
    }
}

/// Whether a kernel has the problem's types, widths and modes.
fn serves(config: &Config, problem: &Checked) -> bool {
    let has_widths = config.head_dim as usize >= problem.shape.head_dim
        && config.value_dim as usize >= problem.shape.value_dim;
    if !has_widths || config.element != problem.out_dtype.element() {
        return false;
    }
    let is_whole_q = problem.strides.q_pe.is_none();
    let has_types = match config.format {
        _ if config.has_8_bit_mma => config.sage || problem.dtype == DType::E4m3,
        None => true,
        Some(format) => format == problem.format.code() && is_whole_q && !problem.dtype.is_8_bit(),
    };
    let has_scores = match config.scores {
        Scores::Plain => {
            problem.scale_folds_into_exp()
                && problem.is_at_most_capped()
                && problem.scores.are_plain()
        }
        Scores::Capped => problem.is_at_most_capped() && problem.cap_series().is_some(),
        Scores::Full => true,
    };
    let has_skipping = match problem.skip_factor() {
        Some(_) => config.skips,
        None => !config.skips || config.scores == Scores::Full,
    };
    let is_8_bit = problem.format.is_8_bit();
    has_types
        && has_scores
        && has_skipping
        && config.sage == problem.is_sage()
        && (!config.gathers || is_8_bit || (problem.has_lists() && !config.shares_dequantising()))
        && (!config.alternates || (problem.values_in_keys() && !is_8_bit))
        && (config.transposes_v || config.v_transposed == problem.strides.v_rows().is_none())
        && (config.sparse || (problem.indices.is_none() && problem.compressed.is_none()))
}
