//! Kernels on `mma.sync`: a single warp multiplies 16 rows, on operands that it has loaded into registers.

pub mod decode;
mod e4m3;
mod half;
#[cfg(feature = "tma")]
pub mod mla;
#[cfg(feature = "sm80")]
pub mod prefill;
mod skipping;
mod value_scales;

use core::marker::PhantomData;

use fmha_abi::PANEL_BYTES;

use crate::arch::mbarrier::Barrier;
use crate::arch::{mma_sync, shared, warp};
use crate::kernel::Kernel;
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::pipeline::{AtOnce, Full, Release};
use crate::tile::{Fragment, Shape, SharedTile, VECTOR_BYTES};

/// The keys that a warp takes of one tile of K or V.
#[derive(Clone, Copy)]
struct OwnKeys {
    first: u32,
    /// That of key `first + lane`, in a kernel that scales tokens.
    scale: f32,
}

impl OwnKeys {
    fn unscaled(first: u32) -> Self {
        Self { first, scale: 1.0 }
    }

    /// Waits for the scale, by using it. A later wait would be for the next tile's too.
    fn arrived<K: Kernel>(self) -> Self {
        match K::CONFIG.scales_tokens() {
            true => Self { scale: warp::f32_from_lane(self.scale, warp::lane()), ..self },
            false => self,
        }
    }
}

/// A warp's two MMAs, for one format of the cache.
trait WarpMma<K: Kernel> {
    /// For the rows of a work tile.
    fn new(q: Full<QTile<K>, AfterLoads>) -> Self;

    /// `Q K^T`, over the warp's `keys`.
    fn qk<const S: usize>(&self, k: &KTile<K>, lane: u32, keys: OwnKeys) -> Fragment<S>;

    /// `O += P V`, likewise, over this warp's columns in an order of its own.
    fn pv<const O: usize, const S: usize>(
        o: &mut Fragment<O>,
        p: &Fragment<S>,
        v: &VTile<K>,
        lane: u32,
        keys: OwnKeys,
    );

    /// Puts O's columns in the usual order.
    fn in_order<const O: usize>(o: Fragment<O>) -> Fragment<O>;
}

/// TMA refills a stage by another path than `ldmatrix` reads it. Without the fence, it can overtake loads
/// that are still queued.
pub struct AfterLoads;

impl Release for AfterLoads {
    fn arrive_if(empty: Barrier, chosen: bool) {
        shared::fence_async_proxy();
        warp::sync();
        AtOnce::arrive_if(empty, chosen);
    }
}

/// The order in which the four 8 x 8 quarters of a 16 x 16 operand are loaded.
#[derive(Clone, Copy)]
enum Order {
    /// The left two, and then the right.
    DownFirst,
    /// The upper two, and then the lower.
    AcrossFirst,
}

/// Which 16 bytes a lane names to `ldmatrix`, in the operand at the corner of a tile.
struct Reader<S>(u32, PhantomData<S>);

impl<S: Shape> Reader<S> {
    fn new(lane: u32, order: Order) -> Self {
        let (down, across) = match order {
            Order::DownFirst => (lane / 8 % 2, lane / 16),
            Order::AcrossFirst => (lane / 16, lane / 8 % 2),
        };
        Self(S::swizzled(0, down * 8 + lane % 8, across * VECTOR_BYTES), PhantomData)
    }

    /// Loads the operand of 16 rows by 32 bytes whose `corner` is that row and byte.
    fn load(&self, tile: &SharedTile<S>, [row, byte]: [u32; 2], transposed: bool) -> [u32; 4] {
        assert!(row < S::ROWS && byte < S::ROW_BYTES);
        // In this form four registers serve a whole tile, and the rest is an instruction's constant.
        let within = byte % PANEL_BYTES;
        let address = (self.0 ^ within) + tile.address() + tile.offset(row, byte - within);
        // SAFETY: corners are multiples of the operand's size, so it lies in the tile, which is borrowed.
        unsafe { mma_sync::ldmatrix(address, transposed) }
    }
}

/// One such load.
fn ldmatrix<S: Shape>(
    tile: &SharedTile<S>,
    lane: u32,
    corner: [u32; 2],
    order: Order,
    transposed: bool,
) -> [u32; 4] {
    Reader::new(lane, order).load(tile, corner, transposed)
}
