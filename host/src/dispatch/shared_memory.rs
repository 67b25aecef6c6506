//! How many slots each ring gets, and so the size of a block's shared memory.

use bytemuck::Zeroable;
use fmha_abi::{Chip, Family, MAX_QUERY_SLOTS, MAX_STAGES, Rings, Tiling, partial_row_bytes};

/// In prefill, four tiles of K and of V cover any latency.
const WANTED_SLOTS: u32 = 4;

const _: () = assert!(2 * WANTED_SLOTS <= MAX_STAGES);

/// Shared memory that the system takes for each block.
const RESERVED_BYTES: u32 = 1024;

/// The slots that decode's ring should have, if there is room.
fn wanted_stages(chip: Chip) -> u32 {
    match chip {
        // Three tiles of K and V cover the latency of DRAM. With more in flight it serves them worse.
        Chip::Sm90 => 6,
        // An SM's share of 8 TB/s is 1.6 times its share on an H200.
        Chip::Sm100 => 10,
    }
}

/// A block's shared memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct SharedMemory {
    pub(super) rings: Rings,
    pub(super) bytes: u32,
}

impl SharedMemory {
    /// For blocks of `rows` rows in clusters of `cluster`, which may be `exclusive` of their SM.
    pub(super) fn for_decode(
        max_bytes: u32,
        tiling: Tiling,
        rows: u32,
        cluster: u32,
        exclusive: bool,
    ) -> Self {
        if tiling.family == Family::Wide {
            return Self { rings: Rings::zeroed(), bytes: tiling.min_shared_bytes() };
        }
        let row_bytes = partial_row_bytes(tiling.value_dim);
        let warp_rows = if tiling.parts() > 1 { rows * tiling.parts() } else { 0 };
        let cluster_rows = if cluster > 1 { rows.next_multiple_of(cluster) } else { 0 };
        let inboxes = (warp_rows + cluster_rows) * row_bytes + tiling.score_bytes();
        let beside_ring = tiling.shared_bytes([1, 0, 0]) + inboxes;

        let half_an_sm = (max_bytes - RESERVED_BYTES) / 2;
        let room = if exclusive { max_bytes } else { half_an_sm };
        let stages = (room.saturating_sub(beside_ring) / tiling.key_bytes())
            .clamp(tiling.min_stages(), wanted_stages(tiling.chip));
        let warp_inbox = tiling.shared_bytes([1, stages, 0]);
        let needed = beside_ring + stages * tiling.key_bytes();
        Self {
            rings: Rings {
                query_slots: 1,
                key_slots: stages,
                value_slots: 0,
                warp_inbox,
                cluster_inbox: warp_inbox + warp_rows * row_bytes,
                bias: 0,
            },
            bytes: if exclusive { needed.max(half_an_sm + RESERVED_BYTES) } else { needed },
        }
    }

    /// Starts from the least that works, and adds slots in the order of their use while there is room.
    pub(super) fn for_prefill(max_bytes: u32, tiling: Tiling, bias_element_bytes: u32) -> Self {
        let bias_bytes = tiling.rows * tiling.bias_row_bytes(bias_element_bytes);
        let mut slots = [tiling.query_tiles(), 2, 2];
        let mut grow = |ring: usize, count: u32| {
            let mut more = slots;
            more[ring] = count;
            if tiling.shared_bytes(more) + bias_bytes <= max_bytes {
                slots = more;
            }
        };
        grow(0, (2 * tiling.query_tiles()).min(MAX_QUERY_SLOTS));
        for count in 3..=WANTED_SLOTS {
            grow(1, count);
            // The 8-bit kernel has two rings for V.
            grow(2, if tiling.family == Family::EightBit { 3 } else { count });
        }
        let [query_slots, key_slots, value_slots] = slots;
        let bias = tiling.shared_bytes(slots);
        let rings = Rings { query_slots, key_slots, value_slots, bias, ..Rings::zeroed() };
        Self { rings, bytes: bias + bias_bytes }
    }
}
