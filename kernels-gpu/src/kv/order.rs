//! The order of loads in a pipeline that K and V share. Usually they alternate.
//!
//! A kernel that *spares V* must have Skip-Softmax's vote before it loads a V. It takes tiles in *laps*, with one for
//! each stage: first their keys, and then their values. Each V so follows its own K into a stage, and the consumers
//! leave their votes there.
//!
//! ```text
//! stage 0   │ K 0 │ V 0 │ K 3 │ V 3 │
//! stage 1   │ K 1 │ V 1 │ K 4 │ V 4 │
//! stage 2   │ K 2 │ V 2 │ K 5 │ V 5 │
//! ```
//!
//! A work tile's last lap may be shorter. Its values then land in other stages, and are all loaded.

use super::tiles::KvTile;
use crate::arch::{shared, warp};
use crate::kernel::Kernel;

/// What is loaded into a stage.
pub struct Load {
    /// The KV tile's number in its work tile.
    pub tile: u32,
    /// Whether it is that tile's V.
    pub is_v: bool,
    /// Whether the stage has the votes on it.
    pub follows_vote: bool,
}

/// The tiles in a whole lap.
pub const fn lap_tiles<K: Kernel>() -> u32 {
    K::CONFIG.min_stages.k
}

impl Load {
    /// That with this `number` in a work tile of so many `tiles`.
    pub fn number<K: Kernel>(number: u32, tiles: u32) -> Self {
        if !K::CONFIG.spares_v() {
            return Self { tile: number / 2, is_v: number % 2 == 1, follows_vote: false };
        }
        let whole = lap_tiles::<K>();
        let (first, within) = (number / (2 * whole) * whole, number % (2 * whole));
        let in_lap = whole.min(tiles - first);
        let is_v = within >= in_lap;
        let tile = first + if is_v { within - in_lap } else { within };
        Self { tile, is_v, follows_vote: is_v & (in_lap == whole) }
    }
}

/// The vote of the warp that has a `part` of the keys lies in the first of those.
fn vote_place<K: Kernel, const SLAB: u32>(k: &KvTile<K, SLAB>, part: u32) -> u32 {
    k.swizzled(part * K::CONFIG.keys / K::CONFIG.key_splits(), 0)
}

/// Leaves word of whether the warp `keeps` its `part` of a tile.
///
/// # Safety
/// Only this warp reads those keys, and it has done so. It releases the stage after a fence.
#[cfg(feature = "mma_sync")]
pub unsafe fn leave_vote<K: Kernel>(k: &KvTile<K>, part: u32, keeps: bool) {
    warp::sync();
    // SAFETY: the caller's promise, and all lanes give the same value.
    unsafe { shared::store(vote_place(k, part), keeps.into()) };
}

/// Whether any warp has kept its part of the tile whose K was in this stage.
pub fn is_kept<K: Kernel, const SLAB: u32>(stage: &KvTile<K, SLAB>) -> bool {
    let place = vote_place(stage, warp::lane() % K::CONFIG.key_splits());
    // SAFETY: the stage is borrowed.
    let vote = unsafe { shared::load(place) };
    // TMA overwrites it next.
    shared::fence_async_proxy();
    warp::any(vote != 0)
}
