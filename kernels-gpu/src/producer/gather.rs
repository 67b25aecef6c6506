//! Loads the tiles of wide heads that TMA cannot: those with listed rows, and those that have 8 bits.
//!
//! ```text
//! lookup warp ──addresses──► gathering warpgroup ──slabs──► consumers
//! ```
//!
//! Reading a list and a page table takes one warp as long as a tile's MMAs take, and copying the rows or
//! dequantising them takes it longer still. So one warp only looks rows up, and four share the rest.

use core::marker::PhantomData;

use fmha_abi::{
    CacheFormat as Code, Config, GATHER_BYTES, Gather, PANEL_BYTES, WARP_ROWS, WARPGROUP_WARPS,
};

use super::storage::SharedStorage;
use crate::arch::{global, math, pdl, shared, warp};
use crate::attention::bias::OnDemand;
use crate::attention::mask::ColumnKeys;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::format::{CacheFormat, Row, Streamed, with_format};
use crate::kv::gather::own_piece;
use crate::kv::tiles::{Keys, KvTile, slab_start};
use crate::kv::top_k::Pool;
use crate::pipeline::{Empty, Full, Payload, Pipeline, Producer};
use crate::scheduler::{WorkReceiver, WorkTile};
use crate::tile::{Shape, VECTOR_BYTES};

/// The rows of a tile. The lookup warp has two in each lane.
const ROWS: u32 = 2 * warp::LANES;

/// The unit in which L2 fetches.
const LINE_BYTES: u32 = 128;

/// The kernel as the warpgroup sees it. Its Q is still gathered by one warp.
#[derive(Clone, Copy)]
pub(super) struct Together<K>(PhantomData<K>);

impl<K: Kernel> Kernel for Together<K> {
    type Element = K::Element;
    const CONFIG: Config =
        Config { gather: Gather { warps: WARPGROUP_WARPS, ..K::CONFIG.gather }, ..K::CONFIG };
}

/// The two addresses of each row of a tile. Behind them are the size of a row, which is zero after the last
/// tile, and a bit for each row that has a key.
pub struct Request(u32);

impl Payload for Request {
    unsafe fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Request {
    const BYTES: u32 = (ROWS + 1) * VECTOR_BYTES;

    fn entry(&self, row: u32) -> u32 {
        self.0 + row * VECTOR_BYTES
    }

    /// What a tile has of each row from a `slab` on. Its size is zero after the last tile.
    pub(super) fn row(&self, params: &Params, slab: u32) -> Row {
        // SAFETY: the stage is held.
        let bytes = unsafe { shared::load(self.entry(ROWS)) };
        Row { bytes, first_column: slab_start(slab) / 2, blocks: params.blocks }
    }

    /// A bit for each row that has a key.
    pub(super) fn present(&self) -> [f32; 2] {
        // SAFETY: the stage is held.
        unsafe { shared::load_f32x2(self.entry(ROWS) + 8) }
    }

    pub(super) fn addresses(&self, row: u32) -> [u64; 2] {
        // SAFETY: the stage is held.
        let [a, b, c, d] = unsafe { shared::load_u32x4(self.entry(row)) }.map(u64::from);
        [b << 32 | a, d << 32 | c]
    }
}

impl Empty<Request> {
    fn send(self, addresses: [[u64; 2]; 2], row_bytes: u32) {
        let [low, high] = addresses.map(|[row, _]| warp::ballot(row != 0));
        // SAFETY: the stage is empty. Each lane has entries of its own, and all agree on the last.
        unsafe {
            for (first, [row, side]) in [(0, addresses[0]), (warp::LANES, addresses[1])] {
                let words = [row, row >> 32, side, side >> 32].map(|it| it as u32);
                shared::store_u32x4(self.entry(first + warp::lane()), words);
            }
            shared::store_u32x4(self.entry(ROWS), [row_bytes, 0, low, high]);
        }
        self.commit();
    }
}

/// The start of what this module has of the scratch: the request, and the bits of each stage's rows.
fn own_scratch<K: Kernel>(storage: SharedStorage<K>) -> u32 {
    const { assert!(!K::CONFIG.gathers || Request::BYTES + 8 * K::CONFIG.min_stages.k == GATHER_BYTES) };
    storage.scratch() + K::CONFIG.scratch_bytes - GATHER_BYTES
}

/// Carries requests. It takes the last two spare barriers.
pub fn requests<K: Kernel>(storage: SharedStorage<K>) -> Pipeline<Request> {
    // SAFETY: these barriers and bytes are kept for it.
    unsafe { Pipeline::new(storage.spare_barrier(8), own_scratch(storage), 0, 1) }
}

fn bits_place<K: Kernel, const SLAB: u32>(params: &Params, slab: &KvTile<K, SLAB>) -> u32 {
    let storage = SharedStorage::<K>::new(params);
    own_scratch(storage) + Request::BYTES + 8 * storage.kv::<SLAB>().number_of(slab.address())
}

/// Has the first gathering warp leave the bits of the rows that are `present` beside either `slab` of their tile.
pub(super) fn leave_present<K: Kernel, const SLAB: u32>(
    params: &Params,
    slab: &Empty<KvTile<K, SLAB>>,
    present: [f32; 2],
) {
    if warp::index().is_multiple_of(WARPGROUP_WARPS) {
        // SAFETY: they go with the slab, which is held.
        unsafe { shared::store_f32x2(bits_place(params, slab), present) };
    }
}

/// [`WorkTile::bias_and_mask`] for the tile that has this `slab` of K, once both have come. In a kernel that gathers, it spares
/// the consumers a second reading of the list.
pub fn inputs_of<'a, K: Kernel>(
    params: &'a Params,
    work: &WorkTile,
    first_key: u32,
    slab: &KvTile<K, 1>,
) -> OnDemand<'a, K> {
    if !K::CONFIG.gathers {
        return work.bias_and_mask(params, first_key);
    }
    // SAFETY: they are written with the slab, which is borrowed.
    let present = unsafe { shared::load_f32x2(bits_place(params, slab)) }.map(f32::to_bits);
    let keys = ColumnKeys::among::<K>(present, Pool::of::<K>(params, first_key).is_listed());
    OnDemand::new(work.thread_rows(params), first_key, Some(keys))
}

