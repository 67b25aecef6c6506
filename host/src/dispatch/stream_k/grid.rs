//! How many CTAs to launch and how they share the work, from a problem's bounds and a model of
//! the GPU. The kernels' `stream_k` module explains the terms.

use fmha_abi::{Config, DECODE_TOKENS, Divisor, PANEL_BYTES, SLAB_COLUMNS, StreamK, WARP_ROWS};

use crate::dispatch::params::RowBlocks;
use crate::dispatch::route::Route;
use crate::dispatch::{Target, sparse};
use crate::problem::Checked;
use crate::{Error, Result, Splits};

/// A cohort of this many reads a kilobyte or more in one run from pages that interleave their heads,
/// which is all that DRAM asks for.
const MAX_COHORT: u32 = 8;
/// Heads whose rows share lines of L2 do better when a cohort reads all of a page.
const MAX_COHORT_SHARING_LINES: u32 = 32;
/// With fewer tiles than this for each SM, a second CTA there costs more in partial results than it saves.
const TILES_FOR_TWO_CTAS: u64 = 32;
/// With up to so many tiles in a row block, a second CTA works while the first begins or ends one.
const SHORT_ROW_BLOCK_TILES: u32 = 8;
/// So many partial rows of a wide head are written and read back in the time of one tile.
const ROWS_COMBINED_IN_A_TILE: u32 = 32;
/// Batch-invariant mode gives a row block at most this many splits, of at least so many tiles.
const INVARIANT_SPLITS: (u32, u32) = (16, 4);

/// The work, as far as a plan knows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) blocks: RowBlocks,
    /// Row blocks that every sequence has a multiple of.
    block_multiple: u32,
    /// The most tiles that a sequence has to read, if it keeps to the problem's bound.
    tiles: u32,
    /// The row blocks in the batch, and a sequence's tiles, at the most that a run serves.
    most_blocks: u32,
    most_tiles: u32,
    is_packed: bool,
    shares_lines: bool,
}

impl Work {
    pub(super) fn of(problem: &Checked, route: Route) -> Result<Self> {
        let (rows, config) = (route.rows(problem), route.config);
        // A row block's rows vote on skipping, and past a decode step they decide which tiles it reads. So for
        // the same bits they must not follow the plan's bound.
        let is_fixed = problem.splits == Splits::BatchInvariant
            && (problem.skip_factor().is_some() || route.served[1] > DECODE_TOKENS);
        let block_rows = if is_fixed {
            rows.min(config.rows)
        } else {
            rows.div_ceil(rows.div_ceil(config.rows))
        };
        let blocks = RowBlocks::new(problem, route, block_rows)?;
        if problem.is_empty() {
            return Ok(Self {
                blocks,
                block_multiple: 1,
                tiles: 1,
                most_blocks: 1,
                most_tiles: 1,
                is_packed: false,
                shares_lines: false,
            });
        }
        let is_packed = problem.shape.packed_queries.is_some();
        let group = problem.shape.group_size() as u32;
        let per_token = if group.is_multiple_of(blocks.rows) { group / blocks.rows } else { 1 };
        let per_head =
            if is_packed { blocks.per_token.unwrap_or(per_token) } else { blocks.per_head };
        let [tiles, most_tiles] = [problem.max_len, problem.limits.keys]
            .map(|keys| sparse::tiles(problem, config, keys).iter().sum::<u32>().max(1));
        let longest = Route { served: [1, route.most_queries(problem)], ..route };
        let most_blocks = RowBlocks::new(problem, longest, block_rows)?.in_batch;
        let block_multiple = problem.shape.kv_heads as u32 * per_head;
        let row_bytes = problem.shape.head_dim * problem.format.element_bytes();
        let shares_lines = !row_bytes.is_multiple_of(PANEL_BYTES as usize) && per_head == 1;
        Ok(Self { blocks, block_multiple, tiles, most_blocks, most_tiles, is_packed, shares_lines })
    }
}

/// The grid of a decode kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub(super) stream_k: StreamK,
    /// Whether each CTA should have an SM to itself. Otherwise a kernel launched with PDL is placed
    /// wherever there is room, some SMs get two of its CTAs, and those finish last.
    pub(super) is_exclusive: bool,
    /// The splits of a row block, on average.
    pub(super) splits_of_a_block: u32,
    /// Whether a second kernel combines the splits.
    pub(super) is_combined_later: bool,
}

