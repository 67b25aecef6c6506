//! What each consumer warpgroup does with its slab of a tile.

use core::array::from_fn;

use fmha_abi::SLAB_COLUMNS;

use crate::attention::softmax::RowStats;
use crate::combine::Combiner;
use crate::kernel::{Kernel, Params};
use crate::kv::load::fence_if_gathered;
use crate::kv::tiles::KvTile;
use crate::pipeline::{Consumer, Full};
use crate::producer::by_pair::ToFiller;
use crate::scheduler::WorkTile;
use crate::tile::{Fragment, STEP};

/// A slab of O.
pub type Slab = Fragment<{ (SLAB_COLUMNS / STEP) as usize }>;

/// A warp's end of the pipeline of one slab of the tiles.
pub type SlabPipe<K, const SLAB: u32> = Consumer<KvTile<K, SLAB>, ToFiller<K, SLAB>>;

/// Waits for the next slab, of a tile that may be known to be whole.
pub fn wait_slab<K: Kernel, const SLAB: u32>(
    params: &Params,
    is_whole: bool,
    pipe: &mut SlabPipe<K, SLAB>,
) -> Full<KvTile<K, SLAB>, ToFiller<K, SLAB>> {
    let stage = pipe.wait();
    fence_if_gathered::<K>(params, is_whole);
    stage
}

/// Ends a work tile with slab number `slab` of its O.
pub fn deliver<K: Kernel>(
    combiner: &mut Combiner<K>,
    work: &WorkTile,
    slab: u32,
    o: Slab,
    stats: [RowStats; 2],
) {
    // The first part is small, since few registers are free until it is written.
    let (first, rest) = (from_fn(|step| o.0[step]), from_fn(|step| o.0[2 + step]));
    combiner.add(work, slab * SLAB_COLUMNS, Fragment::<2>(first), stats);
    combiner.add(work, slab * SLAB_COLUMNS + 2 * STEP, Fragment::<14>(rest), stats);
    combiner.finish(work);
}
