//! How many blocks to launch and how they share the work, from a problem's bounds and a model of
//! the GPU. The kernels' `schedule` module explains the terms.

use fmha_abi::{DECODE_TOKENS, Divisor, SLAB_COLUMNS, Sharing, Storage, Tiling};

use crate::dispatch::params::RowBlocks;
use crate::dispatch::route::Route;
use crate::dispatch::sparse;
use crate::problem::Checked;
use crate::{Error, Result, Splits};

/// Merging within a cluster, and not through the workspace, saves as long as this many tiles take.
const CLUSTER_SAVING_IN_TILES: u32 = 3;
/// A team of this many reads a kilobyte or more in one piece from pages that interleave their heads,
/// which is all that DRAM asks for.
const MAX_TEAM: u32 = 8;
/// One block can join this many partial rows in the time that a second launch would cost.
const MAX_ROWS_TO_JOIN_ALONE: u32 = 192;
/// So many partial rows of a wide head are written and read back in the time of one tile.
const ROWS_MERGED_IN_A_TILE: u32 = 16;
/// Batch-invariant mode cuts a pass into at most this many pieces, of at least so many tiles.
const INVARIANT_PIECES: (u32, u32) = (16, 4);

/// The work, as far as a plan knows it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Work {
    pub(super) blocks: RowBlocks,
    /// Blocks of rows that every sequence has a multiple of.
    units: u32,
    /// The most tiles that a sequence has to read, if it keeps to the problem's bound.
    tiles: u32,
    /// The blocks of rows in the batch, and a sequence's tiles, at the most that a run serves.
    most_blocks: u32,
    most_tiles: u32,
    is_packed: bool,
}

impl Work {
    pub(super) fn of(problem: &Checked, route: Route) -> Result<Self> {
        let (rows, tiling) = (route.rows(problem), route.variant.tiling);
        // A block's rows vote on skipping, and past a decode step they decide which tiles it reads. So for
        // the same bits they must not follow the plan's bound.
        let is_fixed = problem.splits == Splits::BatchInvariant
            && (problem.skip_factor().is_some() || route.served[1] > DECODE_TOKENS);
        let block_rows = if is_fixed {
            rows.min(tiling.rows)
        } else {
            rows.div_ceil(rows.div_ceil(tiling.rows))
        };
        let blocks = RowBlocks::new(problem, route, block_rows)?;
        if problem.is_empty() {
            return Ok(Self {
                blocks,
                units: 1,
                tiles: 1,
                most_blocks: 1,
                most_tiles: 1,
                is_packed: false,
            });
        }
        let is_packed = problem.shape.packed_queries.is_some();
        let group = problem.shape.group_size() as u32;
        let per_token = if group.is_multiple_of(blocks.rows) { group / blocks.rows } else { 1 };
        let per_head =
            if is_packed { blocks.per_token.unwrap_or(per_token) } else { blocks.per_head };
        let [tiles, most_tiles] = [problem.max_len, problem.limits.keys]
            .map(|keys| sparse::tiles(problem, tiling, keys).iter().sum::<u32>().max(1));
        let longest = Route { served: [1, route.most_queries(problem)], ..route };
        let most_blocks = RowBlocks::new(problem, longest, block_rows)?.in_batch;
        let units = problem.shape.kv_heads as u32 * per_head;
        Ok(Self { blocks, units, tiles, most_blocks, most_tiles, is_packed })
    }
}

/// The grid of a decode kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grid {
    pub(super) sharing: Sharing,
    /// Whether each block should have an SM to itself. Otherwise a kernel that starts early is placed
    /// wherever there is room, some SMs get two of its blocks, and those finish last.
    pub(super) exclusive: bool,
    /// Whether a second kernel joins the pieces.
    pub(super) joined_later: bool,
}