impl Grid {
    pub(super) fn choose(
        target: Target<'_>,
        sms: u32,
        work: Work,
        config: Config,
        splits: Splits,
    ) -> Result<Self> {
        let (max_splits, min_split_tiles) = match splits {
            Splits::Balanced => (0, 1),
            Splits::Fixed(count) => (work.most_tiles.min(count as u32), 1),
            Splits::BatchInvariant => (work.most_tiles.min(INVARIANT_SPLITS.0), INVARIANT_SPLITS.1),
        };
        let balanced = splits == Splits::Balanced;
        let cluster =
            if balanced && config.key_splits() > 1 { cluster_size(target, sms, work) } else { 1 };
        let per_sm = if wants_two_ctas(sms, work, config) { config.ctas_per_sm } else { 1 };
        let room = if cluster > 1 { work.blocks.in_batch } else { sms * per_sm };

        let largest = if work.shares_lines { MAX_COHORT_SHARING_LINES } else { MAX_COHORT };
        // A large cohort must not leave many SMs idle.
        let fills = |size: u32| size <= MAX_COHORT || room % size <= room / 16;
        let fits = |&size: &u32| work.block_multiple.is_multiple_of(size) && fills(size);
        let cohort_size = (1..=largest.min(room)).rev().find(fits).unwrap_or(1);
        let margins = 2 * config.margin_in_tiles();
        let longest =
            u64::from(work.most_blocks / cohort_size) * u64::from(work.most_tiles + margins);
        if longest >= 1 << 31 {
            return Err(Error::unsupported(
                "the batch's count of tiles",
                longest,
                "fewer than 2^31",
            ));
        }
        let work = Work { tiles: work.tiles + margins, ..work };
        let line = work.blocks.in_batch / cohort_size * work.tiles;
        let mut cohorts = (room / cohort_size).min(line.div_ceil(cluster)).max(1);
        let rounds = work.blocks.in_batch / cohort_size;
        if config.head_dim > SLAB_COLUMNS {
            // A wide head's partial results are as large as its tiles.
            // Where rounds are split anyway, one more split costs half as much as the first.
            let halves = if rounds < cohorts { 1 } else { 2 };
            let cost = halves * (1 + work.blocks.rows / ROWS_COMBINED_IN_A_TILE);
            cohorts = with_few_splits(cohorts, rounds, work, cost);
        } else if balanced && cluster == 1 && (room / 2 + 1..=room).contains(&work.blocks.in_batch)
        {
            let cost = target.tuning().split_cost_in_bytes / config.k_bytes();
            cohorts = with_few_splits(cohorts, rounds, work, cost);
        }
        let clusters = cohorts * cohort_size;
        let stream_k = StreamK {
            cluster_log2: cluster.ilog2(),
            cohort_size: Divisor::new(cohort_size),
            cohorts: Divisor::new(cohorts),
            max_splits,
            min_split_tiles,
            has_partials_for_all: u32::from(
                work.most_blocks == work.blocks.in_batch && work.most_blocks <= 2 * clusters,
            ),
        };
        let splits_of_a_block = clusters / work.blocks.in_batch;
        let is_combined_later = balanced
            && !work.is_packed
            && splits_of_a_block * work.blocks.rows > target.tuning().rows_to_combine_alone;
        let is_exclusive = config.ctas_per_sm == 1 || (cluster == 1 && per_sm == 1);
        Ok(Self { stream_k, is_exclusive, splits_of_a_block, is_combined_later })
    }

    pub(super) fn cluster(&self) -> u32 {
        1 << self.stream_k.cluster_log2
    }

    pub(super) fn ctas(&self) -> u32 {
        self.clusters() * self.cluster()
    }

    fn clusters(&self) -> u32 {
        self.stream_k.cohorts.get() * self.stream_k.cohort_size.get()
    }

    /// Partial results in the workspace, as the kernels' `Split::partial` numbers them.
    pub(super) fn partials(&self, work: Work) -> usize {
        let for_clusters = 2 * self.clusters() as usize;
        match self.stream_k.max_splits {
            0 => for_clusters,
            1 => 0,
            count if self.stream_k.has_partials_for_all != 0 => {
                (work.blocks.in_batch * count) as usize
            }
            count => for_clusters * count as usize,
        }
    }
}

/// With few rows of 16-bit keys, one CTA keeps up with an SM's share of memory, unless row blocks are short.
/// With many rows, or twice the keys to a byte, a second one fills the gaps between its MMAs.
fn wants_two_ctas(sms: u32, work: Work, config: Config) -> bool {
    let blocks = work.blocks.in_batch;
    if config.rows == WARP_ROWS && !config.loads_8_bits() {
        return work.tiles <= SHORT_ROW_BLOCK_TILES && blocks >= 2 * sms;
    }
    blocks > sms || u64::from(blocks) * u64::from(work.tiles) >= TILES_FOR_TWO_CTAS * u64::from(sms)
}

/// A split takes as long as so many tiles. So a few cohorts may better stay idle, if rounds of one length
/// then divide evenly among the rest.
fn with_few_splits(cohorts: u32, rounds: u32, work: Work, split_in_tiles: u32) -> u32 {
    let fewer = if rounds <= cohorts {
        cohorts / rounds * rounds
    } else {
        rounds / rounds.div_ceil(cohorts)
    };
    let share = |cohorts: u32| (rounds * work.tiles).div_ceil(cohorts);
    let is_even = rounds <= cohorts || rounds.is_multiple_of(fewer);
    if is_even && share(fewer) <= share(cohorts) + split_in_tiles { fewer } else { cohorts }
}

/// A cluster for each row block pays when those are few and short. Clusters must lie within one
/// group of SMs, and the groups are uneven, so they are given only half of the GPU.
fn cluster_size(target: Target<'_>, sms: u32, work: Work) -> u32 {
    let Some(bits) =
        (sms / 2 / work.blocks.in_batch).min(target.max_cluster).min(work.tiles).checked_ilog2()
    else {
        return 1;
    };
    let spread_over_all_sms =
        (u64::from(work.tiles) * u64::from(work.blocks.in_batch)).div_ceil(sms.into());
    let pays = u64::from(work.tiles.div_ceil(1 << bits))
        <= spread_over_all_sms + u64::from(target.tuning().cluster_saving_in_tiles);
    if pays { 1 << bits } else { 1 }
}