/// Runs the lookup warp.
pub fn look_up<K: Kernel>(
    params: &Params,
    maps: TensorMaps,
    work_tiles: WorkReceiver,
    mut requests: Producer<Request>,
) {
    let mut work_tiles = work_tiles.after_previous_kernel();
    if params.side_by_side != 0 {
        pdl::launch_dependents();
    }
    while let (work, true) = work_tiles.receive() {
        let mut number = 0;
        while number < 2 * work.kv_tiles() {
            let keys = work.load::<K>(params, maps, number / 2);
            let (addresses, bytes) =
                if number % 2 == 1 { keys.values(maps) } else { keys }.look_up();
            prefetch(params, addresses, bytes);
            requests.acquire().send(addresses, bytes);
            number += 1 + params.values_in_keys;
        }
    }
    pdl::launch_dependents();
    requests.acquire().send([[0; 2]; 2], 0);
}

/// A stage comes free one tile before it is needed, which leaves no time for both DRAM and dequantising.
fn prefetch(params: &Params, addresses: [[u64; 2]; 2], row_bytes: u32) {
    let is_8_bit = |code| params.cache_format == code as u32;
    let (mut byte, blocks) = (0, &params.blocks);
    let end = match () {
        _ if is_8_bit(Code::E4m3) => row_bytes,
        _ if !is_8_bit(Code::BlockScaled) => return,
        _ if row_bytes <= blocks.quantised_columns => row_bytes,
        _ => blocks.rest_offset + 2 * (row_bytes - blocks.quantised_columns),
    };
    while byte < end + LINE_BYTES - VECTOR_BYTES {
        math::keep_rolled();
        for [row, _] in addresses {
            // SAFETY: the row has this byte.
            unsafe { global::prefetch_if(row != 0, row + u64::from(byte.min(end - 1))) };
        }
        byte += LINE_BYTES;
    }
}

/// Runs a warp of the gathering warpgroup.
///
/// # Safety
/// Each of its warps calls this once, and has been counted for the requests and for both slabs.
pub unsafe fn run<K: Kernel>(params: &Params) {
    pdl::wait();
    // SAFETY: the caller's promise.
    unsafe {
        with_format!(
            params.cache_format,
            [Half, TwoParts if K::CONFIG.takes_two_parts(), BlockScaled, E4m3],
            F => serve::<F, K>(params)
        )
    }
}

/// [`run`] for one format. A tile's second slab is released first.
///
/// # Safety
/// The same.
unsafe fn serve<F: CacheFormat, K: Kernel>(params: &Params) {
    let (storage, first_row) =
        (SharedStorage::<K>::new(params), warp::index() % WARPGROUP_WARPS * WARP_ROWS);
    // SAFETY: the caller's promise.
    let (mut requests, mut firsts, mut seconds) = unsafe {
        (requests(storage).consumer(), storage.kv::<0>().producer(), storage.kv::<1>().producer())
    };
    let all_panels = Keys::<K, 0>::PANELS + Keys::<K, 1>::PANELS;
    loop {
        let request: Full<Request> = requests.wait();
        let (row, present) = (request.row(params, 0), request.present());
        // SAFETY: the lookup warp sends only rows of the pool.
        let streamed = F::HAS_8_BITS.then(|| unsafe {
            Streamed::<F>::start(row, all_panels, |row| request.addresses(first_row + row))
        });
        if !warp::any(row.bytes != 0) {
            return;
        }
        let mut second = seconds.acquire();
        leave_present(params, &second, present);
        let first = if let Some(rows) = streamed {
            drop(request);
            let (first, panels, stride) =
                (firsts.acquire(), Keys::<K, 0>::PANELS, Keys::<K, 0>::PANEL_STRIDE);
            let own = own_piece(&first) + first_row * PANEL_BYTES;
            let gap = second.address() - first.address() - panels * stride;
            let place = |panel| own + panel * stride + if panel < panels { 0 } else { gap };
            // SAFETY: both slabs are held, and each warp has rows of its own.
            unsafe { rows.store::<K::Element>(place) };
            first
        } else {
            let source = |row| request.addresses(row % ROWS);
            // SAFETY: as for `streamed`.
            unsafe { F::load::<Together<K>, _>(&mut second, request.row(params, 1), source) };
            let mut first = firsts.acquire();
            // SAFETY: likewise.
            unsafe { F::load::<Together<K>, _>(&mut first, row, source) };
            warp::sync();
            drop(request);
            first
        };
        second.commit_copies(K::CONFIG.gather);
        first.commit();
    }
}