impl Grid {
    pub(super) fn choose(
        sms: u32,
        max_cluster: u32,
        work: Work,
        tiling: Tiling,
        splits: Splits,
    ) -> Result<Self> {
        let (max_pieces, min_piece) = match splits {
            Splits::Balanced => (0, 1),
            Splits::Fixed(pieces) => (work.most_tiles.min(pieces as u32), 1),
            Splits::BatchInvariant => (work.most_tiles.min(INVARIANT_PIECES.0), INVARIANT_PIECES.1),
        };
        let balanced = splits == Splits::Balanced;
        let cluster =
            if balanced && tiling.may_cluster() { cluster_size(sms, max_cluster, work) } else { 1 };
        // With few rows of 16-bit keys, one block keeps up with an SM's share of memory. With many
        // rows, or twice the keys to a byte, a second one fills the gaps between its products.
        let keeps_up = tiling.has_few_rows() && tiling.storage != Storage::Bytes;
        let per_sm = if keeps_up { 1 } else { tiling.blocks_per_sm };
        let room = if cluster > 1 { work.blocks.in_batch } else { sms * per_sm };

        let fits = |&size: &u32| work.units.is_multiple_of(size);
        let team_size = (1..=MAX_TEAM.min(room)).rev().find(fits).unwrap_or(1);
        let longest = u64::from(work.most_blocks / team_size) * u64::from(work.most_tiles);
        if longest >= 1 << 31 {
            return Err(Error::unsupported(
                "the batch's count of tiles",
                longest,
                "fewer than 2^31",
            ));
        }
        let line = work.blocks.in_batch / team_size * work.tiles;
        let mut teams = (room / team_size).min(line.div_ceil(cluster)).max(1);
        if tiling.dim > SLAB_COLUMNS {
            teams = with_few_cuts(teams, work.blocks.in_batch / team_size, work);
        }
        let clusters = teams * team_size;
        let sharing = Sharing {
            cluster_log2: cluster.ilog2(),
            team_size: Divisor::new(team_size),
            teams: Divisor::new(teams),
            max_pieces,
            min_piece,
            slots_per_pass: u32::from(
                work.most_blocks == work.blocks.in_batch && work.most_blocks <= 2 * clusters,
            ),
        };
        let pieces_in_a_pass = clusters / work.blocks.in_batch;
        let joined_later = balanced
            && !work.is_packed
            && pieces_in_a_pass * work.blocks.rows > MAX_ROWS_TO_JOIN_ALONE;
        let exclusive = tiling.blocks_per_sm == 1 || (cluster == 1 && per_sm == 1);
        Ok(Self { sharing, exclusive, joined_later })
    }

    pub(super) fn cluster(&self) -> u32 {
        1 << self.sharing.cluster_log2
    }

    pub(super) fn blocks(&self) -> u32 {
        self.clusters() * self.cluster()
    }

    fn clusters(&self) -> u32 {
        self.sharing.teams.get() * self.sharing.team_size.get()
    }

    /// Workspace slots for partial results, as the kernels' `Split::slot` numbers them.
    pub(super) fn slots(&self, work: Work) -> usize {
        let for_clusters = 2 * self.clusters() as usize;
        match self.sharing.max_pieces {
            0 => for_clusters,
            1 => 0,
            pieces if self.sharing.slots_per_pass != 0 => (work.blocks.in_batch * pieces) as usize,
            pieces => for_clusters * pieces as usize,
        }
    }
}

/// A wide head's partial results are as large as its tiles. So a few teams may better stay idle, if
/// passes of one length then divide evenly among the rest.
fn with_few_cuts(teams: u32, passes: u32, work: Work) -> u32 {
    let fewer =
        if passes <= teams { teams / passes * passes } else { passes / passes.div_ceil(teams) };
    let share = |teams: u32| (passes * work.tiles).div_ceil(teams);
    let cut_in_tiles = 1 + work.blocks.rows / ROWS_MERGED_IN_A_TILE;
    let is_even = passes <= teams || passes.is_multiple_of(fewer);
    if is_even && share(fewer) <= share(teams) + cut_in_tiles { fewer } else { teams }
}

/// A cluster for each pass pays when the passes are few and short. Clusters must lie within one
/// group of SMs, and the groups are uneven, so they are given only half of the GPU.
fn cluster_size(sms: u32, max_cluster: u32, work: Work) -> u32 {
    let Some(bits) =
        (sms / 2 / work.blocks.in_batch).min(max_cluster).min(work.tiles).checked_ilog2()
    else {
        return 1;
    };
    let spread_over_all_sms =
        (u64::from(work.tiles) * u64::from(work.blocks.in_batch)).div_ceil(sms.into());
    let pays = u64::from(work.tiles.div_ceil(1 << bits))
        <= spread_over_all_sms + u64::from(CLUSTER_SAVING_IN_TILES);
    if pays { 1 << bits } else { 1 }
}
