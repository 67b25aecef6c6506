//! Split-KV for the persistent scheduler: into how many work tiles each row block's keys are cut.
//!
//! Every CTA makes the same plan from the lengths. It tries cutting the whole step into one *wave* of equal
//! work tiles, one for each CTA, then into two waves and so on, and keeps what a rough model finds quickest.
//! A sequence shorter than two such work tiles stays whole.

use core::marker::PhantomData;

use fmha_abi::{MAX_WAVES, UNBOUNDED};

use super::lengths::SeqLens;
use crate::arch::math::{self, max, reciprocal, truncate};
use crate::arch::shared::WarpVariable;
use crate::arch::{cta, warp};
use crate::kernel::{Kernel, Params};

/// Past this, combining a row takes longer than the splits save.
const MAX_SPLITS: u32 = 64;

// The model counts time in KV tiles, and these three in the kernel's `overhead_in_tiles`.
/// Writing a partial result in place of the output, and reading that back.
const PARTIAL_COST: f32 = 1.5;
/// The least time that combining takes.
const COMBINE_COST: f32 = 1.0;
/// With a smaller share than this for each CTA, a second wave costs more than it could save.
const SHORT_SHARE: f32 = 12.0;

/// The share of its excess over the mean by which the longest work tile ends late.
const TAIL: f32 = 0.8;
/// The search ends at a time within this factor of a perfect balance.
const GOOD_ENOUGH: f32 = 1.06;

/// How a step is split.
#[derive(Clone, Copy)]
pub(super) struct SplitPlan<K> {
    /// An f32.
    splits_per_tile: WarpVariable,
    kernel: PhantomData<K>,
}

/// The whole step under one plan.
#[derive(Default)]
struct Totals {
    work_tiles: u32,
    /// Those of them that are splits.
    partials: u32,
    /// The KV tiles in all of them, and in the longest.
    kv_tiles: u32,
    longest: u32,
}

impl<K: Kernel> SplitPlan<K> {
    /// Whether this launch may split at all.
    pub fn is_on(params: &Params) -> bool {
        K::CONFIG.splits_in_queue && math::opaque(params.queue.partials) != 0
    }

    /// One that is kept in this variable.
    pub fn new(splits_per_tile: WarpVariable) -> Self {
        Self { splits_per_tile, kernel: PhantomData }
    }

    /// Makes it the quickest. The whole warp calls this together.
    pub fn choose(self, params: &Params) {
        let splits_per_tile = self.splits_per_tile;
        if !Self::is_on(params) {
            return;
        }
        let (mut best, mut least_time) = (0, f32::MAX);
        let unit = K::CONFIG.overhead_in_tiles as f32;
        splits_per_tile.set(0);
        for waves in 1..math::opaque(MAX_WAVES + 2) {
            math::keep_rolled();
            let totals = self.totals(params);
            let (time, share) = (totals.time(unit), totals.kv_tiles as f32 * per(cta::count()));
            if (time < least_time) & (totals.partials <= params.queue.partials) {
                (best, least_time) = (splits_per_tile.get(), time);
            }
            // No finer plan can cost less than this.
            let floor = share + unit * COMBINE_COST + waves as f32 * (unit + unit * PARTIAL_COST);
            if least_time <= floor * GOOD_ENOUGH {
                break;
            }
            // The excess keeps a whole quotient from being rounded down.
            splits_per_tile.set((waves as f32 * 1.0001 * reciprocal(share)).to_bits());
            // Planning is much of a short step's time. One wave has at most a partial result for each CTA.
            let has_room =
                (totals.work_tiles <= cta::count()) & (cta::count() <= params.queue.partials);
            if (waves == 1) & (share < unit * SHORT_SHARE) & (least_time > floor + share) & has_room
            {
                return;
            }
        }
        splits_per_tile.set(best);
    }

    /// The splits of each of a sequence's row blocks.
    pub fn splits(self, params: &Params, lens: SeqLens) -> u32 {
        if !Self::is_on(params) {
            return 1;
        }
        let mean = kv_tiles::<K>(params, lens)[0].max(1);
        let most = truncate(mean as f32 * f32::from_bits(self.splits_per_tile.get()));
        // Fewer will often do with no more tiles in the longest.
        quotient_rounded_up(mean, quotient_rounded_up(mean, most.clamp(1, MAX_SPLITS)))
            .clamp(1, MAX_SPLITS)
    }

    fn totals(self, params: &Params) -> Totals {
        let (mut own, mut first) = (Totals::default(), 0);
        while first < params.batch {
            math::keep_rolled();
            let lens = SeqLens::load_settled(params, first + warp::lane());
            let exists = first + warp::lane() < params.batch;
            let blocks = lens.row_blocks::<K>(params) * params.kv_heads * u32::from(exists);
            first += warp::LANES;
            // Most sequences of a large step are decode's.
            if !warp::any(blocks > 0) {
                continue;
            }
            let (splits, [mean, most]) = (self.splits(params, lens), kv_tiles::<K>(params, lens));
            own.work_tiles += blocks * splits;
            own.partials += if splits > 1 { blocks.min(u16::MAX.into()) * splits } else { 0 };
            own.kv_tiles += blocks * mean;
            let longest = quotient_rounded_up(most, splits);
            own.longest = own.longest.max(if blocks > 0 { longest } else { 0 });
        }
        Totals {
            work_tiles: warp::sum(own.work_tiles),
            partials: warp::sum(own.partials),
            kv_tiles: warp::sum(own.kv_tiles),
            longest: warp::max(own.longest),
        }
    }
}

impl Totals {
    /// Whole waves of the mean work tile, and a tail for those that are longer.
    fn time(&self, unit: f32) -> f32 {
        let per_work_tile = per(self.work_tiles.max(1));
        let waves = quotient_rounded_up(self.work_tiles, cta::count());
        let (mean, longest) = (self.kv_tiles as f32 * per_work_tile, self.longest as f32);
        let overhead = unit + unit * PARTIAL_COST * self.partials as f32 * per_work_tile;
        let busy = waves as f32 * (mean + overhead) + (longest - mean) * TAIL;
        max(busy, longest + overhead) + if self.partials > 0 { unit * COMBINE_COST } else { 0.0 }
    }
}

/// At least one, and exact below a million. Division of integers takes three times as long.
fn quotient_rounded_up(dividend: u32, divisor: u32) -> u32 {
    truncate((dividend as f32 - 0.5) * per(divisor)) + 1
}

fn per(count: u32) -> f32 {
    reciprocal(count as f32)
}

/// About the mean and the most KV tiles of a sequence's row blocks.
fn kv_tiles<K: Kernel>(params: &Params, lens: SeqLens) -> [u32; 2] {
    let (rules, queries, keys) = (&params.rules, lens.queries.count, lens.key_count());
    // Under a causal mask, the first rows do not see the later queries' keys.
    let unseen = if math::opaque(rules.right) == UNBOUNDED { 0 } else { queries / 2 };
    let reached = keys.min(queries + rules.right + rules.bottom_right * UNBOUNDED);
    let bound = params.window_tiles + rules.prefix.div_ceil(K::CONFIG.keys);
    [reached.saturating_sub(unseen), reached].map(|keys| keys.div_ceil(K::CONFIG.keys).min(bound))
}
