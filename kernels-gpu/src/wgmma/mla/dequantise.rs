//! Dequantises an 8-bit cache where the load warps have left it.
//!
//! A load warp would take three times as long over a slab as the tile's MMAs take. But the follower has nothing to
//! do while the leader computes P, so it dequantises the next tile then.

use fmha_abi::{CacheFormat as Code, WARP_ROWS, WARPGROUP_WARPS};

use crate::arch::{cta, math, shared, warp};
use crate::kernel::{Kernel, Params};
use crate::kv::format::{CacheFormat, Row, with_format};
use crate::kv::tiles::{KvTile, slab_start};
use crate::pipeline::{Consumer, Payload, Producer};

/// The follower's number among the consumer warpgroups.
const FOLLOWER: u32 = 1;

/// Says that both slabs of a tile of K or V are ready for the MMAs.
pub struct Ready;

impl Payload for Ready {
    unsafe fn at(_: u32) -> Self {
        Self
    }
}

/// Whether there is any of this to do.
pub fn is_needed<K: Kernel>(params: &Params) -> bool {
    let format = math::opaque(params.cache_format);
    K::CONFIG.consumers_dequantise
        && (format == Code::E4m3 as u32) | (format == Code::BlockScaled as u32)
}

/// The follower's ends for it. It only looks at the stages, and those that read them release them.
pub struct Dequantiser<K> {
    pub slabs: (Consumer<KvTile<K, 0>>, Consumer<KvTile<K, 1>>),
    pub ready: Producer<Ready>,
}

impl<K: Kernel> Dequantiser<K> {
    /// Waits for the next tile of K or V, and does both its slabs.
    pub fn next(&mut self, params: &Params) {
        // The leader's slab was released first, and so comes first.
        slab(params, &mut self.slabs.1);
        slab(params, &mut self.slabs.0);
        shared::fence_async_proxy();
        self.ready.acquire().commit();
        cta::sync_own_warpgroup(FOLLOWER);
    }
}

/// Does this warp's rows of the next slab.
fn slab<K: Kernel, const SLAB: u32>(params: &Params, pipe: &mut Consumer<KvTile<K, SLAB>>) {
    let row = Row {
        bytes: params.k.row_bytes,
        first_column: slab_start(SLAB) / 2,
        blocks: params.blocks,
    };
    let own_rows = cta::thread() / warp::LANES % WARPGROUP_WARPS * WARP_ROWS;
    // SAFETY: each warp has rows of its own, and no one reads or releases the stage until it is `Ready`.
    unsafe {
        pipe.peek(|tile| {
            for period in 0..math::opaque(2) {
                math::keep_rolled();
                let first_row = own_rows + period * WARP_ROWS / 2;
                with_format!(params.cache_format, [E4m3, BlockScaled], F => F::dequantise::<K, _>(tile, first_row, row));
            }
        });
        pipe.skip(1);
    }
}
