//! Q's way to the MMAs, where they take f16 and it has another type.
//!
//! ```text
//! load warp ──bf16 Q──► softmax warps ──f16 Q, in place──► MMA warp
//! ```
//!
//! Each row gets a factor that its scores need, so the warps that hold those convert it.

use super::mma::{Held, Operands};
use super::tmem::Tmem;
use crate::arch::shared;
use crate::attention::softmax::Scales;
use crate::kernel::Kernel;
use crate::kv::f16_query;
use crate::kv::tiles::QTile;
use crate::pipeline::{Consumer, Payload, Pipeline, Producer};
use crate::producer::storage::SharedStorage;

/// Says that a tile of Q has been converted.
struct Converted;

impl Payload for Converted {
    unsafe fn at(_: u32) -> Self {
        Self
    }
}

const fn is_converted<K: Kernel>() -> bool {
    K::CONFIG.element as u32 != K::CONFIG.operand() as u32
}

/// Has a stage for each tile of Q.
fn converted<K: Kernel>(storage: SharedStorage<K>) -> Pipeline<Converted> {
    // SAFETY: these barriers follow those of S and P, and are kept for it.
    unsafe { Pipeline::new(storage.spare_barrier(8), 0, 0, K::CONFIG.q_tiles()) }
}

/// Sets up the barriers.
///
/// # Safety
/// Every warp calls this once, and then the CTA synchronises.
pub unsafe fn init<K: Kernel>(storage: SharedStorage<K>, warp: u32) {
    if is_converted::<K>() && warp == 2 {
        // SAFETY: the caller's promise.
        unsafe { converted(storage).init(Tmem::<K>::TILE_WARPS, 1) };
    }
}

/// The MMA warp's end.
pub struct QueryReader<K: Kernel> {
    tiles: Operands<K, QTile<K>>,
    converted: Consumer<Converted>,
}

impl<K: Kernel> QueryReader<K> {
    /// # Safety
    /// Only that warp calls this, and once.
    pub unsafe fn new(storage: SharedStorage<K>) -> Self {
        // SAFETY: the caller's promise.
        unsafe { Self { tiles: storage.q().consumer(), converted: converted(storage).consumer() } }
    }

    /// Waits until the tensor cores can read the next tile.
    pub fn wait(&mut self) -> Held<K, QTile<K>> {
        let tile = self.tiles.wait();
        if is_converted::<K>() {
            drop(self.converted.wait());
        } else if !K::CONFIG.gather.fences {
            // It may have been gathered.
            shared::fence_async_proxy();
        }
        tile
    }
}

/// A softmax warp's end. It only looks at the stages of Q, and the MMA warp releases them.
pub struct QueryConverter<K> {
    tiles: Consumer<QTile<K>>,
    converted: Producer<Converted>,
}

impl<K: Kernel> QueryConverter<K> {
    /// # Safety
    /// Each softmax warp calls this once, with the number of its `tile` of Q.
    pub unsafe fn new(storage: SharedStorage<K>, tile: u32) -> Self {
        let tiles = K::CONFIG.q_tiles();
        // SAFETY: the caller's promise.
        unsafe {
            Self {
                tiles: storage.q().in_turns(tile, tiles).consumer(),
                converted: converted(storage).in_turns(tile, tiles).producer(),
            }
        }
    }

    /// Converts this warp's rows of the next work tile, if need be. The result undoes that in their scales.
    pub fn next(&mut self) -> impl FnOnce(Scales) -> Scales + use<K> {
        let undo = is_converted::<K>().then(|| {
            // SAFETY: the MMA warp neither reads the tile nor releases it before the commit.
            let undo = self.tiles.peek(|q| unsafe { f16_query::to_operand(q) });
            self.converted.acquire().commit();
            // SAFETY: that warp releases it, and this one has just seen it full.
            unsafe { self.tiles.skip(K::CONFIG.q_tiles()) };
            undo
        });
        move |scales| undo.map_or(scales, |undo| undo(scales))
    }
}
