//! The shapes of a kernel's tiles. Each is a type, so that one cannot stand in for another.

use core::marker::PhantomData;

use fmha_abi::SLAB_COLUMNS;

use crate::kernel::Kernel;
use crate::tile::{Shape, SharedTile};

/// A tile of Q.
pub type QTile<K> = SharedTile<Queries<K>>;
/// A tile of K, or one slab of it.
pub type KTile<K, const SLAB: u32 = 0> = SharedTile<Keys<K, SLAB>>;
/// A tile of V, or either slab of it.
pub type VTile<K> = SharedTile<Values<K>>;
/// A stage of a pipeline in which K and V alternate.
pub type KvTile<K, const SLAB: u32 = 0> = SharedTile<KeysOrValues<K, SLAB>>;

/// The shape of a [`QTile`].
pub struct Queries<K>(PhantomData<K>);
/// The shape of a [`KTile`].
pub struct Keys<K, const SLAB: u32>(PhantomData<K>);
/// The shape of a [`VTile`].
pub struct Values<K>(PhantomData<K>);
/// The shape of a [`KvTile`]. V is filled with zeros to the width of K, so that one code loads both.
pub struct KeysOrValues<K, const SLAB: u32>(PhantomData<K>);

/// The shape of a wide head's P, where its MMA reads it from shared memory.
#[cfg(feature = "tma")]
pub struct Probabilities;

#[cfg(feature = "tma")]
impl Shape for Probabilities {
    const ROWS: u32 = fmha_abi::WARPGROUP_ROWS;
    const ROW_BYTES: u32 = fmha_abi::PANEL_BYTES;
}

/// The bytes of a row that come before a `slab`.
pub const fn slab_start(slab: u32) -> u32 {
    slab * SLAB_COLUMNS * 2
}

impl<K: Kernel> Shape for Queries<K> {
    const ROWS: u32 = K::CONFIG.q_tile_rows;
    const ROW_BYTES: u32 = K::CONFIG.q_row_bytes();
}

impl<K: Kernel, const SLAB: u32> Shape for Keys<K, SLAB> {
    const ROWS: u32 = K::CONFIG.keys / K::CONFIG.tile_holders();
    const ROW_BYTES: u32 = match SLAB + 1 < K::CONFIG.slabs() {
        true => slab_start(1),
        false => K::CONFIG.kv_row_bytes(K::CONFIG.head_dim).saturating_sub(slab_start(SLAB)),
    };
}

impl<K: Kernel> Values<K> {
    const COLUMNS: u32 = K::CONFIG.value_dim / K::CONFIG.slabs() / K::CONFIG.tile_holders();
}

impl<K: Kernel> Shape for Values<K> {
    const ROWS: u32 = if K::CONFIG.v_transposed { Self::COLUMNS } else { K::CONFIG.keys };
    const ROW_BYTES: u32 =
        K::CONFIG.kv_row_bytes(if K::CONFIG.v_transposed { K::CONFIG.keys } else { Self::COLUMNS });
}

impl<K: Kernel, const SLAB: u32> Shape for KeysOrValues<K, SLAB> {
    const ROWS: u32 = Keys::<K, SLAB>::ROWS;
    const ROW_BYTES: u32 = Keys::<K, SLAB>::ROW_BYTES;
}

impl<S> AsRef<Self> for SharedTile<S> {
    fn as_ref(&self) -> &Self {
        self
    }
}

impl<K: Kernel, const SLAB: u32> AsRef<KTile<K, SLAB>> for KvTile<K, SLAB> {
    fn as_ref(&self) -> &KTile<K, SLAB> {
        self.reshape()
    }
}

impl<K: Kernel, const SLAB: u32> AsRef<VTile<K>> for KvTile<K, SLAB> {
    fn as_ref(&self) -> &VTile<K> {
        self.reshape()
    }
}
