//! The size and shape of the grid, from the bounds of a problem and a model of the GPU.

use fmha_abi::{
    BARRIER_BYTES, Divisor, Sharing, Tiling, WORKSPACE_HEADER_BYTES, partial_row_bytes,
};
use fmha_driver::{DeviceInfo, Launch};

use super::tune;
use crate::problem::Checked;
use crate::{Error, Result, Splits};

pub(super) struct Grid {
    pub(super) launch: Launch,
    pub(super) sharing: Sharing,
    pub(super) block_rows: u32,
    pub(super) row_blocks: u32,
    pub(super) stages: u32,
    pub(super) ring_offset: u32,
    pub(super) workspace_bytes: usize,
}

impl Grid {
    pub(super) fn choose(device: &DeviceInfo, problem: &Checked, tiling: Tiling, rows: u32) -> Result<Self> {
        let row_blocks = rows.div_ceil(tiling.rows);
        let slot_rows = rows.div_ceil(row_blocks);
        let units = (problem.kv_heads as u32).saturating_mul(row_blocks);
        let all_passes = (problem.batch as u32).saturating_mul(units).max(1);
        let tiles = (problem.max_len as u32).div_ceil(tiling.keys).max(1);
        let (max_pieces, min_piece) = match problem.splits {
            Splits::Balanced => (0, 1),
            Splits::Fixed(pieces) => (pieces as u32, 1),
            Splits::BatchInvariant => (16, 4),
        };
        let max_pieces = max_pieces.min(tiles);

        let sms = device.sm_count;
        let mut cluster = 1;
        while max_pieces == 0 && cluster < 8 && all_passes <= sms / (2 * cluster) && 2 * cluster <= tiles {
            cluster *= 2;
        }
        let cluster = tune("cluster").unwrap_or(cluster);
        let clusters = (tune("blocks").unwrap_or(sms) / cluster).max(1);
        let widest = tune("team").unwrap_or(8).min(clusters);
        let team_size = (1..=widest).rev().find(|&size| units.is_multiple_of(size)).unwrap_or(1);
        let passes = units / team_size;
        let line = u64::from(all_passes / team_size) * u64::from(tiles);
        if line >= 1 << 31 {
            return Err(Error::unsupported("tiles in the batch", line, "fewer than 2^31"));
        }
        let min_share = tune("share").unwrap_or(cluster);
        let teams = (clusters / team_size).min((line as u32).div_ceil(min_share)).max(1);
        let clusters = teams * team_size;

        let slots_per_pass = all_passes <= 2 * clusters;
        let slots = match max_pieces {
            0 => 2 * clusters,
            1 => 0,
            _ => all_passes.min(2 * clusters) * max_pieces,
        };
        let row_bytes = partial_row_bytes(tiling.dim);
        let inbox_bytes = if cluster * tiling.parts() > 1 { slot_rows.next_multiple_of(cluster) * tiling.parts() * row_bytes } else { 0 };
        let ring_offset = BARRIER_BYTES + tiling.query_bytes().max(inbox_bytes).next_multiple_of(1024);
        let room = (device.max_shared_bytes + 1024) / tiling.blocks_per_sm - 1024;
        let fitting = ((room - ring_offset) / tiling.tile_bytes()).min(6);
        let stages = tune("stages").unwrap_or(fitting).min((device.max_shared_bytes - ring_offset) / tiling.tile_bytes()) & !1;
        Ok(Self {
            launch: Launch {
                blocks: clusters * cluster,
                cluster,
                threads: Tiling::THREADS,
                shared_bytes: ring_offset + stages * tiling.tile_bytes(),
                early_start: tune("pdl") != Some(0),
            },
            sharing: Sharing {
                cluster_log2: cluster.ilog2(),
                team_size: Divisor::new(team_size),
                teams: Divisor::new(teams),
                passes,
                min_share,
                max_pieces,
                min_piece,
                slots_per_pass: u32::from(slots_per_pass),
            },
            block_rows: slot_rows,
            row_blocks,
            stages,
            ring_offset,
            workspace_bytes: WORKSPACE_HEADER_BYTES + slots as usize * (slot_rows * row_bytes) as usize,
        })
    }
}
